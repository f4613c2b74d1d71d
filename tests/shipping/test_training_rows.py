"""`compile` says when what it writes holds rows of the training data."""

import warnings
import zipfile

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn import cluster, decomposition, gaussian_process, impute, linear_model, neighbors, svm

import onnxloom
from onnxloom.opset.prepare import prepare_model
from onnxloom.shipping.training_rows import training_rows_notice
from support.cases import CASES

X = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
Y = np.arange(20) % 2


def exported(estimator):
    return to_onnx(estimator.fit(X, Y), X[:1])


def test_of_the_exports_only_neighbours_kernels_and_support_vectors_are_named():
    folders = sorted((CASES / "exports").iterdir())
    named = [folder.name for folder in folders if training_rows_notice(prepare_model(folder / "model.onnx"))]
    assert named == [folder.name for folder in folders if folder.name.startswith(("gpr", "knn", "nusv", "svc"))]


@pytest.mark.parametrize(
    ("estimator", "holds_rows"),
    [
        (neighbors.KNeighborsRegressor(metric="cosine"), True),
        (neighbors.LocalOutlierFactor(5, novelty=True), True),
        (gaussian_process.GaussianProcessClassifier(optimizer=None), True),
        (
            gaussian_process.GaussianProcessRegressor(gaussian_process.kernels.DotProduct(), alpha=1, optimizer=None),
            True,
        ),
        (decomposition.KernelPCA(2), True),
        (impute.KNNImputer(), True),
        (svm.OneClassSVM(), True),
        (cluster.KMeans(2, random_state=0), False),
        (decomposition.TruncatedSVD(2, random_state=0), False),
        (linear_model.Ridge(), False),
    ],
    ids=str,
)
def test_their_relatives_are_named_too(estimator, holds_rows):
    assert bool(training_rows_notice(prepare_model(exported(estimator)))) == holds_rows


@pytest.mark.parametrize("estimator", [neighbors.KNeighborsRegressor(), svm.SVR(), svm.SVR(kernel="linear")], ids=str)
def test_compile_warns_exactly_if_the_wheel_holds_the_rows(estimator, tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (wheel,) = onnxloom.compile(exported(estimator), tmp_path, name="m")
    with zipfile.ZipFile(wheel) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    holds_rows = np.mean([cell.tobytes() in content for cell in X.ravel()]) > 0.5
    assert any("rows of the training data" in str(warning.message) for warning in caught) == holds_rows
    assert holds_rows == (getattr(estimator, "kernel", None) != "linear")

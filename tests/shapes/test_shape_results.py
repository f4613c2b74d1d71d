"""ShapeResult, and the report that `infer_shapes` returns."""

import json
import pickle

import numpy as np
import onnx
import pytest
import scipy.sparse
from typer.testing import CliRunner

from onnxloom import Dim, OnnxKind, ShapeError, ShapeResult, infer_shapes
from onnxloom.cli.main import build_app
from support.cases import case_folders, data_sets, feeds_of
from support.models import assert_same, parse, run, run_onnxruntime

N, M = Dim("N"), Dim("M")
FIVE = np.ones(5, np.float32)


def floats(*shape):
    return ShapeResult.tensor(np.float32, shape)


def test_a_scalar_an_unknown_rank_and_an_unknown_dtype_all_differ():
    results = [floats(), ShapeResult.tensor(np.float32), ShapeResult.tensor(None), ShapeResult.tensor(np.float64)]
    assert [*map(repr, results)] == ["float32[]", "float32[...]", "?[...]", "float64[...]"]
    assert len(set(results)) == 4 and floats("N", "2*N") == floats(N, N + N)


@pytest.mark.parametrize(
    ("result", "other", "compatible"),
    [
        (floats(N, N), (3, 3), True),
        (floats(N, N), (3, 4), False),
        (floats(N, 2 * N + 1), np.zeros((2, 5), np.float32), True),
        (floats(2 * N), [5], False),
        (floats(N + 2), (1,), False),
        (floats(N), np.zeros(2, np.int64), False),
        (floats(N, N + 1), (M, M), False),
        (floats(N, 4), ("M", None), True),
        (floats(N, 4), floats(3, M), True),
        (floats(), (1,), False),
        (ShapeResult.tensor(np.float32), (1, 2), True),
        (floats(N, 3), scipy.sparse.csr_array((2, 3), dtype=np.float32), True),
        (ShapeResult.tensor(str, [N]), np.array(["a"]), True),
        (ShapeResult.sequence(floats(None)), [FIVE, FIVE[:2]], True),
        (ShapeResult.sequence(floats(N)), [FIVE, FIVE[:2]], False),
        (ShapeResult.sequence(floats(N), 1), [], False),
        (ShapeResult.optional(floats(5)), None, True),
        (ShapeResult.optional(floats(4)), FIVE, False),
        (ShapeResult.map(np.int64, floats()), {1: 0.5}, True),
        (ShapeResult.map(np.int64, floats()), {"a": 0.5}, False),
        (floats(N), None, False),
    ],
)
def test_is_compatible(result, other, compatible):
    assert result.is_compatible(other) is compatible


def test_merge_resolve_and_broadcast():
    assert floats(N, 2 * N, None).merge(ShapeResult.tensor(None, (3, None, M))) == floats(3, 6, M)
    assert ShapeResult().merge(floats(N)) == floats(N)
    assert floats(N, (M + 1) // 2).resolve({"M": 5}) == floats(N, 3)
    assert str(floats(N, 1, N).broadcast(floats(4, M))) == "float32[N, 4, broadcast(M, N)]"
    for refused in (
        lambda: floats(N, N).merge(floats(2, 3)),
        lambda: floats(N).merge(floats(N, 1)),
        lambda: floats(N).merge(ShapeResult.sequence(floats(N))),
        lambda: floats(N - 2).resolve({"N": 1}),
        lambda: floats(2).broadcast(floats(3)),
    ):
        with pytest.raises(ShapeError):
            refused()


def test_containers_and_sparse_tensors():
    model = parse(
        """g (seq(float[n, 2]) items, map(string, float) table, optional(int64[N]) maybe, sparse_tensor(float[N, 9]) x)
        => (float[] y) { y = Neg(x) }"""
    )
    shapes = infer_shapes(model)
    assert [shapes[name].kind for name in ("items", "table", "maybe", "x")] == [
        OnnxKind(kind) for kind in ("sequence", "map", "optional", "tensor")
    ]
    assert [str(result) for result in shapes.values()] == [
        "sequence(float32[?, 2])",
        "map(string, float32[])",
        "optional(int64[N])",
        "sparse float32[N, 9]",
        "float32[N, 9]",
    ]
    assert shapes["x"].sparse and not shapes["y"].sparse


@pytest.fixture
def model():
    return parse("g (float[N] x, float[?] z) => (float[1] y) { [add] s = Add(x, c) y = Concat<axis=0>(s, z) }", c=FIVE)


def test_the_report_as_text_html_and_json(model):
    model.graph.node[0].name = "<b>\x1b[2J"
    shapes = infer_shapes(model)
    assert "float32[z_0 + 5]" in repr(shapes) and "N in {1, 5}" in repr(shapes) and "\x1b" not in repr(shapes)
    assert "&lt;b&gt;" in shapes._repr_html_() and "<b>" not in shapes._repr_html_()
    data = json.loads(shapes.to_json())
    assert data["values"]["y"] == {"kind": "tensor", "dtype": "float32", "shape": ["z_0 + 5"]}
    assert data["symbols"]["N"] == {"place": "axis 0 of 'x'", "allowed": [1, 5]}
    assert data["constraints"][0]["condition"] == "N in {1, 5}" and data["notes"][0]["kind"] == "conflict"


def test_the_report_survives_pickling(model):
    assert pickle.loads(pickle.dumps(infer_shapes(model))).resolve({"z_0": 1})["y"] == floats(6)


def test_annotate_gives_a_valid_copy_that_reads_back_the_same(model):
    before = model.SerializeToString()
    shapes = infer_shapes(model)
    annotated = shapes.annotate()
    onnx.checker.check_model(annotated, full_check=True)
    assert model.SerializeToString() == before
    assert [info.name for info in annotated.graph.value_info] == ["s"]
    assert annotated.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "z_0 + 5"
    again = infer_shapes(annotated)
    assert dict(again) == dict(shapes) and not again.notes


@pytest.mark.parametrize(
    "name", ["torch_encoder_dynamo", "knn_classifier_scan", "logreg_binary_zipmap", "function_default_attribute"]
)
def test_an_annotated_export_runs_elsewhere_as_before(name):
    (folder,) = (folder for folder in case_folders("exports", "corners") if folder.name == name)
    model = onnx.load(folder / "model.onnx")
    annotated, feeds = infer_shapes(model).annotate(), feeds_of(model, data_sets(folder)[0][0])
    assert len(annotated.functions) == len(model.functions)
    assert_same(run_onnxruntime(annotated, feeds), run_onnxruntime(model, feeds))
    assert_same(run(annotated, feeds), run(model, feeds))


def test_the_command(model, tmp_path):
    path, copy = tmp_path / "model.onnx", tmp_path / "annotated.onnx"
    onnx.save(model, path)

    def shapes(*arguments):
        return CliRunner().invoke(build_app(), ["shapes", str(path), *map(str, arguments)])

    assert "N in {1, 5}  Add node 'add'" in shapes().stdout
    printed = shapes("--set", "z_0=2", "--json", "-o", copy)
    assert json.loads(printed.stdout)["values"]["y"]["shape"] == [7]
    assert onnx.load(copy).graph.output[0].type.tensor_type.shape.dim[0].dim_value == 7
    refused = shapes("--set", "N=3")
    assert refused.exit_code == 1 and "N in {1, 5}" in refused.stderr and not refused.stdout
    assert "Its symbols are 'N', 'z_0'" in shapes("--set", "Q=3").stderr
    assert [shapes(*wrong).exit_code for wrong in (["--set", "N"], ["--set=N=-1"], ["--set=N=1", "--set=N=5"])] == [
        2
    ] * 3
    assert "onnxloom shapes model.onnx" in shapes("--help").stdout

"""OnnxTransformer."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.exceptions import NotFittedError

from onnxloom.estimators.base import OnnxEstimator
from onnxloom.graph.load import ModelSource, load_model
from onnxloom.graph.model import Model
from onnxloom.graph.save import from_portable, to_portable
from onnxloom.opset.prepare import prepare_model
from onnxloom.tables.batches import take_rows
from onnxloom.training.data.runner import BatchRunner
from onnxloom.training.data.tables import TableInputs
from onnxloom.training.model.outputs import check_value, default_output
from onnxloom.values import Tensor


@dataclass(repr=False, eq=False)
class OnnxTransformer(TransformerMixin, OnnxEstimator):  # type: ignore[misc]
    """Makes any value of an ONNX model a step in a pipeline. Nothing is trained.

    `output_name` is by default the first output of floats. Each sample's value is flattened to one row.
    """

    model_onnx: ModelSource
    output_name: str | None = None
    _: KW_ONLY
    columns: Iterable[str] | None = None
    engine: str = "compiled"
    threads: int | None = None

    def fit(self, X: Any, y: Any = None) -> Self:
        """Loads the model, and checks it on the first sample."""
        model = load_model(self.model_onnx)
        runner, tables = self._open(model, self.output_name)
        rows = self._rows(X, tables, reset=True)
        self._n_features_out = runner.run(take_rows(rows, slice(1)))[0].size
        self._model, self._runner, self._tables = model, runner, tables
        return self

    def transform(self, X: Any) -> Tensor:
        """Works before `fit` too, but then loads the model on every call."""
        if "_runner" in vars(self):
            runner, tables = self._runner, self._tables
        else:
            runner, tables = self._open(load_model(self.model_onnx), self.output_name)
        values = runner.run(self._rows(X, tables, reset=False))[0]
        return values.reshape(len(values), -1)

    def get_feature_names_out(self, input_features: Any = None) -> Tensor:
        """The value's name for a single column, and else `name_0`, `name_1` and so on."""
        if "_runner" not in vars(self):
            raise NotFittedError("Call fit first: it finds how many columns the value has.")
        name, count = self._runner.outputs[0], self._n_features_out
        return np.array([name] if count == 1 else [f"{name}_{column}" for column in range(count)], object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.input_tags.allow_nan = True
        # The model decides the type of its output.
        tags.transformer_tags.preserves_dtype = []
        return tags

    def _open(self, model: Model, output_name: str | None) -> tuple[BatchRunner, TableInputs]:
        prepared = prepare_model(model)
        graph = prepared.graph
        check_value(graph, output_name)
        name = output_name or default_output(graph) or graph.output_names[0]
        runner = BatchRunner(prepared, [name], self.engine, self.threads)
        return runner, TableInputs(model, runner.inputs, self.columns)

    def _fitted_data(self) -> dict[str, Any] | None:
        if "_runner" not in vars(self):
            return None
        count, names = self._features()
        return {
            "model": to_portable(self._model),
            "output_name": self._runner.outputs[0],
            "n_features": count,
            "feature_names": names,
            "n_features_out": self._n_features_out,
        }

    def _restore(self, fitted: dict[str, Any]) -> None:
        self._model, self._n_features_out = from_portable(*fitted["model"]), fitted["n_features_out"]
        self._runner, self._tables = self._open(self._model, fitted["output_name"])
        self._set_features(fitted["n_features"], fitted["feature_names"])

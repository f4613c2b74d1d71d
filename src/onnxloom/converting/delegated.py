"""A step that has no rule here is written by skl2onnx, or by a converter that was registered with it."""

import warnings
from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import onnx
from onnx import inliner

from onnxloom.converting.arithmetic import codes
from onnxloom.converting.estimator import as_matrix, call, plain_classes
from onnxloom.converting.features import Features
from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.trees.libraries import is_a
from onnxloom.converting.writer import FLOAT32, FLOAT64, INT64, OPSET, Matrix, Writer
from onnxloom.errors import sentence
from onnxloom.graph.model import ML
from onnxloom.runtime.session import InferenceSession
from onnxloom.values import STRING, DType, Tensor

if TYPE_CHECKING:
    from onnxloom.converting.conversion import Conversion

# These vote, so their label need not be the class with the best score.
_VOTERS = ("BaseSVC", "OneVsOneClassifier")
_CLOSE = 1e-6


class _Reading(NamedTuple):
    """One way to read a method's answer from an export: the last `width` columns of an output, times `sign`."""

    error: float
    model: onnx.ModelProto
    dtype: DType
    output: str
    found: Tensor
    width: int
    sign: int


def predicted(conversion: "Conversion", step: Any, x: Features, method: str) -> Matrix | None:
    labels = method == "predict" and hasattr(step, "classes_")
    has_scores = hasattr(step, "predict_proba") or hasattr(step, "decision_function")
    if labels and has_scores and not is_a(step, "sklearn", *_VOTERS):
        return None
    if any(column.is_text for column in x.columns):
        raise UnreadableError("it is not a step that is known to take text")
    best = _best_reading(step, x, method)
    name = _inlined(conversion.writer, best.model, x.numbers(best.dtype).name, best.output)
    whole = Matrix(conversion.writer, name, best.found.dtype, 0).inexact().reshaped(best.found.shape[1])
    if labels:
        classes = plain_classes(step)
        return codes(whole if whole.dtype == STRING else whole.astype(INT64), list(classes), range(len(classes)), 0)
    chosen = whole.take(range(whole.width - best.width, whole.width))
    return chosen if best.sign > 0 else -chosen


def _best_reading(step: Any, x: Features, method: str) -> _Reading:
    """skl2onnx does not say which output answers which method, nor for which steps it can write float64."""
    want, readings, failure = call(step, method, x.sample), list[_Reading](), "none of its outputs fits"
    if isinstance(want, list):
        raise UnreadableError("it has several sets of classes")
    for dtype in (FLOAT64, FLOAT32):
        try:
            readings += _readings(_exported(step, method, dtype, len(x.columns)), dtype, x, as_matrix(want))
        except UnreadableError:
            raise
        except Exception as error:
            failure = sentence(error).rstrip(".")
        if any(reading.error < _CLOSE for reading in readings):
            break
    if not readings:
        raise UnreadableError(f"skl2onnx cannot write its {method}: {failure}")
    return min(readings, key=lambda reading: reading.error)


def _exported(step: Any, method: str, dtype: DType, width: int) -> onnx.ModelProto:
    try:
        from skl2onnx import convert_sklearn, get_model_alias
        from skl2onnx.common._registration import get_converter
        from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType
    except ImportError:
        raise UnreadableError("it needs skl2onnx. Install onnxloom[convert]") from None
    try:
        alias = get_model_alias(type(step))
    except RuntimeError:
        raise UnreadableError(
            "no converter is known for its class. Register one with skl2onnx.update_registered_converter"
        ) from None
    allowed = get_converter(alias).get_allowed_options() or ()
    options = {"zipmap": False, "raw_scores": method == "decision_function"}
    options = {option: value for option, value in options.items() if option in allowed}
    inputs = [("X", (DoubleTensorType if dtype == FLOAT64 else FloatTensorType)([None, width]))]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = convert_sklearn(step, "step", inputs, target_opset={"": OPSET, ML: 3}, options={id(step): options})
    if dtype == FLOAT64 and any(n.domain == ML and n.op_type != "ArrayFeatureExtractor" for n in model.graph.node):
        raise TypeError("these operators are for float32")
    model = inliner.inline_local_functions(model) if model.functions else model
    # The nodes are to stand among those of one opset, whatever older one the export claims.
    for entry in model.opset_import:
        entry.version = entry.version if entry.domain else OPSET
    onnx.checker.check_model(model)
    return model


def _readings(model: onnx.ModelProto, dtype: DType, x: Features, want: Tensor) -> Iterator[_Reading]:
    values = InferenceSession(model, engine="numpy").run(None, {"X": as_matrix(x.sample).astype(dtype)})
    width = want.shape[1]
    for (output, value), sign in product(zip(model.graph.output, values, strict=True), (1, -1)):
        found = np.reshape(value, (len(want), -1))
        if found.shape[1] != width and (found.shape[1], width) != (2, 1):
            continue
        if found.dtype.kind in "OU" or want.dtype.kind in "OU":
            error = np.mean(found[:, -width:].astype(str) != want.astype(str))
        else:
            error = np.nan_to_num(np.abs(sign * found[:, -width:] - want) / (1 + np.abs(want)), nan=1).mean()
        yield _Reading(float(error), model, dtype, output.name, found, width, sign)


def _inlined(writer: Writer, model: onnx.ModelProto, source: str, output: str) -> str:
    prefix = f"{writer.fresh('step')}_"
    _add_prefix(graph := model.graph, prefix)
    writer.nodes += [onnx.helper.make_node("Identity", [source], [f"{prefix}X"]), *graph.node]
    writer.constants += graph.initializer
    return prefix + output


def _add_prefix(graph: onnx.GraphProto, prefix: str) -> None:
    """onnx's own function misses the outer values that a nested body reads."""
    for named in (*graph.input, *graph.output, *graph.initializer, *graph.value_info, *graph.node):
        named.name = named.name and prefix + named.name
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [name and prefix + name for name in names]
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                _add_prefix(attribute.g, prefix)

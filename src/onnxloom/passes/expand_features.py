"""The ai.onnx.ml operators that prepare features, as standard operators."""

import math

import numpy as np

from onnxloom.graph.element_types import code_of
from onnxloom.graph.model import ML
from onnxloom.kernels.ml.encoders import NO_CATEGORY, decode_categories
from onnxloom.kernels.ml.preprocessing import NORMS, decode_imputer, decode_scaler, decode_widths
from onnxloom.opset.ml_attributes import FLOAT32, FLOAT64, INT64, read_choice, read_list, score_dtype
from onnxloom.opset.schemas import attribute_value
from onnxloom.passes.expansion import Expansion, NoExpansionError
from onnxloom.values import STRING


def scaler(e: Expansion) -> tuple[str, ...]:
    width = max(values.size for values in decode_scaler(e.node))
    x = e.features(width if width > 1 else None)
    for name, op_type in (("offset", "Sub"), ("scale", "Mul")):
        if size := read_list(e.node, name, FLOAT32).size:
            x = e.op(op_type, x, e.weight(name, np.array(0) if size == 1 and not e.input_shape() else None))
    return (e.result(x),)


def normalizer(e: Expansion) -> tuple[str, ...]:
    norm, x, rank = read_choice(e.node, "norm", NORMS), e.features(), len(e.input_shape())
    if rank not in (1, 2):
        raise NoExpansionError
    if norm == "L1":
        size = e.reduce("ReduceSum", e.op("Abs", x), rank - 1, keepdims=1)
    else:
        size = e.reduce("ReduceMax" if norm == "MAX" else "ReduceSumSquare", x, rank - 1, keepdims=1)
    # The root comes after the guard, so that a row of zeros has a finite gradient.
    size = e.op("Where", e.op("Equal", size, e.number(0)), e.number(1), size)
    return (e.result(e.op("Div", x, e.op("Sqrt", size) if norm == "L2" else size)),)


def binarizer(e: Expansion) -> tuple[str, ...]:
    given = e.input_dtype()
    dtype = given if given.kind == "f" else FLOAT64
    above = e.op("Greater", e.features(dtype=dtype), e.number(attribute_value(e.node, "threshold"), dtype))
    return (e.op("Cast", above, to=code_of(given)),)


def imputer(e: Expansion) -> tuple[str, ...]:
    (replaced, imputed), dtype = decode_imputer(e.node), e.input_dtype()
    x = e.features(imputed.size if imputed.ndim else None, dtype)
    if dtype.kind == "f":
        missing = e.op("IsNaN", x) if math.isnan(replaced) else e.op("Equal", x, e.number(replaced, dtype))
    else:
        wide = INT64 if isinstance(replaced, int) else FLOAT64
        missing = e.op("Equal", e.cast(x, dtype, wide), e.number(replaced, wide))
    return (e.op("Where", missing, e.number(imputed.astype(dtype), dtype), x),)


def array_feature_extractor(e: Expansion) -> tuple[str, ...]:
    (x, indices), rank = e.node.inputs, len(e.input_shape())
    if not rank:
        raise NoExpansionError
    if len(e.input_types[1].shape or ()) != 1:
        indices = e.op("Reshape", indices, e.integers([-1]))
    picked = e.op("Gather", x, indices, axis=rank - 1)
    return (picked if rank > 1 else e.op("Unsqueeze", picked, e.integers([0])),)


def feature_vectorizer(e: Expansion) -> tuple[str, ...]:
    parts = []
    for position, width in enumerate(decode_widths(e.node)):
        part, shape = e.features(dtype=score_dtype(e.node), position=position), e.input_shape(position)
        part = part if len(shape) == 2 else e.op("Flatten", part, axis=int(len(shape) > 1))
        given = shape[-1] if len(shape) in (1, 2) else None
        if given is None or given < width:
            part, given = e.op("Pad", part, e.integers([0, 0, 0, width])), None
        parts.append(part if given == width else e.op("Slice", part, *(e.integers([n]) for n in (0, width, 1))))
    return (e.op("Concat", *parts, axis=1),)


def one_hot_encoder(e: Expansion) -> tuple[str, ...]:
    categories, given, x = decode_categories(e.node), e.input_dtype(), e.node.inputs[0]
    listed, is_text, rank = categories.tolist(), categories.dtype == STRING, len(e.input_shape())
    refuses_unknown, dtype = not attribute_value(e.node, "zeros"), score_dtype(e.node)
    if is_text != (given == STRING):
        raise NoExpansionError
    last_places = {category: place for place, category in enumerate(listed)}
    if is_text:
        categories = np.arange(len(listed))
        table = {"keys_strings": list(last_places), "values_int64s": list(last_places.values())}
        table = table if e.node.version > 1 else {"classes_strings": listed}
        x = e.foreign_op("LabelEncoder", x, ML, e.node.version, **table, default_int64=len(listed))
        # An unknown category is then an index out of range.
        x = e.op("Gather", e.integers(categories), x) if refuses_unknown else x
    elif given.kind == "f":
        in_range = e.op("Less", e.op("Abs", x), e.number(-NO_CATEGORY, given))
        x = e.cast(e.op("Where", in_range, x, e.number(NO_CATEGORY, given)), given, INT64)
    else:
        x = e.cast(x, given, INT64)
    matches = e.op("Equal", e.op("Unsqueeze", x, e.integers([rank])), e.integers(categories))
    if len(last_places) < len(listed):
        # The last of equal categories wins.
        matches = e.op("And", matches, e.builder.constant(np.isin(range(len(listed)), list(last_places.values()))))
    encoded = e.op("Cast", matches, to=code_of(dtype))
    if is_text or not refuses_unknown:
        return (encoded,)
    misses = e.op("Sub", e.number(1, dtype), e.reduce("ReduceMax", encoded, rank, keepdims=1))
    return (e.op("Mul", encoded, e.op("Gather", e.number([1], dtype), e.cast(misses, dtype, INT64))),)

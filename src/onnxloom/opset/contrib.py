"""Schemas of the vendor operators that onnx does not describe."""

from typing import Any, NamedTuple

from onnx import AttributeProto

from onnxloom.graph.model import MICROSOFT, PRIVATE


class Absent(NamedTuple):
    """An attribute with no default."""

    kind: int
    required: bool = False


def _between(low: int, high: int) -> range:
    return range(low, high + 1)


_ONE, _TWO = _between(1, 1), _between(2, 2)
_INT, _FLOAT, _INTS = Absent(AttributeProto.INT), Absent(AttributeProto.FLOAT), Absent(AttributeProto.INTS)
_NEEDED_INT = Absent(AttributeProto.INT, required=True)
_STRING = Absent(AttributeProto.STRING)
_TOKENIZER = {
    "mark": _NEEDED_INT,
    "mincharnum": _NEEDED_INT,
    "pad_value": Absent(AttributeProto.STRING, required=True),
    "separators": Absent(AttributeProto.STRINGS),
    "tokenexp": _STRING,
}

# (domain, operator): (input count, output count, each attribute's default).
CONTRIB: dict[tuple[str, str], tuple[range, range, dict[str, Any]]] = {
    (MICROSOFT, "BiasGelu"): (_TWO, _ONE, {}),
    (MICROSOFT, "CDist"): (_TWO, _ONE, {"metric": "sqeuclidean"}),
    (MICROSOFT, "DynamicQuantizeMatMul"): (_between(3, 5), _ONE, {}),
    (MICROSOFT, "FastGelu"): (_between(1, 2), _ONE, {}),
    (MICROSOFT, "FusedConv"): (
        _between(2, 4),
        _ONE,
        {
            "auto_pad": "NOTSET",
            "group": 1,
            "activation": _STRING,
            "activation_params": Absent(AttributeProto.FLOATS),
            **dict.fromkeys(("kernel_shape", "dilations", "strides", "pads"), _INTS),
        },
    ),
    (MICROSOFT, "FusedGemm"): (
        _between(2, 3),
        _ONE,
        {
            "alpha": 1.0,
            "beta": 1.0,
            "transA": 0,
            "transB": 0,
            "activation": _STRING,
            **dict.fromkeys(("activation_alpha", "activation_beta", "activation_gamma"), _FLOAT),
        },
    ),
    (MICROSOFT, "FusedMatMul"): (
        _TWO,
        _ONE,
        {"alpha": 1.0, "transA": 0, "transB": 0, "transBatchA": 0, "transBatchB": 0},
    ),
    (MICROSOFT, "Gelu"): (_ONE, _ONE, {}),
    (MICROSOFT, "MatMulIntegerToFloat"): (_between(4, 7), _ONE, {}),
    (MICROSOFT, "MatMulNBits"): (
        _between(3, 6),
        _ONE,
        {"bits": 4, "accuracy_level": 0, "weight_prepacked": 0, **dict.fromkeys(("K", "N", "block_size"), _NEEDED_INT)},
    ),
    (MICROSOFT, "QuickGelu"): (_ONE, _ONE, {"alpha": 1.702}),
    (MICROSOFT, "SkipLayerNormalization"): (_between(3, 5), _between(1, 4), {"epsilon": 1e-12}),
    (MICROSOFT, "SkipSimplifiedLayerNormalization"): (_between(3, 4), _between(1, 4), {"epsilon": 1e-12}),
    (MICROSOFT, "Tokenizer"): (_ONE, _ONE, _TOKENIZER),
    (PRIVATE, "TokenNumbers"): (_ONE, _ONE, {**_TOKENIZER, "words": Absent(AttributeProto.STRINGS, required=True)}),
    (PRIVATE, "RunSeed"): (_between(0, 0), _ONE, {}),
    (PRIVATE, "Probit"): (_ONE, _ONE, {}),
    (PRIVATE, "PairwiseCoupling"): (_ONE, _ONE, {"classes": _NEEDED_INT}),
    # onnxruntime's optimizer writes these into the default domain, the first where the opset is too old to have it.
    ("", "LayerNormalization"): (_between(2, 3), _between(1, 3), {"axis": -1, "epsilon": 1e-5, "stash_type": 1}),
    ("", "SimplifiedLayerNormalization"): (_TWO, _between(1, 2), {"axis": -1, "epsilon": 1e-5, "stash_type": 1}),
}

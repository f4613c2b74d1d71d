"""The com.microsoft operators, against onnxruntime, which defines them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema
from onnxruntime.quantization import QuantType, quantize_dynamic

from onnxloom.graph.model import MICROSOFT
from onnxloom.opset.contrib import CONTRIB
from onnxloom.opset.schemas import find_schema
from support.cases import CASES, data_sets, feeds_of
from support.models import assert_same, run, run_onnxruntime
from support.networks import check_node


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def floats(rng, *shapes):
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def check(op_type, inputs, **options):
    check_node(op_type, inputs, {"opset": 1, "domain": MICROSOFT, **options})


def test_the_schemas_are_those_of_onnxruntime():
    theirs = {(s.domain, s.name): s for s in get_all_operator_schema() if s.since_version == 1}
    for domain, op_type in (key for key in CONTRIB if key[0] in ("", MICROSOFT)):
        ours, schema = find_schema(domain, op_type, 1), theirs[domain, op_type]
        assert ours.inputs == range(schema.min_input, schema.max_input + 1)
        assert ours.outputs == range(schema.min_output, schema.max_output + 1)
        assert {name: int(a.type) for name, a in schema.attributes.items()}.items() <= ours.kinds.items()
        assert ours.required == {name for name, attribute in schema.attributes.items() if attribute.required}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("op_type", "count"), [("Gelu", 1), ("BiasGelu", 2), ("FastGelu", 1), ("FastGelu", 2), ("QuickGelu", 1)]
)
def test_gelus(op_type, count, dtype, rng):
    check(op_type, [x.astype(dtype) for x in floats(rng, (2, 3, 4), 4)[:count]])


@pytest.mark.parametrize("flags", range(16))
def test_fused_matmul(flags, rng):
    names = ("transA", "transB", "transBatchA", "transBatchB")
    a, b = floats(rng, (2, 3, 4, 5), (2, 3, 5, 6))
    a, b = (x.swapaxes(2, 3) if flags >> bit & 1 else x for bit, x in enumerate((a, b)))
    a, b = (np.moveaxis(x, 2, 0) if flags >> bit & 1 else x for bit, x in enumerate((a, b), 2))
    check("FusedMatMul", [a.copy(), b.copy()], alpha=0.5, **{name: flags >> bit & 1 for bit, name in enumerate(names)})


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", {}),
        ("Tanh", {}),
        ("Sigmoid", {}),
        ("LeakyRelu", {"alpha": 0.3}),
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
        ("Selu", {"alpha": 1.5, "gamma": 2.0}),
    ],
)
def test_fused_gemm(activation, parameters, rng):
    attributes = {f"activation_{name}": value for name, value in parameters.items()}
    check(
        "FusedGemm", floats(rng, (3, 4), (5, 4), 5), transB=1, alpha=0.5, beta=2.0, activation=activation, **attributes
    )


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", None), ("LeakyRelu", [0.3]), ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4])],
)
def test_fused_conv(activation, parameters, count, rng):
    inputs = floats(rng, (2, 4, 5, 5), (6, 2, 3, 3), 6, (2, 6, 5, 5))[:count]
    check("FusedConv", inputs, group=2, pads=[1] * 4, activation=activation, activation_params=parameters)


@pytest.mark.parametrize("skip", [(2, 3, 4), (1, 3, 4), (3, 4)])
@pytest.mark.parametrize(
    ("op_type", "parameters"),
    [("SkipLayerNormalization", 1), ("SkipLayerNormalization", 3), ("SkipSimplifiedLayerNormalization", 2)],
)
def test_skip_normalization(op_type, parameters, skip, rng):
    check(op_type, floats(rng, (2, 3, 4), skip, *[4] * parameters), epsilon=0.01, n_outputs=4)


@pytest.mark.parametrize("columns", [(), (5,)])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantized_products(dtype, columns, rng):
    a, scale, bias = floats(rng, (2, 3, 8), columns, 5)
    # Seven bits, because onnxruntime saturates sums of full bytes on some processors.
    b, zero = (rng.integers(0, 64, shape).astype(dtype) for shape in ((8, 5), columns))
    check("DynamicQuantizeMatMul", [a, b, scale / 50, zero, bias])
    steps, step = rng.integers(0, 256, a.shape).astype(np.uint8), np.array(0.01, np.float32)
    check("MatMulIntegerToFloat", [steps, b, step, scale / 50, np.array(100, np.uint8), zero, bias])


@pytest.mark.parametrize("zero_points", [None, "packed", "float"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_matmul_n_bits(bits, zero_points, rng):
    a, scales, bias = floats(rng, (2, 3, 40), (5, 3), 5)
    b, packed = (rng.integers(0, 256, shape).astype(np.uint8) for shape in ((5, 3, 2 * bits), (5, -(-3 * bits // 8))))
    zeros = {"packed": packed, "float": scales + 1 if bits == 4 else None}.get(zero_points)
    check("MatMulNBits", [a, b, scales / 50, zeros, None, bias], K=40, N=5, bits=bits, block_size=16, constants=[1, 2])


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize(
    "case", ["torch_cnn_legacy", "torch_encoder_legacy", "torch_encoder_dynamo", "torch_mlp_legacy"]
)
def test_models_saved_by_onnxruntime(case, quantized, engine, tmp_path):
    folder = CASES / "exports" / case
    source = folder / "model.onnx"
    if quantized:
        bare = onnx.load(source)
        del bare.graph.value_info[:]
        quantize_dynamic(bare, source := tmp_path / "quantized.onnx", weight_type=QuantType.QUInt8)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    onnxruntime.InferenceSession(source, options)
    model = onnx.load(tmp_path / "saved.onnx")
    assert any(node.domain == MICROSOFT for node in model.graph.node)
    feeds = feeds_of(model, data_sets(folder)[0][0])
    assert_same(run(model, feeds, engine), run_onnxruntime(model, feeds), 1e-4, 1e-4)

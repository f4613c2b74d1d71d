"""An axis that does not exist, or a wrong count of parts, is refused, even where no element would be read."""

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxloom
from onnxloom.opset.contrib import CONTRIB
from onnxloom.opset.schemas import find_schema
from support.models import parse, run, single_node


def is_axis(name):
    return name.endswith(("axis", "axes")) and not name.startswith("noop")


def axis_attributes():
    standard = ((s.domain, s.name, s.since_version) for s in onnx.defs.get_all_schemas_with_history())
    for key in (*standard, *((domain, op_type, 1) for domain, op_type in CONTRIB)):
        if schema := find_schema(*key):
            yield from ((*key, schema, name) for name in schema.kinds if is_axis(name))


@pytest.mark.parametrize("axis", [1000, -1000])
def test_an_axis_that_no_tensor_has_is_refused_at_load_for_every_operator(axis, engine):
    empty = helper.make_graph([], "body", [], [])
    stand_ins = {onnx.AttributeProto.INT: 1, onnx.AttributeProto.INTS: [1], onnx.AttributeProto.GRAPH: empty}
    swept = set()
    for domain, op_type, version, schema, name in axis_attributes():
        attributes = {required: stand_ins[schema.kinds[required]] for required in schema.required}
        attributes[name] = axis if schema.kinds[name] == onnx.AttributeProto.INT else [0, axis]
        model, _ = single_node(op_type, [np.float32([1])] * schema.inputs[0], version, domain, schema.outputs[0])
        model.graph.node[0].attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
        with pytest.raises(onnxloom.ModelError, match=f"axis {axis} in '{name}'"):
            onnxloom.InferenceSession(model, engine=engine)
        swept.add(op_type)
    assert len(swept) > 60


@pytest.mark.parametrize("rows", [0, 2])
@pytest.mark.parametrize(
    "node",
    [
        *(f"{op} <axis = 4> (x)" for op in ("ArgMax", "ArgMin", "Concat", "Flatten", "Hardmax", "LogCumSumExp")),
        *(f"{op} <axis = 4> (x)" for op in ("LogSoftmax", "LpNormalization", "Softmax", "Unique")),
        *(f"{op} <axis = 4> (x, x)" for op in ("LayerNormalization", "RMSNormalization", "TensorScatter")),
        "Gather <axis = 4> (x, one)",
        *(f"{op}(x, four)" for op in ("CumProd", "CumSum")),
        *(f"{op}(x, axes)" for op in ("ReduceMax", "ReduceSum", "Squeeze", "Unsqueeze")),
        "Split <axis = 4, num_outputs = 1> (x)",
        "Slice(x, one, one, axes)",
        'Pad(x, lengths, "", axes)',
        "MeanVarianceNormalization <axes = [4]> (x)",
        "ReverseSequence <batch_axis = 1, time_axis = 4> (x, lengths)",
    ],
)
def test_an_axis_past_the_rank_is_refused_by_inference_and_both_engines(node, rows):
    """Native code trusts inference for a result that is empty or constant."""
    constants = {"one": [1], "four": 4, "axes": [4], "lengths": [0, 0]}
    model = parse(f"g (float[{rows}, 2] x) => (y) {{ y = {node} }}", opset=onnx.defs.onnx_opset_version(), **constants)
    with pytest.raises(onnxloom.OnnxLoomError, match="axis"):
        onnxloom.infer_shapes(model)
    for engine in ("numpy", "compiled"):
        with pytest.raises(onnxloom.OnnxLoomError, match="axis"):
            run(model, {"x": np.ones((rows, 2), np.float32)}, engine)


@pytest.mark.parametrize("count", [-2, 0, 1, 3])
@pytest.mark.parametrize("inputs", ["x", "x, parts"])
def test_num_outputs_must_count_the_outputs_of_a_split(count, inputs, engine):
    model = parse(f"g (float[6] x) => (a, b) {{ a, b = Split <num_outputs = {count}> ({inputs}) }}", parts=[3, 3])
    with pytest.raises(onnxloom.ModelError, match=f"has 2 outputs, and its num_outputs is {count}"):
        onnxloom.InferenceSession(model, engine=engine)

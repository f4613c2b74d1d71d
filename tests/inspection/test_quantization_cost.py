"""compare, where one side or both are quantized."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxloom
from support.inspection import quantized_network
from support.models import parse

each_form = pytest.mark.parametrize("form", ["qdq", "operator", "dynamic"])


def decibels(exact, other):
    return 10 * np.log10(np.square(exact).sum() / np.square(exact - other).sum())


@each_form
def test_layers_are_ranked_by_their_own_error(form):
    plain, quantized, feeds = quantized_network(form)
    report = onnxloom.compare(plain, feeds, quantized, ["numpy"])
    layers = {layer.node: layer for layer in report.layers}
    assert report.layers[0].node == "second" and layers.keys() - {"x"} == {"first", "second", "third"}
    # The last layer is good, and its result is bad.
    assert layers["third"].own_db > layers["third"].total_db + 10
    assert "own dB" in str(report) and json.loads(report.to_json())["layers"][0]["node"] == "second"
    backwards = onnxloom.compare(quantized, feeds, plain, ["numpy"]).layers
    assert [(x.node, x.own_db) for x in backwards] == [(x.node, x.own_db) for x in report.layers]


def test_the_ratios_are_those_of_their_definitions():
    plain, quantized, feeds = quantized_network("dynamic")
    exact, rounded = (onnxloom.InferenceSession(m, engine="numpy").trace(feeds) for m in (plain, quantized))
    from_rounded = rounded["r1"] @ exact["w2"]
    worst = onnxloom.compare(plain, feeds, quantized, ["numpy"]).layers[0]
    want = (
        decibels(from_rounded, rounded["p2"]),
        decibels(exact["p2"], from_rounded),
        decibels(exact["p2"], rounded["p2"]),
    )
    assert (worst.own_db, worst.inherited_db, worst.total_db) == pytest.approx(want, abs=0.01)


@pytest.mark.parametrize("form", ["qdq", "operator"])
def test_a_folded_relu_is_paired_with_its_rounded_result(form):
    plain, quantized, feeds = quantized_network(form)
    assert not any(node.op_type == "Relu" for node in quantized.graph.node)
    compared = {entry.name: entry for entry in onnxloom.compare(plain, feeds, quantized, ["numpy"]).compared}
    assert "p1" not in compared and compared["r1"].other_name != "r1" and compared["r1"].snr_db > 35


def rounding(nudge, last="Mul(sum, one)"):
    text = f"""g (float[N,2] x) => (float[N,1] y, float[N,2] back) {{
        moved = Add(x, nudge) q = QuantizeLinear(moved, scale, zero) back = DequantizeLinear(q, scale, zero)
        sum = MatMul(back, w) y = {last} }}"""
    stored = {"scale": np.float32(0.5), "zero": np.uint8(0), "w": np.float32([[3], [1]]), "one": np.float32(1)}
    return parse(text, nudge=np.float32(nudge), **stored)


def test_one_rounding_step_and_what_follows_from_it_is_no_failure():
    feeds = {"x": np.float32([[1.25, 2], [3, 4]])}
    report = onnxloom.compare(rounding(0), feeds, rounding(1e-6), ["numpy"])
    assert report.ok and {entry.name for entry in report.compared if entry.rounded} == {"q", "back", "sum", "y"}
    assert "Single rounding steps" in str(report)
    assert onnxloom.compare(rounding(0), feeds, rounding(1e-6, "Add(sum, one)"), ["numpy"]).first_difference.name == "y"
    assert {"q", "y"} <= {e.name for e in onnxloom.compare(rounding(0), feeds, rounding(1), ["numpy"]).differences}


def test_a_changed_weight_is_the_only_layer_with_an_error():
    plain, _, feeds = quantized_network("dynamic")
    other = onnx.ModelProto.FromString(plain.SerializeToString())
    other.graph.initializer[0].CopyFrom(
        numpy_helper.from_array(numpy_helper.to_array(plain.graph.initializer[0]) * np.float32(1.1), "w1")
    )
    (layer,) = onnxloom.compare(plain, feeds, other, ["numpy"]).layers
    assert (layer.node, layer.own_db, layer.inherited_db) == ("first", pytest.approx(20, abs=0.01), np.inf)


@pytest.mark.download
def test_minilm_and_its_int8_form():
    hub = pytest.importorskip("huggingface_hub")
    try:
        plain, quantized = (
            hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/model{end}.onnx") for end in ("", "_quantized")
        )
    except OSError as error:
        pytest.skip(f"MiniLM cannot be downloaded: {type(error).__name__}")
    ids = np.random.default_rng(0).integers(1000, 20000, (2, 32))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    worst = next(x for x in onnxloom.compare(plain, feeds, quantized, ["numpy"]).layers if x.operator == "MatMul")
    assert "layer.3/intermediate/dense" in worst.node and worst.own_db == pytest.approx(26, abs=1)

"""Every report and edit, on every exported model and on MiniLM."""

import json

import numpy as np
import onnx
import pytest

import onnxloom
from support.cases import case_folders
from support.inspection import case_model, run_script
from support.models import assert_same, run


def check_reports(model, feeds):
    session = onnxloom.InferenceSession(model, engine="numpy")
    trace, profile = session.trace(feeds, iterations=2), session.profile(feeds, runs=1)
    assert_same([trace[info.name] for info in model.graph.output], session.run(None, feeds), 0, 0)
    overview, precision = onnxloom.show(model), onnxloom.check_precision(model, feeds)
    assert overview.problem is None and len(precision.rows) <= precision.n_rows / 5
    for report in (overview, trace, profile, precision):
        assert json.loads(report.to_json()) == report.to_dict() and str(report) and report._repr_html_()
    assert len(onnxloom.describe(model)["graph"]["nodes"]) == len(model.graph.node)
    for view in (
        onnxloom.to_text(model),
        onnxloom.to_dot(model),
        onnxloom.to_html(model, trace=trace, profile=profile),
    ):
        assert all(node.op_type in view for node in model.graph.node if node.op_type != "Constant")
    return trace


def is_standard(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def check_edits(model, feeds, trace):
    want = [trace[info.name] for info in model.graph.output]
    assert_same(run_script(onnxloom.to_python(model), feeds), want, 0, 0)
    small, wide = onnxloom.optimize(model), onnxloom.to_float64(model)
    assert_same(run(small, feeds), want)
    assert onnxloom.compare(wide, feeds, engines=["numpy"], expected=want, rtol=1e-3).ok
    assert not any(getattr(value, "dtype", None) == np.float32 for value in run(wide, feeds))
    assert not is_standard(model) or (is_standard(small) and is_standard(wide))

    middle = model.graph.node[len(model.graph.node) // 2].output[0]
    front, back = onnxloom.extract(model, outputs=[middle]), onnxloom.extract(model, inputs=[middle])
    for part, values in ((front, [trace[middle]]), (back, want)):
        onnx.checker.check_model(part)
        assert_same(run(part, {info.name: trace[info.name] for info in part.graph.input}), values, 0, 0)


@pytest.mark.thorough
@pytest.mark.parametrize("folder", case_folders("exports"), ids=lambda folder: folder.name)
def test_an_export(folder):
    model, feeds, answers = case_model(folder)
    before = model.SerializeToString()
    check_edits(model, feeds, check_reports(model, feeds))
    assert onnxloom.compare(model, feeds, engines=["numpy"], expected=answers).ok
    assert model.SerializeToString() == before


@pytest.mark.download
def test_minilm():
    hub = pytest.importorskip("huggingface_hub")
    try:
        model = onnx.load(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except OSError as error:
        pytest.skip(f"MiniLM cannot be downloaded: {type(error).__name__}")
    ids = np.random.default_rng(0).integers(1000, 20000, (2, 8))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    check_edits(model, feeds, check_reports(model, feeds))
    assert onnxloom.compare(model, feeds).ok

"""Inferred shapes against the values that flow through exported models."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import defs

import onnxloom
from onnxloom.graph.builder import make_node
from onnxloom.kernels.registry import kernel
from onnxloom.opset.functions import composites
from onnxloom.shapes.registry import rule
from support.cases import case_folders, data_sets, feeds_of


def exactness(model, feeds):
    """Counts the tensors whose shape is exact and those left open. A wrong one fails."""
    names = [name for node in model.graph.node for name in node.output if name]
    values = onnxloom.InferenceSession(model, engine="numpy").run(names, feeds)
    shapes = onnxloom.infer_shapes(model)
    sizes = {
        str(dim): size
        for name, value in feeds.items()
        for dim, size in zip(shapes[name].shape or (), getattr(value, "shape", ()), strict=False)
        if isinstance(dim, onnxloom.Dim)
    }
    resolved, counts = shapes.resolve(sizes), Counter()
    for name, value in zip(names, values, strict=True):
        assert resolved[name].is_compatible(value), (name, resolved[name])
        if isinstance(value, np.ndarray):
            assert shapes[name].resolve(sizes).is_compatible(value), (name, shapes[name])
            exact = resolved[name].shape == value.shape and resolved[name].dtype is not None
            counts["exact" if exact else "open"] += 1
    return counts


def test_exports_are_nearly_all_exact_and_never_wrong():
    counts = Counter()
    for folder in case_folders("exports", "corners"):
        model = onnx.load(folder / "model.onnx")
        counts += exactness(model, feeds_of(model, data_sets(folder)[0][0]))
    assert counts["exact"] >= 0.97 * counts.total() > 1000


def test_every_kernel_has_a_rule_or_a_function_body():
    def has_body(domain, op_type, version):
        if composites.find(make_node(op_type, [], [], version, domain)):
            return True
        schemas = (s for s in defs.get_all_schemas_with_history() if (s.domain, s.name) == (domain, op_type))
        return all(s.has_function or s.has_context_dependent_function for s in schemas) and defs.has(op_type, domain)

    def first_version(domain, op_type):
        versions = (version for version in range(1, 100) if defs.has(op_type, version, domain))
        return next(versions, 1)

    entries = [(domain, op_type, max(since, first_version(domain, op_type))) for domain, op_type, since in kernel]
    assert [entry for entry in entries if rule.lookup(*entry) is None and not has_body(*entry)] == []


def downloaded(repository, path):
    from huggingface_hub import hf_hub_download

    try:
        return onnx.load(hf_hub_download(repository, path))
    except OSError as error:
        pytest.skip(f"{repository} cannot be downloaded: {error}")


@pytest.mark.download
def test_minilm():
    model = downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    assert not exactness(model, {info.name: np.ones((3, 7), np.int64) for info in model.graph.input})["open"]
    shapes = onnxloom.infer_shapes(model)
    assert str(shapes["last_hidden_state"]) == "float32[batch_size, sequence_length, 384]"
    assert [constraint.condition for constraint in shapes.constraints] == ["sequence_length <= 512"]


@pytest.mark.download
def test_piper_voice():
    model = downloaded("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    feeds = {"input": np.array([[1, 20, 2]]), "input_lengths": np.array([3]), "scales": np.array([0.6, 1, 0.8], "f4")}
    counts = exactness(model, feeds)
    # The rest depend on the data: the durations that the model predicts, and its masks.
    assert counts["exact"] > 0.8 * counts.total()
    assert all(result.shape is not None for result in onnxloom.infer_shapes(model).values())


@pytest.mark.parametrize("folder", case_folders("broken"), ids=lambda folder: folder.name)
def test_a_broken_model_is_refused_or_described(folder):
    try:
        shapes = onnxloom.infer_shapes(folder / "model.onnx")
    except onnxloom.OnnxLoomError as error:
        assert "Error" not in str(error)
    else:
        assert shapes.to_dict()["values"].keys() == shapes.keys() and repr(shapes)

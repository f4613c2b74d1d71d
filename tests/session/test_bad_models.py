"""Whatever is wrong with a model, all that comes out is a short OnnxLoomError."""

import pickle
import random

import numpy as np
import onnx
import pytest

import onnxloom
from onnxloom import InferenceSession, ModelError, RunError, limits
from onnxloom.executable.results import owned
from support.cases import case_folders, data_sets, feeds_of
from support.models import parse, run
from support.mutations import damaged, mutated

X = {"x": np.float32([1])}
FILES = {
    "empty": b"",
    "no graph": b"id,x\n1,2\n",
    "another format": b"Not Found\n",
    "truncated": parse("g (float[1] x) => (y) { y = Neg(x) }").SerializeToString()[:20],
    "zip archive": b"PK\x03\x04\x14\x00",
    "pickle": pickle.dumps({}, 2),
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
    "text syntax": b'<\n  ir_version: 10,\n  opset_import: ["" : 21]\n>',
    "web page": b"<html>",
    "JSON": b'{"learner": {}}',
}


@pytest.mark.parametrize("opener", [InferenceSession, onnxloom.infer_shapes])
def test_a_file_that_is_no_model_is_called_that(opener, tmp_path):
    path = tmp_path / "model.onnx"
    for cause, data in FILES.items():
        path.write_bytes(data)
        with pytest.raises(ModelError, match=f"is not an ONNX model: .*{cause}"):
            opener(path)
    with path.open("wb") as file:
        file.truncate(limits.MAX_MODEL_BYTES + 1)
    with pytest.raises(ModelError, match="2 GiB"):
        opener(path)
    path.unlink()
    for unreadable in (path, tmp_path, "a\0b"):
        with pytest.raises(ModelError, match="Cannot read the model"):
            opener(unreadable)


@pytest.mark.parametrize("folder", case_folders("corners")[::2], ids=lambda folder: folder.name)
def test_damage_gives_an_answer_or_a_short_refusal(folder):
    # A mutated trip count is a valid way to loop for ever.
    model, rng = onnx.load(folder / "model.onnx"), random.Random(folder.name)
    feeds, may_run = feeds_of(model, data_sets(folder)[0][0]), "Loop" not in onnx.printer.to_text(model)
    for turn in range(12):
        broken = mutated(model, rng) if turn % 2 else damaged(model.SerializeToString(), rng)
        try:
            onnxloom.infer_shapes(broken, strict=False)
            session = InferenceSession(broken, engine="compiled" if turn == 1 else "numpy")
            if may_run:
                session.run(None, feeds)
        except onnxloom.OnnxLoomError as error:
            assert len(str(error)) < 700 and str(error).isprintable()


def test_unsupported_operators_are_listed_together(engine):
    with pytest.raises(ModelError, match=r"One \(domain 'local', opset 1\), Two .*operators="):
        InferenceSession(parse("g (float[1] x) => (y) { h = local.Two(x) y = local.One(h) }"), engine=engine)


def test_opsets_past_the_known_ones():
    model = parse("g (float[1] x) => (y) { y = com.microsoft.Gelu(x) }")
    model.opset_import[2].version = 2**40
    assert run(model, X)[0].shape == (1,)
    model.opset_import[0].version = 999
    with pytest.raises(ModelError, match="Upgrade onnx"):
        InferenceSession(model)


def test_nesting_past_the_limit():
    model = parse("g (bool c) => (c) { }")
    graph = model.graph
    for _ in range(limits.MAX_SUBGRAPH_DEPTH + 1):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.SetInParent()
    with pytest.raises(ModelError, match="nested past the limit"):
        InferenceSession(model)


def test_a_huge_constant_is_refused_and_never_folded(engine):
    session = InferenceSession(parse("g (float[1] x) => (y) { y = Expand(x, s) }", s=[2**40]), engine=engine)
    with pytest.raises(RunError, match=r"Expand node .* limit of 256 GiB"):
        session.run(None, X)


def test_a_result_that_memory_cannot_hold():
    with pytest.raises(RunError, match="not enough memory"):
        owned([np.broadcast_to(np.uint8(0), 2**62)], [])


def test_names_from_a_model_stay_text(engine):
    model = parse("g (float[N,2] x) => (y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "\x1b[2J" * 500
    for feeds in (X, {}):
        with pytest.raises(onnxloom.FeedError) as caught:
            run(model, feeds, engine)
        assert str(caught.value).isprintable() and len(str(caught.value)) < 700

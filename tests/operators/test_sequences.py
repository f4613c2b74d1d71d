"""Sequences and optionals."""

import numpy as np
import pytest

import onnxloom
from support.draws import Draw, int64
from support.models import assert_same, parse, run, run_onnxruntime

EDITS = """g (float[A,B] x, int64 put, int64 cut, int64 at) => (parts, longer, shorter, item, length, joined) {{
    parts = SplitToSequence <axis = {axis}, keepdims = {keep}> (x{split})
    item = SequenceAt(parts, at)
    longer = SequenceInsert(parts, item, put)
    shorter = SequenceErase(longer, cut)
    length = SequenceLength(longer)
    joined = ConcatFromSequence <axis = {axis}, new_axis = {stacked}> (shorter)
}}"""


def test_drawn_edits_agree_with_onnxruntime():
    for number in range(30):
        draw = Draw("SplitToSequence", number)
        sizes = draw.choice([None, int64(2), int64([1, 3, 1])])
        keep, count = int(sizes is not None or draw.flag()), 5 if sizes is None else 3
        text = EDITS.format(axis=draw.axis(2), keep=keep, split="" if sizes is None else ", sizes", stacked=1 - keep)
        model = parse(text) if sizes is None else parse(text, sizes=sizes)
        feeds = {name: int64(draw.between(-count, count - 1)) for name in ("put", "cut", "at")}
        feeds["x"] = draw.tensor((5, 5), np.float32)
        assert_same(run(model, feeds), run_onnxruntime(model, feeds))


def test_edits_leave_the_fed_list_alone(engine):
    model = parse("g (seq(int64) s, int64 x) => (a, b) { a = SequenceInsert(s, x) b = SequenceErase(s) }")
    fed = [int64(1)]
    assert_same(run(model, {"s": fed, "x": int64(2)}, engine), [[int64(1), int64(2)], []])
    assert fed == [1]


@pytest.mark.parametrize("node", ["SequenceAt(s, i)", "SequenceErase(s, i)", "SequenceInsert(s, i, i)"])
def test_position_outside_the_sequence_is_refused(node):
    with pytest.raises(onnxloom.RunError, match="position -2 is outside a sequence of length 1"):
        run(parse(f"g (seq(int64) s, int64 i) => (y) {{ y = {node} }}"), {"s": [int64(1)], "i": int64(-2)})


def test_optionals(engine):
    model = parse("g (optional(int64) o) => (has, y) { has = OptionalHasElement(o) y = OptionalGetElement(o) }")
    session = onnxloom.InferenceSession(model, engine=engine)
    assert_same(session.run(None, {"o": int64(0)}), [np.array(True), int64(0)])
    assert_same(session.run(["has"], {"o": None}), [np.array(False)])
    with pytest.raises(onnxloom.RunError, match="empty"):
        session.run(None, {"o": None})

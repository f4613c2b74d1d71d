"""Shape rules of sequences, optionals, random operators, quantization and packing."""

import numpy as np
import pytest

import onnxloom
from support.draws import Draw, int64
from support.models import parse, run

INITIALIZERS = {
    "zero": int64(0),
    "two": int64(2),
    "last": int64(-1),
    "sizes": int64([1, 3]),
    "scale": np.float32(0.5),
    "scales": np.float16([1, 2, 3]),
    "weights": np.ones((7, 5), np.int8),
    "shift": np.int8(0),
}
SPLIT = "s = SplitToSequence <axis = 1>"
PAIR = "t = Concat <axis = 0> (x, x) s = SequenceConstruct(x, t)"
BYTES = "q = QuantizeLinear(x, scale)"


def model_of(nodes):
    return parse(f"g (float[N,M] x, int64 i) => (y) {{ {nodes} }}", 29, **INITIALIZERS)


@pytest.mark.parametrize(
    ("nodes", "want"),
    [
        (f"{SPLIT} (x) y = Identity(s)", "sequence(float32[N, 1], length=M)"),
        (f"{SPLIT} (x, two) y = Identity(s)", "sequence(float32[N, ?], length=(M + 1)//2)"),
        (f"{SPLIT} (x, sizes) y = SequenceAt(s, last)", "float32[N, 3]"),
        (f"{SPLIT} (x) e = SequenceErase(s) y = ConcatFromSequence <axis = 1> (e)", "float32[N, M - 1]"),
        (
            "s = SplitToSequence <keepdims = 0> (x) y = ConcatFromSequence <axis = -1, new_axis = 1> (s)",
            "float32[M, N]",
        ),
        (f"{PAIR} y = ConcatFromSequence <axis = 0> (s)", "float32[3*N, M]"),
        (f"{PAIR} e = SequenceErase(s, zero) y = SequenceAt(e, i)", "float32[2*N, M]"),
        (f"{PAIR} y = SequenceInsert(s, x, i)", "sequence(float32[?, M], length=3)"),
        ("e = SequenceEmpty() s = SequenceInsert(e, x) y = SequenceAt(s, zero)", "float32[N, M]"),
        (f"{SPLIT} (x) n = SequenceLength(s) y = Range(zero, n, two)", "int64[(M + 1)//2]"),
        ("o = Optional(x) y = OptionalGetElement(o)", "float32[N, M]"),
        ("y = RandomNormalLike <dtype = 11> (x)", "float64[N, M]"),
        ("y = Multinomial <sample_size = 4> (x)", "int32[N, 4]"),
        ("d, y = Dropout(x)", "bool[N, M]"),
        (f"{BYTES} y = DequantizeLinear(q, scales)", "float16[N, 3]"),
        (f"{BYTES} y = MatMulInteger(q, weights)", "int32[N, 5]"),
        (f"{BYTES} y = QLinearMatMul(q, scale, shift, weights, scale, shift, scale, shift)", "int8[N, 5]"),
        (f"{BYTES} y = Pack <bits = 3> (q)", "uint8[N, (3*M + 7)//8]"),
    ],
)
def test_formula_is_exact_and_holds_in_every_run(nodes, want):
    model = model_of(nodes)
    shapes = onnxloom.infer_shapes(model)
    assert str(shapes["y"]) == want
    runs = 0
    for rows, columns in np.ndindex(3, 8):
        try:
            (y,) = run(model, {"x": np.ones((rows, columns), np.float32), "i": int64(0)})
        except onnxloom.OnnxLoomError:
            continue
        runs += 1
        assert shapes.resolve({"N": rows, "M": columns})["y"].is_compatible(y)
    assert runs


def test_drawn_edits_of_a_sequence_are_followed_item_by_item():
    for number in range(30):
        draw, nodes, length = Draw("SequenceInsert", number), ["s0 = SequenceEmpty()"], 0
        for step in range(6):
            erase = length > 0 and draw.flag()
            position = draw.between(-length, length - erase)
            operands = f"SequenceErase(s{step}" if erase else f"SequenceInsert(s{step}, t{step}"
            nodes.append(
                f"t{step} = RandomUniform <shape = [{step}]> () p{step} = Constant <value_int = {position}> ()"
            )
            nodes.append(f"s{step + 1} = {operands}, p{step})")
            length += -1 if erase else 1
        model = parse(f"g () => (s6) {{ {' '.join(nodes)} }}")
        inferred = onnxloom.infer_shapes(model)["s6"]
        assert [item.shape for item in inferred.items] == [item.shape for item in run(model, {})[0]]


def test_position_that_no_size_allows_is_refused():
    with pytest.raises(onnxloom.ShapeError, match="SequenceAt"):
        onnxloom.infer_shapes(model_of(f"{PAIR} y = SequenceAt(s, two)"))

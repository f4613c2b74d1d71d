from dataclasses import replace

import numpy as np
import onnx
import pytest

from onnxloom.graph.save import to_proto
from onnxloom.opset.prepare import prepare_model
from onnxloom.passes.simplify import simplify
from support.cases import case_folders, data_sets, feeds_of
from support.models import assert_same, parse, run


def simplified(source, own=()):
    model = prepare_model(source, own)
    return to_proto(replace(model, graph=simplify(model.graph, model.opsets, own), ir_version=10))


def operators(graph):
    return [node.op_type for node in graph.node]


@pytest.mark.parametrize("folder", case_folders("exports", "corners"), ids=lambda folder: folder.name)
def test_answers_do_not_change(folder):
    model = onnx.load(folder / "model.onnx")
    feeds = feeds_of(model, data_sets(folder)[0][0])
    if not any(node.op_type.startswith("Random") for node in model.graph.node):
        assert_same(run(simplified(model), feeds), run(model, feeds))


def test_constants_shapes_repeats_and_dead_nodes_go():
    model = parse("""g (float[2, 3] X) => (float[3, 2] Y) {
        two = Constant <value_float = 2.0> ()
        four = Mul(two, two)
        a = Mul(X, four)
        b = Mul(X, four)
        unused = Exp(a)
        c = Add(a, b)
        size = Shape(c)
        order = Constant <value_ints = [1, 0]> ()
        turned = Gather(size, order)
        Y = Reshape(c, turned)
    }""")
    result = simplified(model)
    onnx.checker.check_model(result, full_check=True)
    assert operators(result.graph) == ["Mul", "Add", "Reshape"]
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert_same(run(result, {"X": x}), [8 * x.reshape(3, 2)])


def test_invariants_leave_a_loop_but_what_can_fail_stays():
    model = parse("""g (int64 n, float[3] X, int64 i) => (float[3] Y) {
        Y = Loop <body = b (int64 t, bool c, float[3] s) => (bool d, float[3] r) {
            d = Identity(c)
            steady = Exp(X)
            picked = Gather(steady, i)
            r = Add(s, picked)
        }> (n, "", X)
    }""")
    result = simplified(model)
    assert operators(result.graph) == ["Exp", "Loop"]
    x = np.ones(3, np.float32)
    assert_same(run(result, {"n": np.array(0), "X": x, "i": np.array(9)}), [x])


def test_a_constant_condition_picks_its_branch():
    model = parse(
        """g (float[3] X) => (float[3] Y) {
            Y = If <then_branch = t () => (float[3] a) { a = Neg(X) },
                    else_branch = e () => (float[3] b) { b = Abs(X) }> (c)
        }""",
        c=False,
    )
    assert operators(simplified(model).graph) == ["Abs", "Identity"]


def test_random_and_own_operators_are_left_alone():
    model = parse(
        """g () => (float[3] Y) {
            a = RandomUniform <shape = [3]> ()
            b = RandomUniform <shape = [3]> ()
            c = Relu(w)
            Y = Sum(a, b, c)
        }""",
        w=np.ones(3, np.float32),
    )
    assert operators(simplified(model, [("", "Relu")]).graph) == ["RandomUniform", "RandomUniform", "Relu", "Sum"]


def test_folding_builds_no_huge_tensor():
    doubling = "".join(f"n{i} = Neg(v{i})\n v{i + 1} = Concat <axis = 0> (v{i}, n{i})\n" for i in range(40))
    model = parse(
        f"g () => (float[N] v40, float[A, B] big) {{ big = ConstantOfShape(size)\n {doubling} }}",
        v0=np.ones(1, np.float32),
        size=[100_000, 100_000],
    )
    assert simplified(model).ByteSize() < 64 << 20

"""Local functions: attributes by reference and by default, overloads, nesting and subgraphs."""

import numpy as np
import pytest

import onnxloom
from support.models import assert_same, parse, run

X = np.float32([-2, 4])


def function(text, overload=""):
    return f'\n<domain: "local", overload: "{overload}", opset_import: ["": 21, "local": 1]>\n{text}'


LEAKY = function("Leaky <slope: float = 0.5> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }")


def test_attribute_is_passed_on_or_takes_its_default(engine):
    outer = function("Outer <amount> (x) => (y) { y = local.Leaky <slope: float = @amount> (x) }")
    graph = "g (float[2] x) => (a, b, c) { a = local.Leaky(x) b = local.Outer <amount = 3.0> (x) c = local.Outer(x) }"
    assert_same(run(parse(graph + LEAKY + outer), {"x": X}, engine), list(np.float32([[-1, 4], [-6, 4], [-1, 4]])))


def test_overloads_are_separate_functions(engine):
    overloads = function("F (x) => (y) { y = Neg(x) }", "neg") + function("F (x) => (y) { y = Abs(x) }", "abs")
    model = parse("g (float[2] x) => (a, b) { a = local.F:neg(x) b = local.F:abs(x) }" + overloads)
    assert_same(run(model, {"x": X}, engine), [-X, abs(X)])


@pytest.mark.parametrize(("flag", "want"), [(True, [-8, 4]), (False, [2, -4])])
def test_calls_inside_subgraphs_and_subgraphs_inside_functions(flag, want, engine):
    choose = function("""Choose <amount> (c, x) => (y) {
        y = If (c) <then_branch = t () => (a) { a = local.Leaky <slope: float = @amount> (x) },
                    else_branch = e () => (a) { a = Neg(x) }>
    }""")
    graph = """g (bool c, float[2] xs) => (ys) {
        ys = Scan <num_scan_inputs = 1, body = b (a) => (y) { y = local.Choose <amount = 4.0> (c, a) }> (xs)
    }"""
    assert_same(run(parse(graph + LEAKY + choose), {"c": np.array(flag), "xs": X}, engine), [np.float32(want)])


def test_omitted_input_stays_omitted(engine):
    bounded = function("Bounded (x, low, high) => (y) { y = Clip(x, low, high) }")
    graph = 'g (float[2] x) => (a, b) { a = local.Bounded(x, "", one) b = local.Bounded(x, one) }'
    assert_same(run(parse(graph + bounded, one=np.float32(1)), {"x": X}, engine), list(np.float32([[-2, 1], [1, 4]])))


def test_expansion_past_the_limit_is_refused():
    doubling = (f"F{level} (x) => (y) {{ t = local.F{level + 1}(x) y = local.F{level + 1}(t) }}" for level in range(40))
    functions = "".join(map(function, [*doubling, "F40 (x) => (y) { y = Neg(x) }"]))
    with pytest.raises(onnxloom.ModelError, match="limit"):
        run(parse("g (float[2] x) => (y) { y = local.F0(x) }" + functions), {"x": X})

"""An output that is bound to an input's memory is computed there, where that is safe."""

import numpy as np
import pytest

import onnxloom
from support.models import assert_same, parse, run
from support.native import normal

MOMENTUM = "d = Mul(m, w) m2 = Add(d, g) w2 = Sub(w, m2)"


def run_in_place(model, feeds, donated, engine="compiled"):
    """Holds it to an ordinary run."""
    session, want = onnxloom.InferenceSession(model, engine=engine), run(model, feeds)
    binding, values = session.io_binding(), {name: onnxloom.OrtValue(x) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        if output.name in donated:
            binding.bind_ortvalue_output(output.name, values[donated[output.name]])
        else:
            binding.bind_output(output.name)
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), want, 1e-5, 1e-5)
    for output, wanted in zip(session.get_outputs(), want, strict=True):
        if output.name in donated:
            assert_same(feeds[donated[output.name]], wanted, 1e-5, 1e-5)


def aliased(program):
    region = program.body[-1]
    return {region.inputs[given].name for given in region.aliases.values()}


@pytest.mark.parametrize(
    ("text", "in_place"),
    [
        (f"{MOMENTUM} y = Neg(w2)", {"m", "w"}),
        (f"{MOMENTUM} y = Mul(w2, w)", {"m"}),
        (f"{MOMENTUM} y = Identity(w)", {"m"}),
        ("t = Transpose(m) m2 = Add(t, g) w2 = MatMul(w, g) y = Neg(g)", set()),
        ("m2 = Identity(w) w2 = Identity(m) y = Neg(g)", set()),
        (f"{MOMENTUM} y = NonZero(w2)", set()),
    ],
)
def test_an_update_is_made_in_place_unless_something_still_needs_the_old_value(compilations, text, in_place):
    model = parse(f"g (float[N, N] w, float[N, N] m, float[N, N] g) => (w2, m2, y) {{ {text} }}")
    feeds = {name: normal(37, 37, seed=ord(name)) for name in "wmg"}
    run_in_place(model, feeds, {"w2": "w", "m2": "m"})
    assert aliased(compilations[-1]) == in_place


def test_a_cache_gets_only_its_new_tokens(compilations):
    text = """g (float[B, 2, P, 4] past, float[B, 2, S, 4] new, int64[B] start, int64[1] end) => (present, y) {
        present = TensorScatter(past, new, start) used = Slice(present, zero, end, two) y = ReduceSum(used)
    }"""
    feeds = {"past": normal(2, 2, 9, 4), "new": normal(2, 2, 3, 4), "start": np.array([1, 5]), "end": np.array([8])}
    run_in_place(parse(text, 24, zero=[0], two=[2]), feeds, {"present": "past"})
    assert aliased(compilations[-1]) == {"past"}


def test_memory_that_two_inputs_share_or_that_has_gaps(engine):
    model = parse(f"g (float[N, N] w, float[N, N] m, float[N, N] g) => (w2, m2) {{ {MOMENTUM} }}")
    shared = normal(5, 5)
    run_in_place(model, {"w": normal(5, 5, seed=1), "m": shared, "g": shared.T}, {"m2": "m"}, engine)
    run_in_place(model, {"w": normal(5, 10)[:, ::2], "m": normal(5, 5), "g": normal(5, 5)}, {"w2": "w"}, engine)

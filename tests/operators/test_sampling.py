"""Random operators draw from the right distribution, and honour their seed."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import onnxloom
from onnxloom.compat.environment import process
from support.draws import run_node
from support.models import assert_same, parse, run, single_node

pytestmark = pytest.mark.filterwarnings("ignore:.*because it has a seed:RuntimeWarning")

HALVES = np.full((4, 50), 0.5, np.float32)
NODES = {
    "RandomNormal": ([], {"shape": [4, 50]}),
    "RandomUniform": ([], {"shape": [4, 50]}),
    "RandomNormalLike": ([HALVES], {}),
    "RandomUniformLike": ([HALVES], {}),
    "Bernoulli": ([HALVES], {}),
    "Multinomial": ([HALVES], {"sample_size": 50}),
    "Dropout": ([HALVES, np.float32(0.5), np.bool_(True)], {}),
}


@pytest.mark.parametrize("op_type", NODES)
def test_a_seed_fixes_the_draw_and_no_seed_draws_anew(op_type, engine):
    inputs, attributes = NODES[op_type]

    def two_runs(seed):
        # Constant inputs tempt load-time folding.
        model, feeds = single_node(op_type, inputs, constants=range(len(inputs)), seed=seed, **attributes)
        session = onnxloom.InferenceSession(model, engine=engine)
        return [session.run(None, feeds)[0] for _ in range(2)]

    first, second = (0, -1) if op_type == "Dropout" else (0.0, 0.5)
    assert np.array_equal(two_runs(first), two_runs(first))
    assert not np.array_equal(two_runs(first), two_runs(second))
    assert not np.array_equal(*two_runs(first))
    assert not np.array_equal(*two_runs(None))


@pytest.fixture
def set_seed(monkeypatch):
    monkeypatch.setattr(process, "seed", None)
    return onnxloom.set_seed


@pytest.mark.parametrize("op_type", NODES)
def test_set_seed_seeds_later_sessions_alike_on_both_engines(op_type, set_seed):
    inputs, attributes = NODES[op_type]
    model, feeds = single_node(op_type, inputs, **attributes)

    def two_runs(session):
        return [session.run(None, feeds)[0].tolist() for _ in range(2)]

    # This leaves code with no seed in the cache.
    two_runs(earlier := onnxloom.InferenceSession(model))
    set_seed(-5)
    sessions = [onnxloom.InferenceSession(model, engine=engine) for engine in ("numpy", "compiled", "compiled")]
    set_seed(6)
    want = two_runs(sessions[0])
    assert want[0] != want[1]
    assert two_runs(sessions[1]) == two_runs(sessions[2]) == want
    assert want not in (two_runs(earlier), two_runs(onnxloom.InferenceSession(model)))


def test_set_seed_gives_each_node_a_sequence_and_leaves_a_node_its_own_seed(set_seed, engine):
    nodes = "a = RandomUniformLike(x) b = RandomUniformLike(x) c = RandomUniformLike <seed = 1.0> (x)"
    model, feeds = parse(f"g (float[N, M] x) => (a, b, c) {{ {nodes} }}"), {"x": HALVES}
    own = run(model, feeds, engine)[2]
    set_seed(1)
    a, b, c = run(model, feeds, engine)
    assert not np.isin(a, b).all()
    assert_same(c, own, 0, 0)
    with pytest.raises(onnxloom.OnnxLoomError, match="must be an integer"):
        set_seed(0.5)


DRAW = "RandomUniform <shape = [3], seed = 7.0> ()"


def sequence(count):
    session = onnxloom.InferenceSession(parse(f"g () => (y) {{ y = {DRAW} }}"), engine="numpy")
    draws = [session.run(None, {})[0].tolist() for _ in range(count)]
    assert len(set(map(tuple, draws))) == count
    return draws


@pytest.mark.parametrize(
    "node",
    [
        f'Loop <body = b (int64 t, bool c) => (bool d, float[3] r) {{ d = Identity(c) r = {DRAW} }}> (four, "")',
        f"Scan <num_scan_inputs = 1, body = b (float t) => (float[3] r) {{ r = {DRAW} }}> (x)",
    ],
    ids=["Loop", "Scan"],
)
def test_a_seeded_node_goes_on_through_the_turns_of_a_loop(node, engine):
    session = onnxloom.InferenceSession(parse(f"g (float[N] x) => (y) {{ y = {node} }}", four=4), engine=engine)
    turns = [turn for _ in range(2) for turn in session.run(None, {"x": np.ones(4, np.float32)})[0].tolist()]
    assert turns == sequence(8)


def test_a_seeded_node_has_one_sequence_whatever_is_fed_and_asked(engine):
    model = parse(f"g (float[N] x, float[M] z) => (a, b) {{ r = {DRAW} a = Add(r, x) b = Add(r, z) }}")
    session, draws = onnxloom.InferenceSession(model, engine=engine), []
    for outputs in (None, ["a"], ["r"], ["b", "a"], None):
        draws.append(session.run(outputs, dict.fromkeys("xz", np.zeros(3, np.float32)))[0].tolist())
    assert draws == sequence(5)


@pytest.mark.parametrize("turns", [None, 2])
def test_a_run_that_starts_again_on_other_code_skips_no_draw(turns, engine):
    """Native code learns only after the draw that the slice has one element, and must be broadcast."""
    body = f"b (int64 t, bool c) => (bool d, float[3] u) {{ d = Identity(c) u = {DRAW} }}"
    draw = f'Loop <body = {body}> (turns, "")' if turns else DRAW
    nodes = f"r = {draw} p = Slice(z, zero, end) s = Add(x, p) y = Add(s, r)"
    model = parse(f"g (float[N] x, float[M] z, int64[1] end) => (y) {{ {nodes} }}", zero=[0], turns=turns or 0)
    session, zeros = onnxloom.InferenceSession(model, engine=engine), np.zeros(3, np.float32)
    results = [session.run(None, {"x": zeros, "z": zeros, "end": np.int64([end])})[0] for end in (3, 1, 1, 3)]
    assert np.reshape(results, (-1, 3)).tolist() == sequence(4 * (turns or 1))


def test_a_generated_script_draws_as_a_session_does():
    script = {"__name__": "script"}
    exec(onnxloom.to_python(parse(f"g () => (a, b) {{ a = {DRAW} b = {DRAW} }}")), script)
    for want in sequence(2):
        assert [y.tolist() for y in script["run"]({})] == [want, want]


def test_threads_take_each_draw_once(engine):
    session = onnxloom.InferenceSession(parse(f"g () => (y) {{ y = {DRAW} }}"), engine=engine)
    with ThreadPoolExecutor(4) as callers:
        draws = [results[0].tolist() for results in callers.map(session.run, [None] * 40, [{}] * 40)]
    assert sorted(draws) == sorted(sequence(40))


def test_normal_and_uniform_moments():
    normal = run_node("RandomNormal", shape=[20_000], mean=3.0, scale=2.0, seed=1.0, dtype=TensorProto.DOUBLE)
    assert_same(np.array([normal.mean(), normal.std()]), np.array([3.0, 2.0]), 0.02)
    uniform = run_node("RandomUniform", shape=[20_000], low=-1.0, high=5.0, seed=1.0)
    assert_same(np.array([uniform.min(), uniform.mean(), uniform.max()]), np.float32([-1, 2, 5]), 0.02)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_uniform_never_rounds_up_to_its_bound(dtype):
    drawn = run_node("RandomUniformLike", np.zeros(20_000, dtype), seed=1.0, opset=22)
    assert drawn.dtype == dtype
    assert 0.99 < drawn.max() < 1


def test_bernoulli_and_multinomial_frequencies():
    chances = np.array([0, 0.2, 0.8, 1])
    assert_same(run_node("Bernoulli", np.tile(chances, (20_000, 1)), seed=1.0).mean(0), chances, 0.05, 0)
    logits = np.array([[-np.inf, 1000, 1000 + np.log(4)], [0, 0, -np.inf]])
    samples = run_node("Multinomial", logits, sample_size=20_000, seed=1.0)
    assert samples.dtype == np.int32
    shares = np.array([np.bincount(row, minlength=3) / 20_000 for row in samples])
    assert_same(shares, np.array([[0, 0.2, 0.8], [0.5, 0.5, 0]]), 0.05, 0)


def test_dropout_scales_what_it_keeps():
    y, mask = run_node("Dropout", np.ones(20_000, np.float16), np.float32(0.75), True, seed=1, n_outputs=2)
    assert_same(y, mask * np.float16(4))
    assert abs(mask.mean() - 0.25) < 0.01


def test_old_dropout_has_a_float_mask_and_trains_only_before_opset_7():
    assert_same(run_node("Dropout", HALVES, opset=7, n_outputs=2), [HALVES, np.ones_like(HALVES)])
    assert_same(run_node("Dropout", HALVES, opset=10, n_outputs=2), [HALVES, np.ones_like(HALVES, bool)])
    assert_same(run_node("Dropout", HALVES, opset=6, is_test=1), HALVES)
    assert set(run_node("Dropout", HALVES, opset=6).ravel().tolist()) == {0, 1}

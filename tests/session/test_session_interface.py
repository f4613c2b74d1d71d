"""InferenceSession as its callers see it: feeds, outputs, options and habits."""

import pickle
import weakref
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from scipy import sparse
from threadpoolctl import threadpool_info, threadpool_limits

import onnxloom
from onnxloom import FeedError, InferenceSession
from onnxloom.runtime import blas
from support.cases import case_folders
from support.models import assert_same, parse, single_node

TESTS = Path(__file__).parent.parent
X = np.float32([[1, -2], [3, 4]])
SCALED = "g (float[N,2] x, float k = {2}) => (float[N,2] y) { h = Mul(x, k) y = Relu(h) }"
Y = np.maximum(2 * X, 0)


@pytest.fixture
def session(engine):
    return InferenceSession(parse(SCALED), engine=engine)


def test_feeds_of_any_layout_or_container(session):
    frozen = np.broadcast_to(X, X.shape)
    layouts = [X, frozen, np.asfortranarray(X), X.repeat(2, 1)[:, ::2], X[::-1].copy()[::-1], X.astype(">f4")]
    for x in (*layouts, X.astype(np.float64), X.tolist(), sparse.csr_matrix(X), sparse.coo_array(X)) * 2:
        assert_same(session.run(None, {"x": x}), [Y])
    assert_same(session.run(None, {"x": X[:0]}), [Y[:0]])


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (None, {"x": X[:, :1]}, "'x' expects float32[N,2], and got float32[2,1]: dimension 1 must be 2, not 1."),
        (None, {"x": X[0]}, "for one row, add a leading axis"),
        (None, {"x": X.astype(str)}, "and got string[2,2]"),
        (None, {"x": None}, "and got None"),
        (None, {}, "No value is fed for the input 'x'; it expects float32[N,2]."),
        (None, {"X": X}, "no input 'X'. Its inputs are 'x'."),
        (None, X, "Feeds are a dict"),
        (["z"], {"x": X}, "no value 'z'. Its outputs are 'y'."),
        ("y", {"x": X}, "write ['y']"),
        ([["y"]], {"x": X}, "a list of names"),
        (0, {"x": X}, "a list of names"),
    ],
)
def test_a_wrong_call_is_explained(session, names, feeds, message):
    session.run(None, {"x": X})
    with pytest.raises(FeedError) as caught:
        session.run(names, feeds)
    assert message in str(caught.value)


def test_intermediates_and_overridden_defaults(session):
    assert_same(session.run(np.array(["h", "x", "y"]), {"x": X}), [2 * X, X, Y])
    assert_same(session.run(None, {"x": X, "k": np.float32(4)}), [2 * Y])
    assert_same(session.run([], {"x": X}), [Y])


def described(session):
    groups = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    meta = session.get_modelmeta()
    notes = meta.producer_name, meta.graph_name, meta.domain, meta.description, meta.custom_metadata_map
    return [[(arg.name, arg.type) for arg in group] for group in groups], [arg.shape for arg in groups[0]], notes


def test_descriptions_are_onnxruntimes():
    old = parse(SCALED, opset=8)
    old.ir_version = 3
    exports = [(folder / "model.onnx").read_bytes() for folder in case_folders("exports")[::9]]
    for data in (parse(SCALED).SerializeToString(), old.SerializeToString(), *exports):
        assert described(InferenceSession(data)) == described(onnxruntime.InferenceSession(data))


@pytest.mark.parametrize("runtime", [onnxruntime, onnxloom])
def test_code_for_onnxruntime_runs(runtime):
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = runtime.ExecutionMode.ORT_SEQUENTIAL
    providers = runtime.get_available_providers()[-1:]
    session = runtime.InferenceSession(parse(SCALED).SerializeToString(), sess_options=options, providers=providers)
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert_same(session.run(output_names=["y"], input_feed={"x": X}, run_options=None), [Y])


def test_zipmap_off_gives_an_array(engine):
    model, feeds = single_node("ZipMap", [X], 1, "ai.onnx.ml", classlabels_strings=["a", "b"])
    assert InferenceSession(model, engine=engine).run(None, feeds) == [[{"a": 1, "b": -2}, {"a": 3, "b": 4}]]
    assert_same(InferenceSession(model, engine=engine, zipmap=False).run(None, feeds), [X])


def test_own_kernels_take_attributes_and_replace_built_in_ones(engine):
    model = parse("g (float[N,2] x) => (y) { h = local.Shift <by = 3> (x) y = Relu(h) }")
    operators = {("local", "Shift"): lambda x, *, by: x + by, ("ai.onnx", "Relu"): np.negative}
    assert_same(InferenceSession(model, engine=engine, operators=operators).run(None, {"x": X}), [-(X + 3)])


def test_threads_hold_blas_for_the_run_only(engine, monkeypatch):
    def blas_threads(x):
        return np.array(min(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"))

    monkeypatch.setattr(blas, "visible_cores", lambda: 2)
    model = parse("g (float[N,2] x) => (y) { y = local.Threads(x) }")
    session = InferenceSession(model, engine=engine, threads=1, operators={("local", "Threads"): blas_threads})
    with threadpool_limits(2):
        assert [session.run(None, {"x": X})[0] for _ in range(2)] == [1, 1]
        assert blas_threads(X) == 2


def test_values_are_freed_after_their_last_use(engine):
    made = []

    def step(x):
        assert all(earlier() is None for earlier in made[:-1])
        made.append(weakref.ref(y := x + 1))
        return y

    model = parse("g (float[N,2] x) => (y) { a = local.Step(x) b = local.Step(a) y = local.Step(b) }")
    session = InferenceSession(model, engine=engine, operators={("local", "Step"): step})
    assert_same(session.run(None, {"x": X}), [X + 3])


def test_results_belong_to_the_caller(engine):
    model = parse("""g (float[N,2] x) => (x, c, t, n, n, m) <float[1] c = {7}> {
        t = Transpose(x) n = Neg(x) m = Identity(n) }""")
    session, x = InferenceSession(model, engine=engine), X.copy()
    runs = [session.run(None, {"x": x}) for _ in range(3)]
    for results in runs:
        for result, want in zip(results, [X, np.float32([7]), X.T, -X, -X, -X], strict=True):
            assert_same(result, want)
            result[...] = 99
    assert_same(x, X)


@pytest.mark.filterwarnings("error")
def test_numpy_warnings_stay_inside(engine):
    session = InferenceSession(parse("g (float[N] x) => (y) { l = Log(x) y = Div(l, l) }"), engine=engine)
    with np.errstate(all="raise"):
        for x in (np.float32([0, -1, 1]), np.float32([0, -1, 1]), np.float64([1e300])):
            assert np.isnan(session.run(None, {"x": x})[0]).all()


def test_a_used_session_pickles(session):
    session.run(None, {"x": X})
    twin = pickle.loads(pickle.dumps(session))
    assert repr(twin) == repr(session)
    assert_same(twin.run(None, {"x": X}), [Y])


def test_pickle_format_1_opens():
    session = pickle.loads((TESTS / "fixtures/session/session_format_1.pickle").read_bytes())
    assert repr(session) == "InferenceSession('g', engine='numpy', threads=1)"
    assert_same(session.run(None, {"x": np.float32([2])}), [2 * np.arange(300, dtype=np.float32)])
    with pytest.raises(onnxloom.OnnxLoomError, match="newer onnxloom"):
        session.__setstate__(session.__getstate__() | {"format": 2})

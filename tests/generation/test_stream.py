"""A stream answers as ordinary runs do when their presents are fed back, and keeps its caches in place."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import onnxruntime
import pytest

import onnxloom
from onnxloom import FeedError, InferenceSession
from onnxloom.state import caches
from support.decoders import CONTEXT, KINDS, VOCABULARY, PlainLoop, decoder, first_past, step_feeds
from support.models import assert_same, parse
from support.native import normal

pytestmark = pytest.mark.filterwarnings("error:.*runs on NumPy")
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(2, CONTEXT))
# The last steps outgrow the room that the first one gets.
STEPS = ((0, 5), (5, 6), (6, 7), (7, 68), (68, 69), (69, 70), (70, 71))


@cache
def session_of(kind, engine="compiled"):
    return InferenceSession(decoder(kind), engine=engine)


def oracle(kind, batch=1):
    return PlainLoop(session_of(kind, "numpy"), first_past(decoder(kind), batch))


def follow(stream, plain, steps, rows=slice(1), tolerance=1e-4):
    for start, stop in steps:
        feeds = step_feeds(TOKENS[rows, start:stop], start)
        assert_same(stream.run(None, feeds), [plain.run(feeds)], tolerance, tolerance)


@pytest.mark.parametrize(
    ("kind", "engine"),
    [*((kind, "numpy") for kind in KINDS), *((kind, "compiled") for kind in ("concat", "grouped", "sliding"))],
)
def test_a_stream_answers_as_ordinary_runs(kind, engine):
    stream = session_of(kind, engine).stream()
    for batch in (2, 1):
        follow(stream, plain := oracle(kind, batch), STEPS, slice(batch))
        assert_same(stream.state, plain.past, 1e-4, 1e-4)
        stream.reset()
    assert stream.state == {}


@pytest.mark.parametrize("kind", ["concat", "attention", "grouped"])
def test_a_stream_answers_as_onnxruntime(kind):
    model = decoder(kind)
    plain = PlainLoop(onnxruntime.InferenceSession(model.SerializeToString()), first_past(model))
    follow(session_of(kind).stream(), plain, STEPS)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*((kind, np.float32) for kind in KINDS), *((kind, np.float16) for kind in ("concat", "grouped", "sliding"))],
)
def test_one_executable_writes_every_cache_in_place(compilations, kind, dtype):
    model = decoder(kind, dtype)
    stream = InferenceSession(model).stream()
    compilations.clear()
    follow(stream, PlainLoop(InferenceSession(model, engine="numpy"), first_past(model)), STEPS, tolerance=2e-2)
    # Where the model computes the lengths, a few nodes that tell them ahead of a run are compiled too.
    (program,) = (own for own in compilations if "logits" in own.outputs)
    assert len(program.body[-1].aliases) == 4


def test_sequences_that_are_padded_on_the_right_go_on_from_their_own_ends(engine):
    stream, plain = session_of("grouped", engine).stream(), oracle("grouped", 2)
    for start, stop in ((0, 6), (6, 7), (7, 8)):
        feeds = step_feeds(TOKENS[:, start:stop], start)
        feeds["attention_mask"][1, 2:6] = 0
        assert_same(stream.run(None, feeds), [plain.run(feeds)], 1e-4, 1e-4)


@pytest.mark.parametrize("kind", ["concat", "grouped", "scatter", "sliding"])
@pytest.mark.parametrize("start", [4, 6])
def test_a_run_that_fails_late_leaves_the_stream_as_it_was(kind, start, engine):
    """From 4, the run also goes back over tokens that are held."""
    stream, plain = checked_session(kind, engine).stream(), oracle(kind)

    def run(feeds, pick=0):
        return stream.run(["logits", "picked"], {**feeds, "pick": np.array(pick)})[0]

    with pytest.raises(onnxloom.RunError):
        run(step_feeds(TOKENS[:, :3], 0), VOCABULARY)
    assert stream.state == {}
    plain.run(feeds := step_feeds(TOKENS[0, :6], 0))
    run(feeds)
    before = stream.state
    with pytest.raises(onnxloom.RunError):
        run(step_feeds(TOKENS[1, :80], start), VOCABULARY)
    assert_same(stream.state, before, 0, 0)
    feeds = step_feeds(TOKENS[0, 6:7], 6)
    assert_same(run(feeds), plain.run(feeds), 1e-4, 1e-4)


@cache
def checked_session(kind, engine):
    """It ends in a look-up, which can fail after every cache is written."""
    model, last = decoder(kind), parse("g (int64 pick) => (picked) { picked = Gather<axis=2>(logits, pick) }").graph
    for field in ("input", "node", "output"):
        getattr(model.graph, field).extend(getattr(last, field))
    return InferenceSession(model, engine=engine)


def test_running_out_of_memory_while_the_buffers_grow_loses_nothing(monkeypatch):
    stream, zeroed_memory = session_of("grouped").stream(), caches.zeroed_memory
    follow(stream, plain := oracle("grouped"), [(0, 5)])

    def one_buffer(sizes):
        yield next(zeroed_memory(sizes))
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(caches, "zeroed_memory", one_buffer)
        stream.run(None, step_feeds(TOKENS[0, 5:90], 5))
    follow(stream, plain, [(5, 6)])


def test_a_shorter_mask_goes_back_and_a_longer_one_is_refused():
    stream = session_of("grouped").stream()
    follow(stream, plain := oracle("grouped"), ((0, 9), (4, 6), (6, 7)))
    with pytest.raises(FeedError, match="count 12 earlier tokens, and the stream holds 9"):
        stream.run(None, step_feeds([1], 12))
    follow(stream, plain, [(7, 8)])


@pytest.mark.parametrize("room", ["P", 12])
def test_a_bias_a_window_and_a_layer_that_shares_the_cache(room, engine):
    heads = "com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, local_window_size=3>"
    text = f"""g (float[B, S, 32] x, float[B, 0, 8] none, float[B, 1, S, T] bias, int32[B] last, int32 total,
        float[B, 1, {room}, 8] past_k, float[B, 1, {room}, 8] past_v) => (y, present_k, present_v) {{
        q, present_k, present_v = {heads}(x, "", "", past_k, past_v, last, total, "", "", "", bias)
        y = {heads}(q, none, none, present_k, present_v, last, total)
    }}"""
    past = dict.fromkeys(("past_k", "past_v"), np.zeros((2, 1, 0 if room == "P" else room, 8), np.float32))
    plain = PlainLoop(InferenceSession(parse(text), engine="numpy"), past)
    stream = InferenceSession(parse(text), engine=engine).stream()

    def feeds(start, stop):
        lengths = {"last": np.int32([stop - 1] * 2), "total": np.int32(stop), "none": normal(2, 0, 8)}
        return {"x": normal(2, stop - start, 32, seed=stop), "bias": normal(2, 1, stop - start, stop), **lengths}

    for step in ((0, 4), (4, 5), (5, 12)):
        assert_same(stream.run(None, feeds(*step)), [plain.run(feeds(*step))], 1e-4, 1e-4)
    if room != "P":
        with pytest.raises(FeedError, match="'past_k' has room for 12 tokens, not 13"):
            stream.run(None, feeds(12, 13))


def test_streams_of_one_session_keep_apart_on_several_threads():
    def write(row):
        follow(session_of("concat").stream(), oracle("concat"), STEPS, slice(row, row + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, [0, 1, 0, 1]))


@pytest.mark.parametrize("kind", ["grouped", "sliding"])
def test_a_state_can_be_asked_for_and_fed_to_another_stream(kind):
    first, second, plain = session_of(kind).stream(), session_of(kind).stream(), oracle(kind)
    plain.run(feeds := step_feeds(TOKENS[0, :5], 0))
    (present,) = first.run(["present.1.key"], feeds)
    assert_same(present, plain.past["past_key_values.1.key"], 1e-4, 1e-4)
    present.fill(np.nan)
    feeds = step_feeds(TOKENS[0, 5:6], 5)
    (copied,) = second.run(None, {**feeds, **first.state})
    for got in (copied, *first.run(None, feeds)):
        assert_same(got, PlainLoop(plain.session, plain.past).run(feeds), 1e-4, 1e-4)


@pytest.mark.parametrize("batch", ["B", "?"])
def test_a_recurrent_state_starts_as_zeros_for_the_batch(batch, engine):
    text = f"""g (float[{batch}, 3] x, float[2, {batch}, 3] h, bool grows)
        => (float[{batch}, 3] y, float[2, {batch}, 3] next) {{
        next = If(grows) <then_branch = a () => (s) {{ s = Add(h, x) }},
            else_branch = b () => (t) {{ t = Identity(h) }}>
        y = ReduceSum<keepdims=0>(next, zero)
    }}"""
    stream, x = InferenceSession(parse(text, zero=[0]), engine=engine).stream({"h": "next"}), normal(4, 3)
    for grows, times in ((True, 2), (False, 2), (True, 4)):
        assert_same(stream.run(None, {"x": x, "grows": np.array(grows)}), [x * times])


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        ("present = Concat<axis=0>(past, x)", lambda x: x),
        ("both = Concat<axis=0>(past, x) present = Slice(both, start, end)", lambda x: x[-3:]),
        ("twice = Concat<axis=0>(past, x, x) present = Identity(twice)", lambda x: x.reshape(-1, 2, 5)[[0, 0, 1, 1]]),
    ],
)
def test_tokens_along_the_first_axis_and_a_past_that_is_read_too(body, kept, engine):
    text = f"g (float[S, B] x, float[P, B] past) => (y, present) {{ {body} y = ReduceSum(past) }}"
    stream, x = InferenceSession(parse(text, start=[-3], end=[99]), engine=engine).stream(), normal(4, 5)
    stream.run(None, {"x": x[:2]})
    before = stream.state["past"]
    assert_same(stream.run(None, {"x": x[2:]})[0], before.sum(keepdims=True))
    assert_same(stream.state["past"], kept(x).reshape(-1, 5))


def test_what_a_stream_refuses():
    session, feeds = session_of("concat"), step_feeds([1], 0)
    plain = InferenceSession(parse("g (float[2] x, float[2] h) => (y) { y = Add(x, h) }"), engine="numpy")
    stream, uneven = session.stream(), {"past_key_values.1.key": normal(1, 4, 2, 16)}
    for call, message in (
        (plain.stream, "give the state as {input: output}"),
        (lambda: plain.stream({"y": "h"}), "no input 'y'"),
        (lambda: plain.stream({"h": "z"}), "no output 'z'"),
        (lambda: plain.stream(["h"]), "not a list"),
        (lambda: stream.run(["z"], feeds), "no value 'z'"),
        (lambda: stream.run(None, {**feeds, "z": 1}), "no input 'z'"),
        (lambda: stream.run(None, {}), "No value is fed for the inputs 'input_ids'"),
        (lambda: stream.run(None, {**feeds, **uneven}), "has 0 tokens, and 'past_key_values.1.key' 2"),
    ):
        with pytest.raises(FeedError, match=message):
            call()


@pytest.mark.parametrize("kind", KINDS)
def test_another_batch_is_refused_until_a_reset(kind):
    stream = session_of(kind, "numpy").stream()
    follow(stream, plain := oracle(kind), STEPS[:1])
    with pytest.raises(FeedError, match=r"has the size 1 on axis 0, and these feeds need 2\. .* call reset"):
        stream.run(None, step_feeds(TOKENS[:, 5:6], 5))
    follow(stream, plain, STEPS[1:2])


def test_another_batch_is_named_for_a_recurrent_state_too(engine):
    model = parse("g (float[B, 3] x, float[B, 3] h) => (float[B, 3] next) { next = Add(x, h) }")
    stream = InferenceSession(model, engine=engine).stream({"h": "next"})
    stream.run(["next"], {"x": normal(2, 3)})
    with pytest.raises(FeedError, match="'h' has the size 2 on axis 0, and these feeds need 4"):
        stream.run(["next"], {"x": normal(4, 3)})


@pytest.mark.parametrize("kind", ["grouped", "scatter"])
def test_a_cache_bound_to_one_buffer_is_updated_there_and_its_room_is_never_read(compilations, kind):
    model = decoder(kind)
    session, plain = InferenceSession(model), oracle(kind, 2)
    buffers = {name: np.full((2, 2, CONTEXT, 16), np.nan, np.float32) for name in plain.past}
    binding = session.io_binding()
    binding.bind_output("logits")
    for name, buffer in buffers.items():
        binding.bind_ortvalue_input(name, value := onnxloom.OrtValue(buffer))
        binding.bind_ortvalue_output(name.replace("past_key_values", "present"), value)
    for start, stop in STEPS[:3]:
        feeds = step_feeds(TOKENS[:, start:stop], start)
        if kind == "grouped":
            feeds["attention_mask"][1, 2:5] = 0
        for name, value in feeds.items():
            binding.bind_cpu_input(name, value)
        session.run_with_iobinding(binding)
        assert_same(binding.copy_outputs_to_cpu()[0], plain.run(feeds), 1e-4, 1e-4)
    assert len(compilations[-1].body[-1].aliases) == 4
    for name, buffer in buffers.items():
        assert_same(buffer[0, :, :7], plain.past[name][0, :, :7], 1e-4, 1e-4)
        assert np.isnan(buffer[:, :, 7:]).all()


def test_a_binding_notices_other_memory_and_a_buffer_that_is_full():
    session, plain = session_of("grouped"), oracle("grouped")
    binding = session.io_binding()
    binding.bind_output("logits")

    def run(feeds):
        values = {name: onnxloom.OrtValue(x) for name, x in feeds.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
            if name in plain.past:
                binding.bind_ortvalue_output(name.replace("past_key_values", "present"), value)
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0]

    want = plain.run(feeds := step_feeds(TOKENS[0, :3], 0))
    for _ in range(2):
        buffers = {name: np.zeros((1, 2, 3, 16), np.float32) for name in plain.past}
        assert_same(run(feeds | buffers), want, 1e-4, 1e-4)
        assert_same(buffers, plain.past, 1e-4, 1e-4)
    with pytest.raises(FeedError, match="its memory is for"):
        run(step_feeds([1], 3))
    assert_same(buffers, plain.past, 1e-4, 1e-4)


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize("kind", ["concat", "grouped", "sliding", "scatter"])
def test_a_copy_of_a_stream_goes_its_own_way(kind, copied):
    first, plain = copied(session_of(kind, "numpy").stream()), oracle(kind)
    follow(first, plain, STEPS[:1])
    second, other = copied(first), PlainLoop(plain.session, plain.past)
    for step in STEPS[1:3]:
        follow(first, plain, [step])
        follow(second, other, [step], rows=slice(1, 2))
    with pytest.raises(TypeError, match="Pickle its `state`"):
        pickle.dumps(first)


@pytest.mark.parametrize("name", ["S", "R"])
def test_caches_that_grow_apart_are_kept_or_refused(name):
    model = parse(f"""g (float[1, S] x, float[1, {name}] y, float[1, P] past_x, float[1, Q] past_y)
        => (float[1, T] present_x, float[1, U] present_y) {{
        present_x = Concat<axis=1>(past_x, x) present_y = Concat<axis=1>(past_y, y)
    }}""")
    stream, x, y = InferenceSession(model, engine="numpy").stream(), normal(1, 2), normal(1, 3)
    stream.run(["present_y"], {"x": x, "y": x})
    if name == "S":
        with pytest.raises(FeedError, match="'past_x' would have 4 tokens and 'past_y' 5"):
            stream.run(["present_y"], {"x": x, "y": y})
        assert_same(stream.state["past_y"], x)
    else:
        stream.run(["present_y"], {"x": x, "y": y})
        assert_same(stream.state["past_y"], np.hstack([x, y]))

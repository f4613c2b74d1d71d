"""`import onnxloom as ort`. What takes a `runtime` runs on onnxruntime too, which shows that the test is right."""

import json
import pickle
import queue
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import onnxloom
from onnxloom import FeedError, InferenceSession, ModelError, OnnxLoomError, OrtValue, RunError
from onnxloom.compat.environment import process
from support.models import assert_same, parse

X, W = np.float32([[1, -2], [3, 4]]), np.arange(600, dtype=np.float32).reshape(2, 300)
PROTO = parse("g (float[N,2] x) => (y, n) { v = Add(w, w) y = MatMul(x, v) n = Neg(x) }", w=W)
MODEL, Y = PROTO.SerializeToString(), X @ (2 * W)
DATA_FOLDER = "session.model_external_initializers_file_folder_path"


@pytest.fixture(params=[onnxruntime, onnxloom], ids=lambda module: module.__name__)
def runtime(request):
    return request.param


def options_with(runtime=onnxloom, entries=(), **fields):
    options = runtime.SessionOptions()
    for name, value in fields.items():
        setattr(options, name, value)
    for key, value in dict(entries).items():
        options.add_session_config_entry(key, value)
    return options


def with_external_data(folder):
    proto = onnx.ModelProto.FromString(MODEL)
    onnx.save(proto, folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    return (folder / "model.onnx").read_bytes()


def test_every_name_of_onnxruntime_is_here_or_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text(encoding="utf-8")
    packaging = {"capi", "contextlib", "cuda_version", "import_capi_exception", "onnxruntime_validation"}
    packaging |= {"package_name", "version", "quantization", "tools", "transformers"}
    classes = "InferenceSession", "SessionOptions", "RunOptions", "OrtValue", "IOBinding", "OrtDevice"
    pairs = [(onnxruntime, onnxloom), *((getattr(onnxruntime, name), getattr(onnxloom, name)) for name in classes)]
    lacking = {name for theirs, ours in pairs for name in dir(theirs) if name[0] != "_" and not hasattr(ours, name)}
    if onnxruntime.__version__.startswith("1.32."):
        assert not {name for name in lacking - packaging if f"`{name}`" not in manual}


def test_keywords_and_providers(runtime, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(MODEL)
    options = options_with(runtime, {"session.intra_op.allow_spinning": "0"}, intra_op_num_threads=-1)
    session = runtime.InferenceSession(path_or_bytes=path, sess_options=options, disabled_optimizers=["MatMulScale"])
    session.disable_fallback()
    session.set_providers(["CPUExecutionProvider"], [{}])
    assert (session._model_path, session.get_provider_options()) == (str(path), {"CPUExecutionProvider": {}})
    assert session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert isinstance(session.get_inputs()[0], runtime.NodeArg) and runtime.get_device() == "CPU"
    assert [info.name for info in session.get_output_memory_infos()] == ["Cpu", "Cpu"]
    assert_same(session.run(["y"], {"x": X}, runtime.RunOptions()), [Y])
    with pytest.raises(RuntimeError):
        options.get_session_config_entry("unset")


def test_a_gpu_alone_warns_and_the_cpu_runs(runtime):
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = runtime.InferenceSession(MODEL, providers=[("CUDAExecutionProvider", {"device_id": 0})])
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_wrong_arguments_are_explained():
    with pytest.warns(UserWarning, match="no argument 'provider'") as warned:
        InferenceSession(MODEL, provider="CPUExecutionProvider")
    assert warned[0].filename == __file__
    with pytest.raises(TypeError, match="Did you mean 'threads'"):
        InferenceSession(MODEL, thread=1)
    with pytest.raises(ModelError, match="one model"):
        InferenceSession(MODEL, path_or_bytes=MODEL)
    with pytest.raises(ModelError, match="one model"):
        InferenceSession()
    with pytest.raises(OnnxLoomError, match="must be a SessionOptions"):
        InferenceSession(MODEL, ["CPUExecutionProvider"])
    with pytest.raises(OnnxLoomError, match="list of names"):
        InferenceSession(MODEL, providers=[3])
    with pytest.raises(ModelError, match="onnxruntime's own format"):
        InferenceSession(b"\x14\0\0\0ORTM" + bytes(40))


def test_outputs_are_described_as_onnxruntime_infers_them(engine):
    model = parse("""g (float[N,2] x) => (y, float[?,?] z, float[M,K] w, joined, items, count, places) {
        y = Relu(x) z = Neg(x) w = Abs(x) joined = Concat <axis = 0> (x, x) items = SequenceConstruct(x)
        count = Size(x) places = NonZero(x) }""").SerializeToString()
    # The second of ours finds them in the cache.
    sessions = onnxruntime.InferenceSession(model), *(InferenceSession(model, engine=engine) for _ in range(2))
    want, *found = ([(arg.name, arg.type, arg.shape) for arg in session.get_outputs()] for session in sessions)
    assert found == [want, want]


def test_sizes_are_fixed_by_name_and_by_denotation(runtime):
    proto = parse("g (float[N,K] x) => (y) { y = Concat <axis = 0> (x, x) }")
    proto.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_FEATURE"
    options = runtime.SessionOptions()
    options.add_free_dimension_override_by_name("N", 2)
    options.add_free_dimension_override_by_denotation("data_feature", 2)
    session = runtime.InferenceSession(proto.SerializeToString(), options)
    assert [arg.shape for arg in (*session.get_inputs(), *session.get_outputs())] == [[2, 2], [4, 2]]
    with pytest.raises(Exception, match="dimension"):
        session.run(None, {"x": X[:1]})


def test_an_initializer_is_replaced(runtime):
    assert_same(runtime.InferenceSession(MODEL).run(["y"], {"x": X}), [Y])
    options, value = runtime.SessionOptions(), runtime.OrtValue.ortvalue_from_numpy(-W)
    options.add_initializer("w", value)
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    assert_same(runtime.InferenceSession(MODEL, options).run(["y"], {"x": X}), [-Y])


@pytest.mark.parametrize("way", ["folder", "files", "values"])
def test_bytes_find_their_external_data(runtime, way, tmp_path):
    data, options = with_external_data(tmp_path), runtime.SessionOptions()
    weights, value = (tmp_path / "weights.bin").read_bytes(), runtime.OrtValue.ortvalue_from_numpy(W)
    if way == "folder":
        options.add_session_config_entry(DATA_FOLDER, str(tmp_path))
    elif way == "files":
        options.add_external_initializers_from_files_in_memory(["weights.bin"], [weights], [len(weights)])
    else:
        options.add_external_initializers(["w"], [value])
    assert_same(runtime.InferenceSession(data, options).run(["y"], {"x": X}), [Y])


def test_edits_leave_the_message_alone_and_stay_in_a_pickle(engine):
    options = onnxloom.SessionOptions()
    options.add_initializer("w", OrtValue.ortvalue_from_numpy(-W))
    session = pickle.loads(pickle.dumps(InferenceSession(PROTO, options, engine=engine)))
    assert_same(session.run(["y"], {"x": X}), [-Y])
    assert PROTO.SerializeToString() == MODEL


def test_onnxruntimes_own_objects_are_accepted(tmp_path):
    options = options_with(onnxruntime, {DATA_FOLDER: str(tmp_path)}, intra_op_num_threads=3)
    session = InferenceSession(with_external_data(tmp_path), options)
    feeds, run_options = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(X)}, onnxruntime.RunOptions()
    assert "threads=3" in repr(session)
    assert_same(session.run(["y"], feeds, run_options), [Y])
    run_options.terminate = True
    with pytest.raises(RunError, match="terminate"):
        session.run_with_ort_values(None, feeds, run_options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o: o.add_session_config_entry("session.load_model_format", "ORT"), "own file format"),
        (lambda o: o.add_session_config_entry("ep.context_enable", "1"), "onnxloom.compile"),
        (
            lambda o: o.add_session_config_entry(DATA_FOLDER, "nowhere") or o.add_initializer("w", X),
            r"not float32\[2,2",
        ),
        (lambda o: setattr(o, "optimized_model_filepath", "model.ort"), "own file format"),
        (lambda o: setattr(o, "optimized_model_filepath", "nowhere/model.onnx"), "Cannot write"),
        (lambda o: o.register_custom_ops_library("ops.so"), "operators="),
        (lambda o: o.add_external_initializers(["u"], [W]), "'u', which the model lacks"),
        (lambda o: o.add_external_initializers(["w"], []), "must have 1 items"),
        (lambda o: o.add_free_dimension_override_by_name("N", -1), "0 or more"),
        (lambda o: o.set_load_cancellation_flag(True), "cancellation"),
        (lambda _: onnxloom.RunOptions().add_active_adapter(None), "LoRA"),
    ],
)
def test_what_cannot_be_done_is_refused(change, message):
    with pytest.raises(OnnxLoomError, match=message):
        change(options := onnxloom.SessionOptions())
        InferenceSession(MODEL, options)


def test_the_global_number_of_threads(monkeypatch):
    monkeypatch.setattr(process, "threads", 0)
    onnxloom.set_global_thread_pool_sizes(5, 1)
    assert "threads=5" in repr(InferenceSession(MODEL, options_with(use_per_session_threads=False)))


@pytest.mark.parametrize(("level", "nodes"), [("ORT_DISABLE_ALL", 3), ("ORT_ENABLE_BASIC", 2)])
@pytest.mark.parametrize("data_name", ["", "saved.bin"])
def test_the_optimized_model_is_written(runtime, level, nodes, data_name, tmp_path):
    entries = {"session.optimized_model_external_initializers_file_name": data_name}
    path, level = str(tmp_path / "saved.onnx"), getattr(runtime.GraphOptimizationLevel, level)
    runtime.InferenceSession(
        MODEL, options_with(runtime, entries, optimized_model_filepath=path, graph_optimization_level=level)
    )
    assert {file.name for file in tmp_path.iterdir()} == {"saved.onnx", data_name} - {""}
    assert len(onnx.load(path).graph.node) == nodes
    assert_same(onnxruntime.InferenceSession(path).run(None, {"x": X}), [Y, -X])


def test_profiling_writes_a_trace(runtime, tmp_path):
    options = options_with(runtime, enable_profiling=True, profile_file_prefix=str(tmp_path / "trace"))
    session = runtime.InferenceSession(MODEL, options)
    for _ in range(3):
        assert_same(session.run(None, {"x": X}), [Y, -X])
    events = json.loads(Path(session.end_profiling()).read_text())
    assert sum(event["name"] == "model_run" for event in events) == 3
    assert any("MatMul" in event["args"]["op_name"] for event in events if event["cat"] == "Node")
    assert session.get_profiling_start_time_ns() > 0
    assert runtime.InferenceSession(MODEL).end_profiling() == ""


def test_an_ortvalue_shares_its_array(runtime):
    value = runtime.OrtValue.ortvalue_from_numpy(x := X.copy())
    facts = value.shape(), value.data_type(), value.element_type(), value.device_name(), value.tensor_size_in_bytes()
    assert facts == ([2, 2], "tensor(float)", 1, "cpu", 16) and value.data_ptr() == x.ctypes.data
    value.update_inplace(-X)
    twin = runtime.OrtValue.ortvalue_from_shape_and_type([2, 2], np.float32)
    twin.update_inplace(runtime.OrtValue.from_dlpack(x))
    assert_same([x, np.from_dlpack(twin)], [-X, -X])
    assert_same(runtime.InferenceSession(MODEL).run(["n"], {"x": value}), [X])
    assert runtime.OrtValue.ortvalue_from_numpy_with_onnx_type(np.uint16([1]), 16).data_type() == "tensor(bfloat16)"


def test_a_sequence_passes_between_runs_as_an_ortvalue(runtime):
    making = parse("g (float[N,2] x) => (s) { s = SequenceConstruct(x, x) }")
    joining = parse("g (seq(float[N,2]) s) => (y) { y = ConcatFromSequence <axis = 0> (s) }")
    first, second = (runtime.InferenceSession(proto.SerializeToString()) for proto in (making, joining))
    (items,) = first.run_with_ort_values(None, {"x": runtime.OrtValue.ortvalue_from_numpy(X)})
    assert (items.is_tensor(), items.is_tensor_sequence(), items.data_type()) == (False, True, "seq(tensor(float))")
    assert_same(second.run_with_ort_values(["y"], {"s": items})[0].numpy(), np.vstack([X, X]))


def test_a_binding_reads_and_writes_the_callers_memory(runtime):
    session, x, y = runtime.InferenceSession(MODEL), X.copy(), np.zeros_like(Y)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("n")
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    for factor in (1, 2):
        x[...] = factor * X
        session.run_with_iobinding(binding)
        assert_same([y, *binding.copy_outputs_to_cpu()], [factor * Y, -x, factor * Y])
    assert binding.get_outputs()[1].data_ptr() == y.ctypes.data
    binding.clear_binding_outputs()
    binding.bind_ortvalue_input("x", state := runtime.OrtValue.ortvalue_from_numpy(x))
    binding.bind_ortvalue_output("n", state)
    session.run_with_iobinding(binding)
    assert_same(x, -2 * X)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda _: None, "No output is bound"),
        (lambda b: b.bind_cpu_input("z", X), "no input 'z'"),
        (lambda b: b.bind_output("z"), "no value 'z'"),
        (lambda b: b.bind_output("y", "cuda"), "must be 'cpu'"),
        (lambda b: b.bind_output("y", buffer_ptr=8), "needs an element type and a shape"),
        (lambda b: b.bind_input("x", "cpu", 0, np.float32, [2, 2], 0), "address 0"),
        (lambda b: b.bind_input("x", "cpu", 0, np.float32, [-1, 2], 8), "No tensor has the shape"),
        (lambda b: b.bind_input("x", "cpu", 0, ml_dtypes.int4, [2], 8), "packed types"),
        (lambda b: b.bind_input("x", "cpu", 0, "wide", [2], 8), "not an element type"),
        (lambda b: b.bind_ortvalue_output("y", OrtValue.ortvalue_from_numpy(X)), r"memory is for float32\[2,2\]"),
        (lambda _: OrtValue.ortvalue_from_numpy(X).update_inplace(Y), "cannot be updated"),
        (lambda _: OrtValue.ortvalue_from_numpy([1.0]), "from an array"),
    ],
)
def test_a_wrong_binding_is_explained(misuse, message):
    binding = (session := InferenceSession(MODEL, engine="numpy")).io_binding()
    binding.bind_cpu_input("x", X)
    with pytest.raises(OnnxLoomError, match=message):
        misuse(binding)
        session.run_with_iobinding(binding)


def test_run_async_calls_back_with_results_or_an_error():
    session, calls = InferenceSession(MODEL), queue.Queue()
    session.run_async(["y"], {"x": X}, lambda *arguments: calls.put(arguments), "mine")
    results, *rest = calls.get(timeout=60)
    assert_same(results, [Y])
    assert rest == ["mine", ""]
    session.run_async(["y"], {}, lambda *arguments: calls.put(arguments), None)
    results, _, error = calls.get(timeout=60)
    assert results == [] and "No value is fed" in error
    with pytest.raises(FeedError):
        session.run_async(None, X, print, None)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("turn", ["t = MatMul(s, s)", "t = Sin(s)", "u = Unique(s) t = Add(s, u)"])
def test_terminate_stops_an_endless_run(engine, threads, turn):
    model = parse(f"""g (int64 n, float[N,N] x) => (y) {{ y = Loop (n, "", x) <body = b (int64 i, bool c, float[N,N] s)
        => (bool d, float[N,N] t) {{ d = Identity(c) {turn} }}> }}""")
    session, options = InferenceSession(model, engine=engine, threads=threads), onnxloom.RunOptions()
    short = {"n": np.array(2), "x": np.zeros((128, 128), np.float32)}
    session.run(None, short, options)
    threading.Timer(0.02, setattr, (options, "terminate", True)).start()
    for feeds in (short | {"n": np.array(2**40)}, short):
        with pytest.raises(RunError, match="terminate"):
            session.run(None, feeds, options)
    options.terminate = False
    assert_same(session.run(None, short, options), [short["x"]])

"""What a process holds between runs: its workers, arenas and compiled kernels, and the cores that it may use."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import onnxloom
from onnxloom.compat import background
from onnxloom.compiler.llvm import objects
from onnxloom.executable import abi, arenas, cores, launch, workers
from onnxloom.executable.session import thread_count
from support.models import assert_same, parse
from support.native import check_native, normal


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(launch, "pool", workers._Pool())
    return launch.pool


def product(rows="N"):
    return parse(f"g (float[{rows}, 200] x) => (y) {{ p = MatMul(x, w) y = MatMul(p, w) }}", w=normal(200, 200))


def run_interrupted(session, feeds, moment):
    """Raises KeyboardInterrupt at that call or return within the pool, which is where Python looks for signals."""
    moments = itertools.count()

    def interrupt(frame, event, _):
        if frame.f_code.co_filename == workers.__file__ and event != "c_call" and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        session.run(None, feeds)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("threads", [2, 3, abi.MOST_BOARDS + 3])
def test_a_team_of_any_size_runs_each_task_once(pool, threads):
    alone, team = (onnxloom.InferenceSession(product(300), threads=count) for count in (1, threads))
    for seed in range(10):
        feeds = {"x": normal(300, 200, seed=seed)}
        assert_same(team.run(None, feeds), alone.run(None, feeds), rtol=0, atol=0)


@pytest.mark.parametrize("rows", ["N", 2000], ids=["blocks of rows", "shares of kernels"])
def test_ctrl_c_at_any_moment_loses_no_worker(pool, rows):
    session, feeds = onnxloom.InferenceSession(product(rows), threads=3), {"x": normal(2000, 200)}
    want = session.run(None, feeds)
    team = list(pool._workers)
    for moment in itertools.count():
        if not run_interrupted(session, feeds, moment):
            break
        leases = [worker.lease for worker in team]
        assert_same(session.run(None, feeds), want, 0, 0)
        assert all(worker.lease not in leases and worker.held is None for worker in team)
    assert moment > 10
    assert len(team) == 2
    assert pool._workers == team


@pytest.mark.parametrize("rows", ["N", 2000])
@pytest.mark.parametrize("room", [0, 1])
def test_a_run_goes_on_with_the_threads_that_can_start(monkeypatch, pool, rows, room):
    start, feeds = threading.Thread.start, {"x": normal(2000, 200)}

    def start_if_room(thread):
        if len(pool._workers) >= room:
            raise RuntimeError("can't start new thread")
        start(thread)

    session = onnxloom.InferenceSession(product(rows), threads=3)
    want = onnxloom.InferenceSession(product(rows), threads=1).run(None, feeds)
    monkeypatch.setattr(threading.Thread, "start", start_if_room)
    assert_same(session.run(None, feeds), want, 0, 0)
    assert len(pool._workers) == room
    room = 9
    session.run(None, feeds)
    assert len(pool._workers) == 2


@pytest.mark.parametrize(
    ("rows", "threads", "block"), [(32, 2, 8), (30, 3, 10), (2, 2, 1), (3, 2, 3), (4, 8, 4), (9, 8, 9), (25, 8, 4)]
)
def test_heavy_rows_keep_every_thread_busy(monkeypatch, pool, rows, threads, block):
    model = parse("g (float[N, T, 512] x) => (y) { p = MatMul(x, w) y = MatMul(p, w) }", w=normal(512, 512))
    feeds, blocks, run_parallel = {"x": normal(rows, 40, 512)}, [], pool.run_parallel

    def spy(entries, entry, leader, *rest):
        blocks.append(leader[abi.FRAME + abi.BLOCK_ROWS])
        run_parallel(entries, entry, leader, *rest)

    monkeypatch.setattr(pool, "run_parallel", spy)
    got, want = (onnxloom.InferenceSession(model, threads=count).run(None, feeds) for count in (threads, 1))
    assert_same(got, want, 0, 0)
    assert blocks == [block]


def test_run_async_answers_once_when_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    answers, executor = [], ThreadPoolExecutor(1)
    monkeypatch.setattr(background, "_pool", lambda _: executor)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        background.run_in_background(lambda: [7], lambda *answer: answers.append(answer), "data")
    executor.submit(int).result()
    assert answers == [([7], "data", "")]


def test_arenas_stay_while_a_burst_lasts_and_go_when_it_ends(monkeypatch):
    monkeypatch.setattr(arenas, "idle_arenas", [])
    monkeypatch.setattr(arenas, "_sizes", {})
    monkeypatch.setattr(arenas, "_MOST_KEPT_BYTES", 3 << 20)
    busy = [arenas.take_arena(1 << 20) for _ in range(8)]
    for _ in range(4):
        arenas.give_back(busy.pop())
    assert len(arenas.idle_arenas) == 4
    busy.insert(0, arenas.take_arena(9 << 20))
    while busy:
        arenas.give_back(busy.pop())
    assert len(arenas.idle_arenas) == len(arenas._sizes) == 2


def test_only_recent_kernels_are_kept_and_without_their_text(monkeypatch):
    monkeypatch.setattr(objects, "_objects", {})
    monkeypatch.setattr(objects, "_MOST_OBJECTS", 2)
    for op in ("Abs", "Neg", "Relu"):
        check_native(parse(f"g (float[N, 37] x) => (y) {{ y = {op}(x) }}"), {"x": normal(2, 37)})
    assert len(objects._objects) == 2
    assert "define" not in repr(list(objects._objects))


V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    ("group", "root", "file_system", "files", "expected"),
    [
        ("0::/", "/", V2, {"cpu.max": "200000 100000"}, 2),
        ("0::/", "/", V2, {"cpu.max": "150000 100000"}, 2),
        ("0::/", "/", V2, {"cpu.max": "10000 100000"}, 1),
        ("0::/", "/", V2, {"cpu.max": "max 100000"}, None),
        ("0::/pod/app", "/", V2, {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("0::/pod/app", "/", V2, {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "50000 50000"}, 1),
        ("0::/pod/app", "/", V2, {"pod/other/cpu.max": "100000 100000"}, None),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/a", "/docker/a", V1, {"cpu.cfs_quota_us": "400000"}, 4),
        ("2:cpu,cpuacct:/\n0::/", "/", V1, {"cpu.cfs_quota_us": "-1"}, None),
        ("2:cpu,cpuacct:/elsewhere", "/docker/a", V1, {"cpu.cfs_quota_us": "400000"}, None),
    ],
)
def test_the_quota_of_a_control_group(tmp_path, group, root, file_system, files, expected):
    mounts = f"20 1 8:1 / / rw - ext4 /dev/sda rw\n30 20 0:26 {root} {tmp_path} rw shared:4 - {file_system}"
    for name, text in {"cgroup": group, "mountinfo": mounts, "cpu.cfs_period_us": "100000", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.cpu_quota(tmp_path) == expected


def test_a_system_without_control_groups_has_no_quota(tmp_path):
    assert cores.cpu_quota(tmp_path) is None


@pytest.mark.parametrize(("quota", "expected"), [(None, 8), (3, 3), (20, 8)])
def test_the_default_threads_follow_the_quota(monkeypatch, quota, expected):
    monkeypatch.setattr(cores, "visible_cores", lambda: 8)
    monkeypatch.setattr(cores, "cpu_quota", lambda: quota)
    assert (thread_count(None), thread_count(5)) == (expected, 5)

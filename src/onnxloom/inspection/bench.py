"""Times a model on onnxloom and, if it is installed, on onnxruntime: in turns, after checking that they agree."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from onnxloom.errors import FeedError, OnnxLoomError, quoted
from onnxloom.executable.cores import available_cores
from onnxloom.executable.feeds import checked_feed
from onnxloom.graph.model import Model, ValueInfo
from onnxloom.graph.save import to_proto
from onnxloom.inspection.comparing.compare import compare
from onnxloom.inspection.comparing.layers import signal_to_noise
from onnxloom.inspection.comparing.report import precision_note, relative_error
from onnxloom.limits import check_tensor_size
from onnxloom.replace import real_session_class
from onnxloom.reports import Block, Report, Table, plain
from onnxloom.runtime.session import InferenceSession
from onnxloom.values import STRING, TensorType, Value, is_float

Feeds = Mapping[str, Value]
ROUNDS = 7
_MOST_SINGLE_ROWS = 200
_FATAL_ONLY = 4
# Of made-up feeds: the size of a first axis that the model leaves open, for a matrix and for a higher rank; of others.
_MATRIX_ROWS, _BATCH, _OTHER_SIZE = 1000, 8, 64


@dataclass(frozen=True)
class Timing:
    """Median seconds a call. `speedup` is the median of the rounds' ratios.

    At a lower precision, `highest` is onnxloom's time at the default one, and `gain` the median ratio to that.
    """

    case: str
    onnxloom: float
    onnxruntime: float | None
    speedup: float | None
    highest: float | None = None
    gain: float | None = None


@dataclass(frozen=True, repr=False)
class Bench(Report):
    """`errors` has what a lower precision adds to each output, as a share of its norm."""

    threads: int
    shapes: Mapping[str, tuple[int, ...]]
    timings: list[Timing]
    notes: list[str]
    matmul_precision: str
    errors: Mapping[str, float]

    def to_dict(self) -> dict[str, Any]:
        return dict(plain(self))

    def _blocks(self, rows: int | None) -> Iterator[Block]:
        feeds = ", ".join(f"{name} {list(shape)}" for name, shape in list(self.shapes.items())[:4])
        yield f"Threads: {self.threads}. Feeds: {feeds or 'none'}{', ...' * (len(self.shapes) > 4)}."
        headers = ("", ">onnxloom", ">onnxruntime", ">speed", ">at highest", ">gain")
        width = 4 if self.matmul_precision == "highest" else len(headers)
        cells = [
            (t.case, _time(t.onnxloom), _time(t.onnxruntime), _ratio(t.speedup), _time(t.highest), _ratio(t.gain))
            for t in self.timings
        ]
        yield Table(headers[:width], [row[:width] for row in cells])
        if self.errors:
            yield precision_note(self.matmul_precision, self.errors)
        yield from self.notes


def _ratio(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else "-"


def _time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    unit, scale = next(pair for pair in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)) if seconds >= pair[1] or pair[0] == "µs")
    return f"{seconds / scale:.3g} {unit}" if seconds / scale < 999 else f"{seconds / scale:.0f} {unit}"


def in_turns(calls: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """For each call, its mean seconds in each round. Taking turns gives a busy machine no favourite."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, own in zip(calls, times, strict=True):
            count, start = 0, perf_counter()
            while (spent := perf_counter() - start) < seconds / ROUNDS / len(calls) or not count:
                call()
                count += 1
            own.append(spent / count)
    return times


def median_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def bench(model: Model, feeds: Feeds, threads: int | None, seconds: float, matmul_precision: str = "highest") -> Bench:
    """Spends about `seconds` on the batch, and as long on its rows one at a time."""
    inputs, threads = {info.name: info for info in model.graph.inputs}, threads or available_cores()
    feeds = {name: checked_feed(inputs[name], x) if name in inputs else x for name, x in feeds.items()}
    ours = InferenceSession(model, threads=threads, matmul_precision=matmul_precision)
    results = ours.run(None, feeds)
    sessions: dict[str, Any] = {"onnxloom": ours}
    errors = {}
    if matmul_precision != "highest":
        sessions["highest"] = InferenceSession(model, threads=threads)
        ratios = map(signal_to_noise, sessions["highest"].run(None, feeds), results)
        named = zip(model.graph.output_names, ratios, strict=True)
        errors = {name: relative_error(ratio) for name, ratio in named if ratio is not None}
    notes = _add_peer(sessions, model, feeds, threads)
    timings = []
    for case, requests in (("batch", [feeds]), ("one row", _single_rows(ours, feeds))):
        if requests:
            rounds = in_turns([partial(_serve, session, requests) for session in sessions.values()], seconds)
            timings.append(_timing(case, dict(zip(sessions, rounds, strict=True)), len(requests)))
    shapes = {name: x.shape for name, x in feeds.items() if hasattr(x, "shape")}
    return Bench(threads, shapes, timings, notes, matmul_precision, errors)


def _timing(case: str, rounds: Mapping[str, Sequence[float]], n_calls: int) -> Timing:
    times = {name: statistics.median(own) / n_calls for name, own in rounds.items()}
    ratios = {name: median_ratio(own, rounds["onnxloom"]) for name, own in rounds.items()}
    peer = times.get("onnxruntime"), ratios.get("onnxruntime")
    return Timing(case, times["onnxloom"], *peer, times.get("highest"), ratios.get("highest"))


def _serve(session: Any, requests: Sequence[Feeds]) -> None:
    for feeds in requests:
        session.run(None, feeds)


def _add_peer(sessions: dict[str, Any], model: Model, feeds: Feeds, threads: int) -> list[str]:
    if (real_session := real_session_class()) is None:
        return ["To time onnxruntime beside it: pip install 'onnxloom[compare]'."]
    try:
        agree = compare(proto := to_proto(model), feeds).ok
    except OnnxLoomError as error:
        return [str(error)]
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
    # Its idle threads would otherwise spin through onnxloom's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    sessions["onnxruntime"] = real_session(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    return [] if agree else ["The two give different values. `onnxloom compare` shows where they part."]


def _single_rows(session: InferenceSession, feeds: Feeds) -> list[Feeds]:
    """The first rows as feeds of their own, if the model takes them so."""
    lengths = {len(x) if isinstance(x, np.ndarray) and x.ndim else 0 for x in feeds.values()}
    count = min(lengths.pop(), _MOST_SINGLE_ROWS) if len(lengths) == 1 else 0
    rows: list[Feeds] = [{name: x[row : row + 1] for name, x in feeds.items()} for row in range(count)]
    try:
        _serve(session, rows)
    except OnnxLoomError:
        return []
    return rows if count > 1 else []


def made_up_feeds(inputs: Sequence[ValueInfo], rows: int | None) -> dict[str, Value]:
    """Normal floats, ones for integers, and one word for text."""
    random, feeds = np.random.default_rng(0), {}
    for info in inputs:
        kind = info.type
        if not isinstance(kind, TensorType) or kind.dtype is None or kind.shape is None:
            raise FeedError(
                f"No data can be made up for the input {quoted(info.name)} of type {kind}. Give a DATA file."
            )
        is_table = len(kind.shape) == 1 or (len(kind.shape) == 2 and isinstance(kind.shape[1], int))
        open_sizes = [rows or (_MATRIX_ROWS if is_table else _BATCH), *[_OTHER_SIZE] * len(kind.shape)]
        sizes = [s if isinstance(s, int) and s >= 0 else free for s, free in zip(kind.shape, open_sizes, strict=False)]
        try:
            shape = check_tensor_size(sizes, np.float64)
        except ValueError as error:
            raise FeedError(f"No data can be made up for the input {quoted(info.name)}: {error}.") from None
        values = (
            random.standard_normal(shape)
            if is_float(kind.dtype)
            else np.full(shape, "a" if kind.dtype == STRING else 1)
        )
        feeds[info.name] = np.asarray(values).astype(kind.dtype)
    return feeds

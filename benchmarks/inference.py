"""onnxloom beside onnxruntime and the source library, on one thread: `python -m benchmarks.inference [NAME ...]`."""

import importlib.util
import statistics
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import pandas as pd
from threadpoolctl import threadpool_limits

import onnxloom
from benchmarks.workloads import BUILDERS, Workload, load
from onnxloom.inspection.bench import in_turns, median_ratio

SINGLE_ROWS = 200
LARGEST_VARYING, VARYING_BATCHES = 400, 20
SECONDS_PER_CALLER = 0.7


class Row(NamedTuple):
    """Speeds are multiples of onnxruntime's."""

    title: str
    batch: float
    one_row: float | None


def peer_session(model: onnx.ModelProto | Path, threads: int = 1) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model if isinstance(model, Path) else model.SerializeToString(), options)


def check_agreement(got: Sequence[Any], want: Sequence[Any]) -> None:
    for ours, theirs in zip(got, want, strict=True):
        arrays = [pd.DataFrame(x).to_numpy() if isinstance(x, list) else x for x in (ours, theirs)]
        np.testing.assert_allclose(*arrays, rtol=1e-4, atol=1e-4)


def source_call(workload: Workload, result: Any) -> Callable[[], Any]:
    """The source library's own prediction, once it is seen to be the model's first output."""
    estimator, feeds = workload.source, workload.feeds
    x = feeds["X"] if "X" in feeds else pd.DataFrame({name: column[:, 0] for name, column in feeds.items()})
    estimator.set_params(**({"n_jobs": 1} if "n_jobs" in estimator.get_params() else {}))
    # An export rounds thresholds to float32, which moves a few rows.
    assert np.isclose(estimator.predict(x), result.ravel(), rtol=1e-3, atol=1e-3).mean() > 0.99
    return partial(getattr(estimator, "predict_proba", estimator.predict), x)


def serve(session: Any, requests: Sequence[dict[str, np.ndarray]]) -> None:
    for feeds in requests:
        session.run(None, feeds)


def rounds_of(calls: Sequence[Callable[[], Any]]) -> list[list[float]]:
    return in_turns(calls, SECONDS_PER_CALLER * len(calls))


def measure(name: str) -> Row:
    model, feeds, source = workload = load(name)
    sessions = onnxloom.InferenceSession(model, threads=1), peer_session(model)
    results = [session.run(None, feeds) for session in sessions]
    check_agreement(*results)
    calls = [partial(session.run, None, feeds) for session in sessions]
    ours, theirs, *own = rounds_of(calls if source is None else [*calls, source_call(workload, results[0][0])])
    count = len(next(iter(feeds.values())))
    cells = [f"{count:,}", *(f"{statistics.median(times) * 1e3:.2f}" for times in (ours, theirs))]
    cells += [f"**{(batch := median_ratio(theirs, ours)):.1f}x**", f"{median_ratio(own[0], ours):.1f}x" if own else "-"]
    one_row = None
    if name == "recurrence":
        cells += ["-"] * 4
    else:
        rows = [{key: x[row : row + 1] for key, x in feeds.items()} for row in range(min(count, SINGLE_ROWS))]
        serve(sessions[0], rows[:1])
        ours, theirs = rounds_of([partial(serve, session, rows) for session in sessions])
        cells += [f"{statistics.median(times) / len(rows) * 1e6:,.1f}" for times in (ours, theirs)]
        cells.append(f"**{(one_row := median_ratio(theirs, ours)):.1f}x**")
        sizes = np.random.default_rng(0).permutation(min(count, LARGEST_VARYING)) + 1
        batches = [{key: x[:size] for key, x in feeds.items()} for size in sizes[:VARYING_BATCHES]]
        ours, theirs = rounds_of([partial(serve, session, batches) for session in sessions])
        cells.append(f"**{median_ratio(theirs, ours):.1f}x**")
    print(f"| {BUILDERS[name][0]} | {' | '.join(cells)} |", flush=True)
    return Row(BUILDERS[name][0], batch, one_row)


def beside_onedal(names: Sequence[str]) -> None:
    if importlib.util.find_spec("daal4py") is None:
        print("To time oneDAL: pip install scikit-learn-intelex")
        return
    import daal4py

    daal4py.daalinit(1)
    print("| Model | onnxloom, ms | oneDAL, ms | Speed |\n|---|--:|--:|--:|")
    for name in names:
        model, feeds, source = load(name)
        session, converted = onnxloom.InferenceSession(model, threads=1), daal4py.mb.convert_model(source)
        check_agreement([session.run(None, feeds)[0].ravel()], [converted.predict(feeds["X"])])
        ours, theirs = rounds_of([partial(session.run, None, feeds), partial(converted.predict, feeds["X"])])
        cells = " | ".join(f"{statistics.median(times) * 1e3:.2f}" for times in (ours, theirs))
        print(f"| {BUILDERS[name][0]} | {cells} | {median_ratio(theirs, ours):.1f}x |")


def main(names: Sequence[str] = ()) -> list[Row]:
    print("| Model | Rows | onnxloom, ms | onnxruntime, ms | Speed | Against the source library ", end="")
    print("| One row: onnxloom, µs | onnxruntime, µs | Speed | Varying batches |\n|---|" + "--:|" * 9)
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=UserWarning):
        rows = [measure(name) for name in names or BUILDERS]
        if boosted := [name for name in ("trees_depth6", "trees_leafwise") if name in (names or BUILDERS)]:
            print()
            beside_onedal(boosted)
    return rows


if __name__ == "__main__":
    main(sys.argv[1:])

"""File to file: `onnxloom run` beside the usual pandas + onnxruntime script, on 500 boosted trees.

Run it with `python -m benchmarks.tables`. The largest CSV file takes 4 GB of the temporary folder, and the usual
script about 10 GB of memory for it.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

SIZES = (1_200_000, 12_000_000)
ROW_GROUP = 1_000_000
# For the small files, whose few seconds one busy moment can double.
TURNS = 5

USUAL_SCRIPT = """
import sys
import numpy as np, onnxruntime, pandas as pd

model, source, target = sys.argv[1:]
csv = source.endswith(".csv")
frame = pd.read_csv(source) if csv else pd.read_parquet(source)
session = onnxruntime.InferenceSession(model)
scores = session.run(None, {"X": frame.drop(columns="id").to_numpy(np.float32)})[0]
result = pd.DataFrame({"id": frame["id"], "variable": scores[:, 0]})
result.to_csv(target, index=False) if csv else result.to_parquet(target)
"""

# A child's peak memory starts from its parent's, so a small process stands between.
METER = """
import resource, subprocess, sys, time

start = time.perf_counter()
status = subprocess.call(sys.argv[1:])
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(time.perf_counter() - start, peak / 1e6)
sys.exit(status)
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def measured(*arguments: object) -> Cost:
    command = [sys.executable, "-c", METER, sys.executable, *map(str, arguments)]
    return Cost(*map(float, subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()))


def median(costs: Sequence[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def write_rows(path: Path, sample: np.ndarray, count: int) -> None:
    """Rows drawn from `sample`, with a little noise so that Parquet cannot store them as a dictionary."""
    random = np.random.default_rng(0)
    schema = pa.schema([("id", pa.int64()), *((f"x{number}", pa.float32()) for number in range(sample.shape[1]))])
    with (pyarrow.csv.CSVWriter if path.suffix == ".csv" else pq.ParquetWriter)(path, schema) as writer:
        for start in range(0, count, ROW_GROUP):
            rows = random.choice(sample, min(ROW_GROUP, count - start))
            rows += random.standard_normal(rows.shape, np.float32) / 100
            writer.write_table(pa.table([np.arange(start, start + len(rows)), *rows.T], schema=schema))


def check_agreement(ours: Path, theirs: Path) -> None:
    got, want = map(pyarrow.csv.read_csv if ours.suffix == ".csv" else pq.read_table, (ours, theirs))
    np.testing.assert_array_equal(got["id"].cast(pa.int64()), want["id"])
    np.testing.assert_allclose(got["variable"], want["variable"], rtol=1e-4, atol=1e-4)


def compare(model: Path, source: Path, with_usual: bool) -> tuple[Cost, Cost | None]:
    ours, theirs = source.with_stem("ours"), source.with_stem("theirs")
    cost = measured("-m", "onnxloom.cli.main", "run", model, source, "--keep", "id", "-o", ours)
    if not with_usual:
        return cost, None
    usual = measured("-c", USUAL_SCRIPT, model, source, theirs)
    check_agreement(ours, theirs)
    return cost, usual


def report(model_proto: onnx.ModelProto, sample: np.ndarray, sizes: list[int], usual_up_to: int) -> None:
    print("| File | Rows | onnxloom | Usual script | Speed | onnxloom's peak memory | Usual script's |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.onnx")
        onnx.save(model_proto, model)
        for suffix in ("csv", "parquet"):
            source = Path(folder, f"rows.{suffix}")
            # Fills the cache of compiled kernels, as any earlier run on the machine would have.
            write_rows(source, sample, 20_000)
            compare(model, source, with_usual=False)
            for count in sizes:
                write_rows(source, sample, count)
                turns = [compare(model, source, count <= usual_up_to) for _ in range(TURNS if count <= SIZES[0] else 1)]
                ours, usual = (median(costs) if all(costs) else None for costs in zip(*turns, strict=True))
                cells = [suffix, f"{count:,}", f"{ours.seconds:.1f} s"]
                cells += [f"{usual.seconds:.1f} s", f"{usual.seconds / ours.seconds:.1f}x"] if usual else ["-", "-"]
                cells += [f"{cost.megabytes:,.0f} MB" if cost else "-" for cost in (ours, usual)]
                print(f"| {' | '.join(cells)} |", flush=True)
            source.unlink()


def main(arguments: list[str] | None = None) -> None:
    from benchmarks.workloads import load

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=list(SIZES))
    parser.add_argument("--usual-up-to", type=int, default=max(SIZES), help="skip the usual script above these rows")
    options = parser.parse_args(arguments or [])
    workload = load("trees_depth6")
    report(workload.model, workload.feeds["X"], options.rows, options.usual_up_to)


if __name__ == "__main__":
    main(sys.argv[1:])

"""Shapley values beside shap's and the boosters' own, on one thread: `python -m benchmarks.explaining [MODEL...]`."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import shap
import xgboost

import onnxloom
from benchmarks.workloads import BUILDERS, load

# The rows of a batch. The background is 100 others.
FORESTS = {"trees_depth6": 9900, "trees_leafwise": 9900, "trees_deep": 100}
OTHERS = {"logistic": 9900, "perceptron": 50}
BACKGROUND, PEER_ROWS, TURNS = 100, 5, 3


def best(work: Callable[[], Any]) -> tuple[float, Any]:
    """The least processor time of a few turns, in milliseconds, and the result."""
    times = []
    for _ in range(TURNS):
        start = time.process_time()
        result = work()
        times.append(time.process_time() - start)
    return min(times) * 1e3, result


def own_contributions(source: Any, rows: np.ndarray) -> Callable[[], Any] | None:
    """They follow the trees' training counts and take no background, so they are other numbers."""
    if isinstance(source, xgboost.XGBModel):
        source.get_booster().set_param({"nthread": 1})
        return lambda: source.get_booster().predict(xgboost.DMatrix(rows, nthread=1), pred_contribs=True)
    return (lambda: source.predict(rows, pred_contrib=True, num_threads=1)) if hasattr(source, "booster_") else None


def measure(name: str) -> list[str]:
    model, feeds, source = load(name)
    count = (FORESTS | OTHERS)[name]
    background = {key: x[:BACKGROUND] for key, x in feeds.items()}
    rows = {key: x[BACKGROUND : BACKGROUND + count] for key, x in feeds.items()}
    singles = [{key: x[row : row + 1] for key, x in rows.items()} for row in range(PEER_ROWS)]
    making, explainer = best(lambda: onnxloom.Explainer(model, background, threads=1))
    batch, explanation = best(lambda: explainer(rows))
    each, alone = batch / len(explanation), best(lambda: list(map(explainer, singles)))[0] / PEER_ROWS
    cells = [BUILDERS[name][0], explainer.method, f"{making:.0f}", f"{each:.2g}", f"{alone:.2g}"]
    if name not in FORESTS:
        return [*cells, "-", "-", "-"]
    peer = shap.TreeExplainer(source, background["X"], feature_perturbation="interventional")
    theirs, wanted = best(lambda: peer.shap_values(rows["X"][:PEER_ROWS], check_additivity=False))
    own = own_contributions(source, some := rows["X"][:100])
    times = theirs / PEER_ROWS, best(own)[0] / len(some) if own else None
    cells += [f"{ms:.3g} (**{ms / each:,.0f}x**)" if ms else "-" for ms in times]
    return [*cells, f"{np.abs(explanation.values[:PEER_ROWS] - wanted).max():.0e}"]


def main(names: Sequence[str] = ()) -> None:
    print(
        "| Model | Method | Making | A row of a batch | A row alone | shap | The booster's own | Difference from shap |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for name in names or FORESTS | OTHERS:
        print(f"| {' | '.join(measure(name))} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])

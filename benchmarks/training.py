"""Times one training step of a 64-100-10 MLP with Adam: batches of 32 digits, float32, one thread.

    python -m benchmarks.training

Each library takes the same number of epochs in turn, and the median turn counts. A turn includes everything that
its `fit` does: checking the data, building the step, shuffling, and the short last batch.
Only the first fit of a process compiles the step. PyTorch is timed if it is installed.
"""

import importlib.util
import statistics
import time
import warnings

import numpy as np
from skl2onnx import to_onnx
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from threadpoolctl import threadpool_limits

from onnxloom.estimators import OnnxClassifier, OverfittingWarning

BATCH, TURNS = 32, 5
# scikit-learn's default, and a fit so short that building the step is much of it.
EPOCH_COUNTS = (200, 20)


def mlp(epochs):
    return MLPClassifier((100,), alpha=0, batch_size=BATCH, max_iter=epochs, n_iter_no_change=epochs, random_state=0)


def scikit_learn_turn(x, y, epochs):
    return lambda: mlp(epochs).fit(x, y).loss_curve_[-1]


def onnxloom_turn(x, y, epochs):
    estimator = OnnxClassifier(to_onnx(mlp(1).fit(x[:BATCH], y[:BATCH]), x[:1]), batch_size=BATCH, random_state=0)
    estimator.set_params(max_iter=epochs, tol=None, threads=1, learning_rate=1e-3, early_stopping=False)
    return lambda: estimator.fit(x, y).loss_curve_[-1]


def pytorch_turn(x, y, epochs):
    import torch

    torch.set_num_threads(1)
    rows, labels = torch.from_numpy(x), torch.from_numpy(y)

    def turn():
        torch.manual_seed(0)
        network = torch.nn.Sequential(torch.nn.Linear(64, 100), torch.nn.ReLU(), torch.nn.Linear(100, 10))
        optimizer = torch.optim.Adam(network.parameters(), fused=True)
        for _ in range(epochs):
            total = 0.0
            for batch in torch.randperm(len(rows)).split(BATCH):
                optimizer.zero_grad()
                loss = torch.nn.functional.cross_entropy(network(rows[batch]), labels[batch])
                loss.backward()
                optimizer.step()
                total += loss.item() * len(batch)
        return total / len(rows)

    return turn


def timed(turn):
    started = time.perf_counter()
    loss = turn()
    return time.perf_counter() - started, loss


def report(epochs):
    x, y = load_digits(return_X_y=True)
    x, steps = (x / 16).astype(np.float32), epochs * -(-len(x) // BATCH)
    makers = {"onnxloom": onnxloom_turn, "scikit-learn": scikit_learn_turn}
    if importlib.util.find_spec("torch"):
        makers["PyTorch"] = pytorch_turn
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning), threadpool_limits(1):
        warnings.simplefilter("ignore", OverfittingWarning)
        turns = {name: make(x, y, epochs) for name, make in makers.items()}
        first = {name: timed(turn) for name, turn in turns.items()}
        rounds = [{name: timed(turn)[0] for name, turn in turns.items()} for _ in range(TURNS)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in turns}
    print(f"64-100-10 MLP, Adam, batches of {BATCH}, one thread, {epochs} epochs, {steps} steps a fit\n")
    print("| Library | µs a step | Speed against scikit-learn | First fit, s | Last loss |\n|---|---|---|---|---|")
    for name, seconds in medians.items():
        ratio, (cold, loss) = medians["scikit-learn"] / seconds, first[name]
        print(f"| {name} | {seconds / steps * 1e6:.0f} | {ratio:.2f}x | {cold:.2f} | {loss:.3f} |")
    if "PyTorch" not in turns:
        print("\nPyTorch is not installed.")


def main():
    for epochs in EPOCH_COUNTS:
        report(epochs)
        print()


if __name__ == "__main__":
    main()

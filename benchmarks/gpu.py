"""Times one training step of a wide MLP with Adam on a GPU, beside PyTorch if it is installed.

    python -m benchmarks.gpu

Both start from the same weights and take the same batches from the host's memory, so their last losses should agree.
A turn is a whole fit, with the weights' way to the device and back. The median turn after the first counts.
"""

import argparse
import importlib.util
import statistics
import warnings

import numpy as np
import onnx.parser
from onnx import numpy_helper

from benchmarks.training import timed
from onnxloom.estimators import OnnxClassifier, OverfittingWarning

BATCH, BATCHES, CLASSES, TURNS, RATE = 256, 10, 10, 3, 1e-4


def workload(width):
    rng = np.random.default_rng(0)
    matrices = [rng.standard_normal((width, n), np.float32) / width**0.5 for n in (width, width, CLASSES)]
    x = rng.standard_normal((BATCH * BATCHES, width), np.float32)
    return matrices, x, x[:, :CLASSES].argmax(axis=1)


def onnxloom_turn(matrices, x, y, epochs, device):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        mlp (float[N,{x.shape[1]}] x) => (float[N,{CLASSES}] y) {{
            a = MatMul(x, w0)  b = Relu(a)  c = MatMul(b, w1)  d = Relu(c)  z = MatMul(d, w2)  y = Softmax(z)
        }}""")
    model.graph.initializer.extend(numpy_helper.from_array(w, f"w{number}") for number, w in enumerate(matrices))
    estimator = OnnxClassifier(model, batch_size=BATCH, max_iter=epochs, device=device, shuffle=False)
    estimator.set_params(tol=None, learning_rate=RATE, early_stopping=False)
    return lambda: estimator.fit(x, y).loss_curve_[-1]


def pytorch_turn(matrices, x, y, epochs, device):
    import torch

    batches = list(zip(torch.from_numpy(x).split(BATCH), torch.from_numpy(y).split(BATCH), strict=True))

    def turn():
        first, second, last = weights = [torch.tensor(w, device=device, requires_grad=True) for w in matrices]
        optimizer = torch.optim.Adam(weights, lr=RATE, fused=True)
        for _ in range(epochs):
            total = 0.0
            for rows, labels in batches:
                optimizer.zero_grad()
                logits = ((rows.to(device) @ first).relu() @ second).relu() @ last
                loss = torch.nn.functional.cross_entropy(logits, labels.to(device))
                loss.backward()
                optimizer.step()
                total += loss.item()
        # The copies also wait for the device to finish.
        for weight in weights:
            weight.detach().cpu()
        return total / len(batches)

    return turn


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--epochs", type=int, default=50)
    options = parser.parse_args()
    warnings.simplefilter("ignore", OverfittingWarning)
    makers = {"onnxloom": onnxloom_turn}
    if importlib.util.find_spec("torch"):
        makers["PyTorch"] = pytorch_turn
    steps = options.epochs * BATCHES
    print(f"An MLP of width {options.width} on {options.device}, Adam, batches of {BATCH}, {steps} steps a fit\n")
    print("| Library | ms a step | First fit, s | Last loss |\n|---|---|---|---|")
    for name, make in makers.items():
        turn = make(*workload(options.width), options.epochs, options.device)
        cold, loss = timed(turn)
        seconds = statistics.median(timed(turn)[0] for _ in range(TURNS))
        print(f"| {name} | {seconds / steps * 1e3:.2f} | {cold:.2f} | {loss:.4g} |")
    if "PyTorch" not in makers:
        print("\nPyTorch is not installed.")


if __name__ == "__main__":
    main()

"""Draws docs/images/verify.png from the example of docs/verifying.md. Needs the test extra."""

import contextlib
import re
import shutil
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

import onnxloom

ROOT = Path(__file__).resolve().parents[1]


def main():
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "verifying.md").read_text(), re.DOTALL)[1]
    example = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(ROOT / "examples", "examples")
        exec(code, example)
        models = {"As exported": example["model"], "After repair()": Path("mended.onnx").read_bytes()}
    pipeline, features = example["pipeline"], example["features"]
    figure = Figure((8, 4), layout="constrained")
    for axes, (title, model) in zip(figure.subplots(1, 2, sharey=True), models.items(), strict=True):
        rows = len(onnxloom.verify(model, pipeline, features).rows)
        scores = onnxloom.score(model, features, columns=features.columns).iloc[:, 1:]
        axes.axline((0, 0), slope=1, color="0.8", zorder=0)
        axes.scatter(pipeline.predict_proba(features), scores, s=9, alpha=0.6, color="C3" if rows else "C0")
        axes.set(title=f"{title}: {rows} of {len(features)} rows differ", xlabel="The estimator's probability")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("The file's probability")
    figure.savefig(ROOT / "docs" / "images" / "verify.png", dpi=100)


if __name__ == "__main__":
    main()

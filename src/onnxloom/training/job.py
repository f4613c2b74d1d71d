"""Training from files to a file."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxloom.errors import quoted
from onnxloom.files import check_replaceable
from onnxloom.opset.prepare import prepare_model
from onnxloom.tables.batches import take_rows
from onnxloom.training.data.collated import LABELS
from onnxloom.training.data.files import DataColumns
from onnxloom.training.data.rows import rows_from
from onnxloom.training.data.runner import BatchRunner
from onnxloom.training.data.samples import Samples
from onnxloom.training.errors import TrainingError
from onnxloom.training.fitting.state import read_checkpoint
from onnxloom.training.model.decoders import with_empty_cache
from onnxloom.training.model.original import Original
from onnxloom.training.reports.plot import loss_plotter
from onnxloom.training.settings import Settings
from onnxloom.training.tuner import Tuner
from onnxloom.values import STRING, Tensor


@dataclass(frozen=True)
class Job:
    model: Path
    data: str
    validation: str | None
    columns: DataColumns
    output: Path
    plot: Path | None

    def run(
        self,
        task: str | None,
        loss: str | None,
        settings: Mapping[str, Any],
        *,
        seed: int,
        resume: bool,
        warn: Callable[[str], None],
    ) -> dict[str, Any]:
        """Trains, writes the files, and gives a report of plain data."""
        self._check_destinations(settings["checkpoint"])
        plotter = self.plot and loss_plotter(self.plot)
        model = Original.load(self.model)
        start = read_checkpoint(settings["checkpoint"]) if resume else None

        def tuner_for(asked: Settings, *, classifier: bool) -> Tuner:
            asked = asked.with_fixed_defaults() if start and start.fixed_defaults else asked
            return Tuner(model, asked, classifier=classifier)

        tuner = tuner_for(Settings(loss, **settings), classifier=False)
        reader = (tuner.reading.x_inputs if self.columns.targets else tuner.reading.all_inputs).reader()
        first, data = self.columns.read(reader, self.data, mixes=True)
        held_out = self.columns.read(reader, self.validation)[1] if self.validation else None
        if task == "classify" or (task is None and _looks_like_classes(tuner, first)):
            label = partial(self._with_labels, tuner)
            data, held_out = data.map(label), held_out.map(label) if held_out else None
            settings = {**settings, "class_weight": _by_label(settings["class_weight"], label(first).y)}
            tuner = tuner_for(Settings(loss or "log_loss", **settings), classifier=True)
        warned: list[str] = []

        def note(warning: Warning) -> None:
            warned.append(str(warning))
            warn(warned[-1])

        for notice in reader.notices.messages():
            note(UserWarning(notice))
        tuner.fit(data, held_out, start=start, mode="resume" if resume else "fit", seed=seed, warn=note)
        state = tuner.state
        assert state is not None
        target, exported = tuner.adaptation.exported(state)
        target.save_tuned(exported, self.output)
        if plotter:
            plotter(state)
        return {
            "output": str(self.output),
            "weights": {name: value.size for name, value in state.weights.items()},
            "classes": None if state.classes is None else state.classes.tolist(),
            "loss": tuner.settings.loss,
            "best_epoch": state.best_epoch,
            "stop_reason": state.stop_reason,
            "loss_curve": state.loss_curve,
            "validation_loss_curve": state.validation_loss_curve,
            "holdout": state.holdout,
            "warnings": warned,
        }

    def _with_labels(self, tuner: Tuner, samples: Samples) -> Samples:
        if samples.y is None:
            return samples
        if [*self.columns.targets] == [LABELS]:
            samples = tuner.collated.with_labels(samples._replace(x={**samples.x, LABELS: samples.y}))
        return samples._replace(y=_as_labels(samples.y, tuner.outputs.classes))

    def _check_destinations(self, checkpoint: Path | None) -> None:
        """Before the work, and not after it."""
        taken = set()
        for path in filter(None, (self.output, checkpoint, self.plot)):
            if path.is_dir() or not path.resolve().parent.is_dir():
                raise TrainingError(f"Cannot write {quoted(path)}: it is a folder, or its folder does not exist.")
            if path.resolve() in taken:
                raise TrainingError(f"Writing {quoted(path)} would replace another file of this run.")
            check_replaceable(path)
            if not os.access(path.resolve().parent, os.W_OK):
                raise TrainingError(f"Cannot write {quoted(path)}: its folder is not writable.")
            taken.add(path.resolve())


def _looks_like_classes(tuner: Tuner, samples: Samples) -> bool:
    if tuner.settings.own_loss or tuner.settings.is_for_amounts or samples.y is None:
        return False
    if tuner.outputs.classes is not None or samples.y.dtype.kind in "OSU":
        return True
    if samples.y.dtype.kind == "f" or tuner.settings.head:
        return samples.y.dtype.kind != "f" and samples.y.ndim == 1
    runner = BatchRunner(prepare_model(with_empty_cache(tuner.original.model)), [tuner.outputs.scores], "numpy")
    scores = runner.run(take_rows(rows_from(runner.inputs, samples.x), slice(1)))[0]
    return scores.size > samples.y[0].size and (samples.y.ndim == 1 or scores.ndim == samples.y.ndim + 1)


def _by_label(class_weight: str | Mapping[str, float] | None, y: Tensor | None) -> Any:
    """The labels of a command line are text, and those of y may be numbers."""
    if not isinstance(class_weight, Mapping) or y is None or y.dtype.kind in "OSU":
        return class_weight
    return {_number_in(label): weight for label, weight in class_weight.items()}


def _number_in(label: str) -> float | str:
    try:
        number = float({"false": "0", "true": "1"}.get(label.lower(), label))
    except ValueError:
        return label
    return int(label) if label.isdecimal() else number


def _as_labels(y: Tensor, classes: Tensor | None) -> Tensor:
    """A file cannot tell the label "1" from the number. Spaces around a label make no new class."""
    own = classes.tolist() if classes is not None and classes.dtype == STRING else []
    if not own and y.dtype.kind not in "OU":
        return y
    texts, positions = np.unique(y.astype(str).ravel(), return_inverse=True)
    by_text = {label.strip(): label for label in own}
    labels = [text if text in own else by_text.get(text.strip(), text.strip()) for text in texts.tolist()]
    return np.array(labels, STRING)[positions].reshape(y.shape)

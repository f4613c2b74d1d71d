"""What a model was trained for, as its file keeps it in the metadata."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import onnx

from onnxloom.errors import ModelError, quoted, sentence
from onnxloom.graph.model import Model

METADATA_KEY = "onnxloom.training"
_FORMAT = 1


@dataclass(frozen=True)
class TrainingRecord:
    """None is for what is not known.

    `objective` is the name of one of training's losses, or else the library's own name. `parameter` is Huber's delta,
    Tweedie's power, or the quantile of each output. `monotone` has 1, -1 or 0 for each feature that the trees read.
    """

    objective: str | None = None
    parameter: float | tuple[float, ...] | None = None
    monotone: tuple[int, ...] | None = None


def store_record(proto: onnx.ModelProto, record: TrainingRecord) -> None:
    """Writes the record in place of any earlier one."""
    known = {key: value for key, value in asdict(record).items() if value is not None}
    entries = {entry.key: entry.value for entry in proto.metadata_props if entry.key != METADATA_KEY}
    if known:
        entries[METADATA_KEY] = json.dumps({"format": _FORMAT, **known})
    onnx.helper.set_model_props(proto, entries)


def stored_record(model: Model) -> TrainingRecord:
    entries = onnx.ModelProto.FromString(model.annotations).metadata_props
    text = next((entry.value for entry in entries if entry.key == METADATA_KEY), None)
    if text is None:
        return TrainingRecord()
    try:
        stored = json.loads(text)
        if stored["format"] <= _FORMAT:
            return _record(stored)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise ModelError(f"The model's metadata {quoted(METADATA_KEY)} is damaged: {sentence(error)}") from None
    raise ModelError(f"The model's metadata {quoted(METADATA_KEY)} is from a newer onnxloom. Upgrade onnxloom.")


def _record(stored: dict[str, Any]) -> TrainingRecord:
    objective, parameter, monotone = (stored.get(key) for key in ("objective", "parameter", "monotone"))
    if not isinstance(objective, str | None):
        raise TypeError(f"the objective {quoted(objective)} is not text")
    if parameter is not None:
        parameter = tuple(map(float, parameter)) if isinstance(parameter, list) else float(parameter)
    if monotone is not None:
        if not set(monotone) <= {-1, 0, 1}:
            raise ValueError("a monotone constraint is none of 1, -1 and 0")
        monotone = tuple(map(int, monotone))
    return TrainingRecord(objective, parameter, monotone)

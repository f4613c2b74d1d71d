"""Everything that training has learnt and needs to go on, and its two stored forms: a dict and a checkpoint file."""

import copy
import json
import os
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from onnxloom.errors import quoted
from onnxloom.executable.arenas import zeroed_memory
from onnxloom.files import replacing
from onnxloom.training.errors import TrainingError
from onnxloom.values import STRING, Tensor

FORMAT = 3
_HEADER = "header.json"


@dataclass
class TrainingState:
    """The fields are the stored keys: never rename one. A new one takes a new format, and a default for older ones."""

    weights: Mapping[str, Tensor]
    seed: int = 0
    # By slot, then by weight.
    optimizer: dict[str, Mapping[str, Tensor]] = field(default_factory=dict)
    step: int = 0
    loss_curve: list[float] = field(default_factory=list)
    validation_loss_curve: list[float] = field(default_factory=list)
    best_loss: float | None = None
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    stale_epochs: int = 0
    stop_reason: str | None = None
    classes: Tensor | None = None
    multilabel: bool = False
    # Whether the model's scores are logits, and not yet probabilities.
    raw_scores: bool = False
    flat_target: bool = True
    n_features: int | None = None
    feature_names: list[str] | None = None
    # Since format 2. The figures of the original and the tuned model on the last fit's holdout.
    holdout: dict[str, Any] | None = None
    # Since format 3. The epoch of `best_weights`, where 0 is the original.
    best_epoch: int | None = None
    # What learning_rate="auto" has come to.
    rate: float | None = None
    gradient_limit: float | None = None
    step_scales: dict[str, Tensor] = field(default_factory=dict)
    # Whether any running statistics are among the weights, so that the model can be served in inference mode.
    inference_mode: bool = False
    # Whether the run began in format 1 or 2, and so goes on under the defaults that those had.
    fixed_defaults: bool = False
    # The axis of the scores that counts the classes, if each token or pixel has a label.
    class_axis: int | None = None
    # The "weight" and "bias" of a new head, as they were fitted before anything else moved.
    new_head: dict[str, Tensor] = field(default_factory=dict)
    # What that head was fitted under: its "pooling", the "value" that it pools, and the "link" that follows it.
    head_layout: dict[str, str | None] = field(default_factory=dict)
    # lora_alpha / lora_rank, if the weights are adapters.
    lora_scale: float | None = None
    # Whether a step has met outliers, so that its convolutions and all later ones take no tiles.
    has_outliers: bool = False

    def with_more(self, weights: Mapping[str, Tensor]) -> "TrainingState":
        """With weights that it has not trained so far. Formats 1 and 2 lack the running statistics."""
        return replace(
            self,
            weights={**self.weights, **weights},
            best_weights={**self.best_weights, **copy.deepcopy(weights)} if self.best_weights else {},
            optimizer={slot: {**memory, **zeros_for(weights)} for slot, memory in self.optimizer.items()},
        )

    def to_dict(self) -> dict[str, Any]:
        """A deep copy, of plain Python data and arrays."""
        return {"format": FORMAT, **copy.deepcopy(vars(self))}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "TrainingState":
        if not isinstance(stored, Mapping) or not isinstance(stored.get("weights"), Mapping):
            raise TrainingError("A state is a dict with 'format' and 'weights', as get_state() returns it.")
        _check_format(stored.get("format"), "The state")
        state = cls(**{key.name: copy.deepcopy(stored[key.name]) for key in fields(cls) if key.name in stored})
        state.fixed_defaults = state.fixed_defaults or stored["format"] < 3
        # Steps write in place, so no two entries may be one array.
        state.weights = {name: np.array(value) for name, value in state.weights.items()}
        state.optimizer = {
            slot: {name: np.array(value) for name, value in memory.items()} for slot, memory in state.optimizer.items()
        }
        for group in (state.weights, state.best_weights, state.step_scales, *state.optimizer.values()):
            for name, value in group.items():
                fits = name in state.weights and value.shape == state.weights[name].shape
                if not (fits and value.dtype.kind in "fiu" and np.isfinite(value).all()):
                    raise TrainingError(f"The state of {quoted(name)} is not finite numbers of the weight's shape.")
        if not isinstance(state.holdout, dict | None):
            raise TrainingError("The state's 'holdout' is neither a dict nor None.")
        for key in ("rate", "gradient_limit"):
            if (number := getattr(state, key)) is not None and not (isinstance(number, float) and 0 <= number < np.inf):
                raise TrainingError(f"The state's {quoted(key)} is neither a number from 0 up nor None.")
        return state


def zeros_for(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    pairs = zip(weights.items(), zeroed_memory([value.nbytes for value in weights.values()]), strict=True)
    return {name: memory.view(value.dtype).reshape(value.shape) for (name, value), memory in pairs}


def copies_of(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """In the memory that steps are quickest on."""
    copies = zeros_for(weights)
    for name, value in weights.items():
        copies[name][...] = value
    return copies


def _check_format(version: object, subject: str) -> None:
    if not isinstance(version, int):
        raise TrainingError(f"{subject} has no format version.")
    if version > FORMAT:
        raise TrainingError(
            f"{subject} has format {version}, and this onnxloom reads up to {FORMAT}. Upgrade onnxloom."
        )


def write_checkpoint(state: TrainingState, path: str | os.PathLike[str]) -> None:
    """A zip archive of a JSON header and .npy files, which the header names where the state has weights."""
    arrays: dict[str, Tensor] = {}

    def store(value: Tensor | Mapping[str, Tensor]) -> dict[str, Any]:
        if isinstance(value, Mapping):
            return dict(value)
        arrays[member := f"{len(arrays)}.npy"] = value
        return {"npy": member}

    classes = None if state.classes is None else state.classes.tolist()
    header = json.dumps({"format": FORMAT, **vars(state), "classes": classes}, default=store, indent=1)
    with replacing(path) as temporary, temporary.open("wb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_HEADER, header)
            for member, value in arrays.items():
                with archive.open(member, "w", force_zip64=True) as stream:
                    np.lib.format.write_array(stream, value, allow_pickle=False)
        file.flush()
        os.fsync(file.fileno())


def read_checkpoint(path: str | os.PathLike[str]) -> TrainingState:
    try:
        with zipfile.ZipFile(path) as archive:

            def load(entry: dict[str, Any]) -> Any:
                if not isinstance(entry.get("npy"), str):
                    return entry
                with archive.open(entry["npy"]) as stream:
                    return np.lib.format.read_array(stream, allow_pickle=False)

            header = archive.read(_HEADER)
            _check_format(json.loads(header).get("format"), f"The checkpoint {quoted(path)}")
            stored = json.loads(header, object_hook=load)
        if labels := stored.get("classes"):
            stored["classes"] = np.array(labels, STRING if isinstance(labels[0], str) else None)
        return TrainingState.from_dict(stored)
    except TrainingError:
        raise
    except OSError as error:
        raise TrainingError(f"Cannot read the checkpoint {quoted(path)}: {error.strerror or error}.") from None
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, AttributeError, EOFError, MemoryError) as error:
        raise TrainingError(f"{quoted(path)} is not a checkpoint, or is damaged: {quoted(error)}.") from None

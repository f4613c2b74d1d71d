"""Batches as Hugging Face's collators make them: one dict with the labels in it, and no positions."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from onnxloom.graph.model import Model
from onnxloom.opset.prepare import prepare_model
from onnxloom.tables.batches import take_rows
from onnxloom.training.data.rows import mask_name, rows_from
from onnxloom.training.data.runner import BatchRunner
from onnxloom.training.data.samples import Samples
from onnxloom.training.data.targets import LEFT_OUT
from onnxloom.training.errors import TrainingError
from onnxloom.values import Tensor

LABELS, _TOKENS, _POSITIONS = "labels", "input_ids", "position_ids"


class Collated:
    """`model` is the one that is trained, and `scores` its value. `has_cache` says that it came as a decoder."""

    def __init__(self, model: Model, scores: str, *, has_cache: bool) -> None:
        self._model, self._scores, self._has_cache = model, scores, has_cache
        self._is_causal: bool | None = has_cache or None

    def with_positions(self, x: Any) -> Any:
        """A decoder's tokens are counted from 0, less those that the mask shuts out."""
        is_wanted = self._has_cache and _POSITIONS in self._model.graph.input_names
        if not (is_wanted and isinstance(x, Mapping) and _TOKENS in x) or _POSITIONS in x:
            return x
        counted = _matrix(x[mask]) if (mask := mask_name(map(str, x))) else _matrix(x[_TOKENS])
        if counted is None:
            return x
        counted = counted != 0 if mask else np.ones(counted.shape, bool)
        return {**x, _POSITIONS: np.maximum(counted.cumsum(axis=1) - 1, 0)}

    def with_labels(self, samples: Samples) -> Samples:
        """The `labels` of X become y, if there is none.

        A causal language model's are its own tokens, which its loss is meant to shift by one place.
        """
        x = samples.x
        if samples.y is not None or not isinstance(x, Mapping) or LABELS not in x:
            return samples
        feeds, y = {name: value for name, value in x.items() if name != LABELS}, x[LABELS]
        labels, tokens = _matrix(y), _matrix(x.get(_TOKENS))
        if labels is not None and tokens is not None and labels.shape == tokens.shape and labels.shape[1] > 1:
            are_own_tokens = ((labels == tokens) | (labels == LEFT_OUT)).all()
            if are_own_tokens and self._looks_back_only(feeds):
                y = np.column_stack([labels[:, 1:], np.full(len(labels), LEFT_OUT)])
                if (mask := _matrix(x.get(mask_name(map(str, x))))) is not None and mask.shape == y.shape:
                    # Padding on the left predicts nothing.
                    y[mask == 0] = LEFT_OUT
        return samples._replace(x=feeds, y=y)

    def _looks_back_only(self, feeds: Mapping[str, Any]) -> bool:
        """Whether the scores of the first token stay as they are when all later ones change. It is tried once."""
        if self._is_causal is None:
            rows = rows_from(self._runner.inputs, feeds)
            rows = take_rows(rows, np.arange(self._runner.fixed_batch(rows) or 1) % len(rows[_TOKENS]))
            if mask := mask_name(rows):
                rows[mask] = np.ones_like(rows[mask])
            others = rows[_TOKENS].copy()
            others[:, 1:] = others[:, 1:] == 0
            before, after = (self._runner.run_once(given)[0] for given in (rows, rows | {_TOKENS: others}))
            is_by_token = before.ndim == 3 and before.shape[1] == others.shape[1]
            is_causal = is_by_token and np.allclose(before[:, 0], after[:, 0], rtol=1e-4, atol=1e-4)
            if not is_causal and any(node.op_type.startswith("DynamicQuantize") for node in self._model.graph.nodes):
                raise TrainingError(
                    "The labels are the batch's own tokens, as a causal language model's are before they are shifted. "
                    "This model rounds all tokens together, so a trial cannot tell whether it is causal. Give each "
                    "batch as (X, y), where y is what each place is to predict."
                )
            self._is_causal = is_causal
        return self._is_causal

    @cached_property
    def _runner(self) -> BatchRunner:
        return BatchRunner(prepare_model(self._model), [self._scores], "numpy")


def _matrix(value: Any) -> Tensor | None:
    """None unless it has an integer for each token. What else is wrong with it is for the inputs' checks to say."""
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    return array if array.ndim == 2 and array.dtype.kind in "biu" else None

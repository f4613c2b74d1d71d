"""Batches as Hugging Face's collators make them: one dict with the labels in it, and no positions."""

from collections.abc import Mapping
from enum import Enum, auto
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
from onnxloom.training.model.draws import with_fixed_draws
from onnxloom.training.model.modes import in_inference_mode
from onnxloom.values import Tensor

LABELS, _TOKENS, _POSITIONS = "labels", "input_ids", "position_ids"
# Rounding, as a share of the largest score. An encoder that is not yet trained sways its first token by little more.
_ROUNDING = 2e-6
_GIVE_Y = "Give each batch as (X, y), where y is what each place is to predict."


class _Kind(Enum):
    CAUSAL_LANGUAGE_MODEL = auto()
    # Dynamic quantization lets later tokens sway the first in any model.
    UNKNOWN = auto()
    OTHER = auto()


class Collated:
    """`model` is the one that is trained, and `scores` its value. `has_cache` says that it came as a decoder."""

    def __init__(self, model: Model, scores: str, *, has_cache: bool) -> None:
        self._model, self._scores, self._has_cache = model, scores, has_cache
        self._kind: _Kind | None = None
        # A batch that repeats one token fits both ways, and is taken as the last one was.
        self._shifts = True

    def with_positions(self, x: Any) -> Any:
        """A decoder's tokens are counted from 0, less those that the mask shuts out."""
        is_wanted = _POSITIONS in self._model.graph.input_names
        if not (is_wanted and isinstance(x, Mapping)) or _POSITIONS in x or (tokens := _tokens_of(x)) is None:
            return x
        whole = {**x, _POSITIONS: np.maximum((tokens != LEFT_OUT).cumsum(axis=1) - 1, 0)}
        # Encoders differ in where they start to count.
        return whole if self._has_cache or self._kind_on(whole, tokens) is _Kind.CAUSAL_LANGUAGE_MODEL else x

    def with_labels(self, samples: Samples) -> Samples:
        """The `labels` of X become y, unless there is another.

        A causal language model's are its own tokens, which its loss is meant to shift by one place.
        """
        x = samples.x
        if not (isinstance(x, Mapping) and LABELS in x and (samples.y is None or np.array_equal(samples.y, x[LABELS]))):
            return samples
        feeds, y = {name: value for name, value in x.items() if name != LABELS}, x[LABELS]
        labels, tokens = _matrix(y), _tokens_of(x)
        if labels is not None and tokens is not None and self._needs_shift(feeds, labels, tokens):
            # Padding predicts nothing.
            y = np.where(tokens == LEFT_OUT, LEFT_OUT, _following(labels.astype(np.int64)))
        return samples._replace(x=feeds, y=y)

    def _needs_shift(self, feeds: Mapping[str, Any], labels: Tensor, tokens: Tensor) -> bool:
        if labels.shape != tokens.shape:
            return False
        is_counted = (labels != LEFT_OUT) & (tokens != LEFT_OUT)
        if not is_counted.any() or (kind := self._kind_on(feeds, tokens)) is _Kind.OTHER:
            return False
        following = _following(tokens)
        are_own = bool((labels == tokens)[is_counted].all())
        are_next = bool((labels == following)[is_counted & (following != LEFT_OUT)].all())
        if kind is _Kind.UNKNOWN:
            if are_own:
                raise TrainingError(
                    "The labels are the batch's own tokens, as a causal language model's are before they are shifted. "
                    f"This model rounds all tokens together, so a trial cannot tell whether it is causal. {_GIVE_Y}"
                )
            # A masked language model's labels may be its tokens by chance, in a later batch.
            self._kind = _Kind.OTHER
            return False
        if not (are_own or are_next):
            raise TrainingError(
                "The labels for this causal language model are neither the batch's own tokens nor the next ones, so "
                f"it is unclear whether they are to be shifted. {_GIVE_Y}"
            )
        if are_own != are_next:
            self._shifts = are_own
        return self._shifts

    def _kind_on(self, feeds: Mapping[str, Any], tokens: Tensor) -> _Kind:
        """It is tried once, on the first batch that has two tokens in a row."""
        if self._kind is not None:
            return self._kind
        kind = self._tried(feeds, tokens.max(initial=0))
        if tokens.shape[1] > 1:
            self._kind = kind
        return kind

    def _tried(self, feeds: Mapping[str, Any], highest_token: int) -> _Kind:
        """A model is causal if the scores of the first token stay as they are when all later ones change."""
        runner = BatchRunner(with_fixed_draws(in_inference_mode(prepare_model(self._model))), [self._scores], "numpy")
        rows = rows_from(runner.inputs, feeds)
        if _TOKENS not in rows:
            return _Kind.OTHER
        rows = take_rows(rows, np.arange(runner.fixed_batch(rows) or 1) % len(rows[_TOKENS]))
        if mask := mask_name(rows):
            rows[mask] = np.ones_like(rows[mask])
        tokens, before = rows[_TOKENS].copy(), runner.run_once(rows)[0]
        # A tagger has far fewer classes than there are tokens.
        if before.ndim != 3 or before.shape[1] != tokens.shape[1] or 2 * before.shape[2] <= highest_token:
            return _Kind.OTHER
        if self._has_cache:
            return _Kind.CAUSAL_LANGUAGE_MODEL
        if tokens.shape[1] == 1:
            return _Kind.OTHER
        tokens[:, 1:] = tokens[:, 1:] == 0
        first, swayed = before[:, 0], runner.run_once(rows | {_TOKENS: tokens})[0][:, 0]
        if np.allclose(first, swayed, rtol=0, atol=_ROUNDING * np.abs(first[np.isfinite(first)]).max(initial=0)):
            return _Kind.CAUSAL_LANGUAGE_MODEL
        rounds_together = any(node.op_type.startswith("DynamicQuantize") for node in self._model.graph.nodes)
        return _Kind.UNKNOWN if rounds_together else _Kind.OTHER


def _following(tokens: Tensor) -> Tensor:
    return np.column_stack([tokens[:, 1:], np.full(len(tokens), LEFT_OUT)])


def _tokens_of(x: Mapping[str, Any]) -> Tensor | None:
    """With -100 for padding. None unless `x` has a matrix of them."""
    if (tokens := _matrix(x.get(_TOKENS))) is None:
        return None
    mask = _matrix(x.get(mask_name(map(str, x)) or ""))
    is_real = mask != 0 if mask is not None and mask.shape == tokens.shape else True
    return np.where(is_real, tokens, np.int64(LEFT_OUT))


def _matrix(value: Any) -> Tensor | None:
    """None unless it has a number for each token. What else is wrong with it is for the inputs' checks to say."""
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    return array if array.ndim == 2 and array.dtype.kind in "biuf" else None

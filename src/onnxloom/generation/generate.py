"""`generate`: a loop over a stream."""

import itertools
import os
from collections.abc import Iterable, Iterator
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from onnxloom.errors import FeedError, OnnxLoomError, quoted
from onnxloom.generation.decoder import Decoder
from onnxloom.generation.folder import context_length, end_tokens, folder_of, model_in
from onnxloom.generation.sampling import Sampler
from onnxloom.graph.load import ModelSource
from onnxloom.runtime.session import InferenceSession


def generate(
    model: ModelSource | InferenceSession,
    ids: ArrayLike,
    max_new_tokens: int | None = 64,
    *,
    temperature: float = 0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop: int | Iterable[int] | None = None,
) -> Iterator[int]:
    """The tokens that a decoder writes after the sequence `ids`, each as soon as it is known.

    `model` is a session, a model or its folder. A `temperature` of 0 takes the likeliest token. Writing ends after
    `max_new_tokens`, or before a token of `stop`; None takes those from the configuration beside the model.
    Passing the model's context length raises FeedError.
    """
    prompt, sampler = _checked_prompt(ids), Sampler(temperature, top_k, top_p, seed)
    if max_new_tokens is not None and (not isinstance(max_new_tokens, Integral) or max_new_tokens < 0):
        raise OnnxLoomError(f"max_new_tokens must be an integer from 0 up, or None, not {max_new_tokens!r}.")
    ends = None if stop is None else _checked_stop(stop)
    if not isinstance(model, InferenceSession):
        model = InferenceSession(model_in(model) if isinstance(model, str | os.PathLike) else model)
    # The cache's path outlasts a change of directory, and a pickle.
    path = model._cache.model_path or model._model_path
    folder = folder_of(path) if path else None
    if ends is None:
        ends = frozenset(end_tokens(folder) if folder else ())
    decoder = Decoder(model)
    context = min(filter(None, (decoder.most_tokens, context_length(folder) if folder else None)), default=None)
    if context is not None and len(prompt) > context:
        raise FeedError(f"The prompt has {len(prompt):,} tokens, and the model's context length is {context:,}.")
    return _tokens(decoder, prompt, max_new_tokens, sampler, ends, context)


def _tokens(
    decoder: Decoder, prompt: list[int], most: int | None, sampler: Sampler, ends: frozenset[int], context: int | None
) -> Iterator[int]:
    unread = prompt
    for _ in itertools.count() if most is None else range(most):
        if len(decoder) == context:
            raise FeedError(
                f"The prompt's {len(prompt):,} tokens and those written have filled the model's context length,"
                f" which is {context:,}."
            )
        if (token := sampler.pick(decoder.logits_after(unread))) in ends:
            return
        yield token
        unread = [token]


def _checked_prompt(ids: ArrayLike) -> list[int]:
    if isinstance(ids, str):
        raise FeedError("generate takes token ids, not text. Encode the text with the model's tokenizer.")
    try:
        array = np.asarray(ids)
    except ValueError:
        raise FeedError("generate takes one sequence of token ids, not sequences of several lengths.") from None
    if not array.size:
        raise FeedError("The prompt needs at least one token.")
    if array.ndim not in (1, 2) or array.size != array.shape[-1] or array.dtype.kind not in "iu":
        raise FeedError(f"generate takes one sequence of integer token ids, not {array.dtype}{list(array.shape)}.")
    if array.min() < 0:
        raise FeedError(f"The prompt has the token id {array.min()}, and none can be negative.")
    return array.ravel().tolist()


def _checked_stop(stop: int | Iterable[int]) -> frozenset[int]:
    tokens = list(stop) if isinstance(stop, Iterable) else [stop]
    if not all(isinstance(token, Integral) for token in tokens):
        raise OnnxLoomError(f"stop takes token ids, not {quoted(stop)}.")
    return frozenset(map(int, tokens))

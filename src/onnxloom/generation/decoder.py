"""A session as a function from more tokens to the next one's logits."""

from collections.abc import Iterator, Sequence

import numpy as np

from onnxloom.errors import FeedError, ModelError, RunError, listed, quoted
from onnxloom.graph.model import MICROSOFT, Graph
from onnxloom.runtime.session import InferenceSession
from onnxloom.state.pairs import usual_pairs
from onnxloom.values import Tensor

_MADE = ("input_ids", "attention_mask", "position_ids", "use_cache_branch", "num_logits_to_keep")
# Which input is a table with a row for each position.
_POSITION_TABLES = {
    (MICROSOFT, "GroupQueryAttention"): 7,
    (MICROSOFT, "RotaryEmbedding"): 2,
    ("", "RotaryEmbedding"): 1,
}


class Decoder:
    """One sequence. A model with no past is given all of it at each step.

    `most_tokens` is what the model's own tables allow, if it has any.
    """

    def __init__(self, session: InferenceSession) -> None:
        pairs, outputs = usual_pairs(session._signature), session._output_names
        self._inputs = {arg.name: arg for arg in session.get_inputs() if arg.name not in pairs}
        if "input_ids" not in self._inputs or not self._inputs.keys() <= set(_MADE):
            raise ModelError(
                f"generate feeds a decoder 'input_ids', a mask, positions and its past, and this model takes"
                f" {listed(self._inputs)}. Use session.stream() to feed it yourself."
            )
        if "logits" not in outputs:
            raise ModelError(f"generate needs an output named 'logits', and this model has {listed(outputs)}.")
        self._stream, self._has_past = session._stream(pairs, last_only="logits"), bool(pairs)
        self._session = session
        self._tokens: list[int] = []
        self.most_tokens = min(_table_lengths(session._parsed.graph), default=None)
        self._quantized_rows = max(_quantized_table_lengths(session._parsed.graph), default=None)

    def __len__(self) -> int:
        return len(self._tokens)

    def logits_after(self, tokens: Sequence[int]) -> Tensor:
        if self._quantized_rows is not None and max(tokens) >= self._quantized_rows:
            self._check_vocabulary(max(tokens))
        held = len(self._tokens) if self._has_past else 0
        self._tokens += tokens
        total = len(self._tokens)
        made = {
            "input_ids": np.array([self._tokens[held:]], np.int64),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(held, total)[None],
            "use_cache_branch": np.array([held > 0]),
            "num_logits_to_keep": np.array(1),
        }
        if (positions := self._inputs.get("position_ids")) and len(positions.shape) == 3:
            # Text has the same position along each axis of a rotation that also serves images.
            axes = positions.shape[0] if isinstance(positions.shape[0], int) else 3
            made["position_ids"] = np.stack([made["position_ids"]] * axes)
        try:
            (logits,) = self._stream.run(["logits"], {name: made[name] for name in self._inputs})
        except RunError:
            self._check_vocabulary(max(tokens))
            raise
        if not logits.ndim or not logits.size:
            raise RunError(f"The output 'logits' has the shape {quoted(list(logits.shape))}, which holds no scores.")
        return logits.reshape(-1, logits.shape[-1])[-1]

    def _check_vocabulary(self, token: int) -> None:
        """Only for a token that the embedding may lack, since a model may read tokens that it never writes."""
        shape = next(arg.shape for arg in self._session.get_outputs() if arg.name == "logits")
        if shape and isinstance(size := shape[-1], int) and token >= size:
            raise FeedError(
                f"The prompt has the token id {token}, and the model's vocabulary has the ids 0 to {size - 1}."
                " Encode the text with the model's own tokenizer."
            )


def _table_lengths(graph: Graph) -> Iterator[int]:
    for node in graph.nodes:
        looks_up = node.is_op("Gather") and node.inputs[1] == "position_ids"
        place = 0 if looks_up else _POSITION_TABLES.get((node.domain, node.op_type), len(node.inputs))
        for name in node.inputs[place : place + 1]:
            if name in graph.initializers and len(shape := graph.initializers[name].shape) == 2:
                yield shape[0]


def _quantized_table_lengths(graph: Graph) -> Iterator[int]:
    """GatherBlockQuantized gives zeros for a row that it lacks, where Gather would fail."""
    for node in graph.nodes:
        if node.is_op("GatherBlockQuantized", domain=MICROSOFT) and (scales := node.inputs[2]) in graph.initializers:
            yield from graph.initializers[scales].shape[:1]

"""Which output of a model is the next value of which input."""

from collections.abc import Mapping

from onnxloom.errors import FeedError, listed, quoted
from onnxloom.executable.signature import Signature

# How exporters name a decoder's input, and then its output.
_NAMINGS = (("past_key_values", "present"), ("past", "present"))


def usual_pairs(signature: Signature) -> dict[str, str]:
    """Each past with its present."""
    outputs, pairs = {arg.name for arg in signature.outputs}, dict[str, str]()
    for name in signature.input_names:
        guesses = (name.replace(past, present, 1) for past, present in _NAMINGS if past in name)
        if output := next((guess for guess in guesses if guess in outputs), None):
            pairs[name] = output
    return pairs


def checked_pairs(signature: Signature, state: Mapping[str, str] | None) -> dict[str, str]:
    inputs, outputs = signature.input_names, [arg.name for arg in signature.outputs]
    if state is None:
        if pairs := usual_pairs(signature):
            return pairs
        raise FeedError(
            "No input named 'past...' has an output named 'present...', so give the state as {input: output}."
            f" The inputs are {listed(inputs)}, and the outputs {listed(outputs)}."
        )
    if not isinstance(state, Mapping):
        raise FeedError(f"The state is a dict from input names to output names, not a {type(state).__name__}.")
    for name, output in state.items():
        if name not in inputs:
            raise FeedError(f"The model has no input {quoted(name)}. Its inputs are {listed(inputs)}.")
        if output not in outputs:
            raise FeedError(f"The model has no output {quoted(output)}. Its outputs are {listed(outputs)}.")
    return dict(state)

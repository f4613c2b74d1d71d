"""Runs whose outputs take the place of inputs, as a cache's or an optimizer's next state does."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxloom.errors import FeedError, quoted
from onnxloom.executable.plan import Observer
from onnxloom.values import Value, type_of


class InPlaceProgram:
    """`donated` names for some of `outputs` the input whose array gets it. That array is then the result.

    Native code writes there directly where it can, and the rest is copied. A donated array must be writeable, and share
    memory with no other feed. If a run fails, the places that it would have changed may hold anything.
    """

    def __init__(self, program: Any, outputs: Sequence[str], donated: Mapping[str, str]) -> None:
        self._program = program
        self._pairs = [(position, name, donated[name]) for position, name in enumerate(outputs) if name in donated]

    def run(self, feeds: Mapping[str, Value], observer: Observer | None = None) -> list[Value]:
        # Native code would work on a copy of such an array, which no one gets back.
        copies = {name: feeds[name].copy() for _, _, name in self._pairs if not feeds[name].flags.c_contiguous}
        results = self._program.run({**feeds, **copies} if copies else feeds, observer)
        for position, output, name in self._pairs:
            place, result = feeds[name], results[position]
            if result is place:
                continue
            if type_of(result) != type_of(place):
                raise FeedError(
                    f"The output {quoted(output)} is {type_of(result)}, and its memory is for {type_of(place)}."
                )
            np.copyto(place, result)
            results[position] = place
        return results

"""The session of a model that was shipped as a wheel. It has nothing to fall back on.

If its first executable makes guesses, the general one follows.
"""

import ctypes
import json
import mmap
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from onnxloom.errors import FeedError, OnnxLoomError, RunError, listed, quoted
from onnxloom.executable import storage
from onnxloom.executable.feeds import checked_feeds
from onnxloom.executable.format import Executable
from onnxloom.executable.image import Functions
from onnxloom.executable.layout import Layout
from onnxloom.executable.load import Loaded, fits
from onnxloom.executable.plan import AssumptionError, BadIndexError, NodeLike
from onnxloom.executable.records import scored
from onnxloom.executable.results import owned
from onnxloom.executable.session import BaseSession, Request, thread_count
from onnxloom.executable.shortcut import Shortcut
from onnxloom.executable.signature import Input, Signature
from onnxloom.values import Tensor, Value

DESCRIPTION, WEIGHTS, LAYOUT = "model.bin", "weights.bin", "columns.json"


class InferenceSession(BaseSession):
    """The model, ready to run. One session serves several threads. `threads=None` uses the cores available."""

    def __init__(self, *, threads: int | None = None) -> None:
        signature, executables, self._layout, functions, weights = _opened()
        self._threads = threads
        self._loaded = [Loaded(executable, functions, [weights], thread_count(threads)) for executable in executables]
        self._begin(signature)

    def score(self, records: Any) -> Any:
        """For a list of dicts by column name, a dict of results for each. One dict gives one."""
        if isinstance(records, Mapping):
            return self.score([records])[0]
        return scored(self._layout, records, lambda feeds: self.run(None, feeds))

    def _new_program(self, request: Request) -> Any:
        if unknown := [name for name in request[0] if name not in self._output_names]:
            raise FeedError(f"The model has no output {listed(unknown)}. Its outputs are {listed(self._output_names)}.")
        return _ShippedProgram(self._loaded, self._signature.needed, [*map(self._output_names.index, request[0])])

    def __getstate__(self) -> dict[str, Any]:
        return {"threads": self._threads}

    def __setstate__(self, state: dict[str, Any]) -> None:
        InferenceSession.__init__(self, threads=state["threads"])


class _ShippedProgram:
    def __init__(self, loaded: Sequence[Loaded], inputs: Sequence[Input], positions: Sequence[int]) -> None:
        self._inputs = inputs
        self._plans = [(own.executable, own.plan(positions)) for own in loaded]
        executable, plan = self._plans[0]
        self._shortcut = Shortcut(executable, plan, [info.name for info in inputs])

    def run(self, feeds: Mapping[str, Value]) -> list[Value]:
        if (results := self._shortcut.run(feeds)) is not None:
            return results
        inputs = checked_feeds(self._inputs, feeds)
        for number, (executable, plan) in enumerate(self._plans):
            is_last = number == len(self._plans) - 1
            if not fits(executable.variant, inputs):
                if is_last:
                    raise FeedError(f"Sizes of one name must be equal. The model takes {self._wanted(inputs)}.")
                continue
            if number == 0:
                self._shortcut.note(inputs)
            try:
                return owned(plan.run(inputs), inputs)
            except BadIndexError as error:
                node = blamed(error.nodes)
                raise RunError(index_failure(node), node=node.name, operator=node.op_type) from None
            except AssumptionError as error:
                if is_last or not error.may_be_guess:
                    raise RunError(f"The model cannot run, because {error}. It takes {self._wanted(inputs)}.") from None
        raise AssertionError

    def _wanted(self, inputs: Sequence[Value]) -> str:
        triples = zip(self._inputs, self._plans[-1][0].variant, inputs, strict=True)
        texts = (f"{quoted(i.name)} as {shape_text(v[1])} and got {list(x.shape)}" for i, v, x in triples if v)
        return "; ".join(texts)[:2000]


def shape_text(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def blamed(nodes: Sequence[NodeLike]) -> NodeLike:
    """Which of the nodes of one kernel found a fault in its data."""
    suspects = (node for node in nodes if node.op_type.startswith(("Gather", "Scatter", "OneHotEncoder")))
    return next(suspects, nodes[0])


def index_failure(node: NodeLike) -> str:
    causes = {"OneHotEncoder": "a category is unknown"} | dict.fromkeys(("Div", "Mod"), "an integer is divided by zero")
    cause = causes.get(node.op_type, "an index or size is out of range")
    return f"{node} failed: {cause}."


@cache
def _opened() -> tuple[Signature, Sequence[Executable], Layout, Functions, Tensor]:
    folder = Path(__file__).parents[2]
    signature, executables, library_name = storage.loads((folder / DESCRIPTION).read_bytes())
    target = executables[0].target
    try:
        library = ctypes.CDLL(str(folder / library_name))
    except OSError as error:
        raise OnnxLoomError(f"The model was compiled for {target}, and does not load: {error}") from None
    library.onnxloom_missing_feature.restype = ctypes.c_char_p
    library.onnxloom_function.restype = ctypes.c_void_p
    if missing := library.onnxloom_missing_feature():
        raise OnnxLoomError(
            f"The model was compiled for {target}, and this processor lacks {missing.decode()}. "
            "Compile it for a lower level."
        )
    with (folder / WEIGHTS).open("rb") as file:
        weights = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.read(1) else b""
    functions = Functions(list(takewhile(bool, map(library.onnxloom_function, count()))), library)
    layout = json.loads((folder / LAYOUT).read_bytes())
    return signature, executables, layout, functions, np.frombuffer(weights, np.uint8)

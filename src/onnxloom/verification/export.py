"""The exported model, ready to give any of its values for some rows."""

import copy
from collections.abc import Sequence
from functools import cached_property

from onnxloom.graph.load import ModelSource
from onnxloom.graph.model import Model, ValueInfo
from onnxloom.runtime.session import InferenceSession
from onnxloom.tables.columns.matching import Request
from onnxloom.tables.feeds import required_inputs
from onnxloom.tables.scorer import Scorer
from onnxloom.tables.sessions import Scorable, array_session, parts_of, session_like
from onnxloom.values import Tensor
from onnxloom.verification.data import Data

# These read nothing of a value but its size.
_SIZES = ("Shape", "Size")


class Export:
    def __init__(self, session: InferenceSession) -> None:
        self.session, self.model = session, parts_of(session).model
        self.graph = self.model.graph
        self.inputs = Request.of(required_inputs(self.model), None, None).inputs

    @classmethod
    def of(cls, model: Scorable) -> "Export":
        return cls(array_session(model))

    def fed_as(self, inputs: Sequence[ValueInfo]) -> "Export":
        """The same model, with other columns for its inputs."""
        other = copy.copy(self)
        other.inputs = tuple(inputs)
        return other

    def altered(self, model: ModelSource | Model, briefly: bool = False) -> "Export":
        """Another model on the same engine, or on NumPy for a run or two that would not repay its compilation."""
        return Export(session_like(self.session, model, "numpy" if briefly else None))

    @cached_property
    def _for_inner_values(self) -> InferenceSession:
        return session_like(self.session, self.model, "numpy")

    def run(self, names: Sequence[str], data: Data) -> dict[str, Tensor]:
        """Each value as a matrix."""
        session = self.session if set(names) <= set(self.graph.output_names) else self._for_inner_values
        where = "row {} (counting from 0)".format
        return Scorer(session, outputs=names).run_placing_faults(data.feeds(self.inputs), len(data), where)

    @cached_property
    def _narrows(self) -> dict[str, tuple[str, ...]]:
        found: dict[str, tuple[str, ...]] = {info.name: (info.name,) for info in self.inputs}
        for node in self.graph.nodes:
            if (paths := [found[name] for name in node.reads if name in found]) and not node.is_op(*_SIZES):
                shared = set(paths[0]).intersection(*paths[1:])
                common = tuple(name for name in paths[0] if name in shared)
                found |= {name: (*common, name) for name in node.outputs if name}
        return found

    def narrows(self, output: str) -> tuple[str, ...]:
        """The values, in order, through each of which passes all that `output` knows of the inputs."""
        return self._narrows.get(output, ())[:-1]

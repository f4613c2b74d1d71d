"""The exported model, ready to give any of its values for some rows."""

from collections.abc import Sequence
from functools import cached_property

from onnxloom.graph.load import ModelSource, load_model
from onnxloom.graph.model import Model, ValueInfo
from onnxloom.runtime.session import InferenceSession
from onnxloom.tables.columns.matching import Request
from onnxloom.tables.feeds import required_inputs
from onnxloom.tables.scorer import Scorer
from onnxloom.tables.sessions import Scorable, array_session, parts_of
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

    @classmethod
    def for_trials(cls, model: ModelSource | Model) -> "Export":
        """For a few runs with differing outputs, which would not repay their compilation."""
        return cls(InferenceSession(load_model(model), engine="numpy", zipmap=False))

    def run(self, names: Sequence[str], data: Data, inputs: Sequence[ValueInfo] | None = None) -> dict[str, Tensor]:
        """Each value as a matrix. `inputs` stand in for the model's, to feed it other columns."""
        scorer = Scorer(self.session, outputs=names)
        return scorer.run_placing_faults(
            data.feeds(inputs or self.inputs), len(data), "row {} (counting from 0)".format
        )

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

"""Explains a file that fails on every row because its exporter left columns out."""

from collections.abc import Sequence
from typing import NamedTuple

from onnxloom.converting.estimator import Step, parts_within
from onnxloom.errors import OnnxLoomError
from onnxloom.verification.data import Data
from onnxloom.verification.explanations import TEXTS
from onnxloom.verification.export import Export


class Breakage(NamedTuple):
    step: str
    text: str


def find_breakage(error: OnnxLoomError, export: Export, steps: Sequence[Step], sample: Data) -> Breakage | None:
    """Confirmed if the failing node's input is narrower than some step's by the number of an imputer's indicators."""
    parts = [(step, part) for step in steps for part in parts_within(step.estimator)]
    added = [(step, part) for step, part in parts if len(getattr(getattr(part, "indicator_", None), "features_", ()))]
    node = next(
        (node for node in export.graph.nodes if node.name == error.node and node.op_type == error.operator), None
    )
    if not added or node is None:
        return None
    width = export.run([node.inputs[0]], sample)[node.inputs[0]].shape[1]
    counts = [len(part.indicator_.features_) for _, part in added]
    wanted = {getattr(part, "n_features_in_", None) for _, part in parts}
    if wanted.isdisjoint(width + count for count in (*counts, sum(counts))):
        return None
    step, imputer = added[0]
    name = str(step) if imputer is step.estimator else f"{type(imputer).__name__} in {step}"
    return Breakage(name, TEXTS["indicator"].format(error=error))

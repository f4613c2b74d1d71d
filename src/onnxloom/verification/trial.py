"""The estimator and its export, side by side on some rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxloom.converting.estimator import Step, call
from onnxloom.errors import OnnxLoomError, RunError
from onnxloom.tables.columns.stored import stored_columns
from onnxloom.values import Tensor
from onnxloom.verification.answers import Answers, Pairing, pair, refusal, unpaired
from onnxloom.verification.breakage import Breakage, find_breakage
from onnxloom.verification.data import Data
from onnxloom.verification.export import Export
from onnxloom.verification.tolerance import with_tolerance

# Rows enough to tell which value or method is which.
SAMPLE_ROWS = 200


@dataclass(frozen=True)
class Trial:
    """`want` is what the estimator answers, and `got` what the file does. With a `breakage` that is nothing."""

    export: Export
    steps: Sequence[Step]
    data: Data
    pairing: Pairing
    breakage: Breakage | None = None

    @classmethod
    def begin(
        cls, export: Export, steps: Sequence[Step], data: Data, atol: float | None, rtol: float | None
    ) -> "Trial":
        sample = data.take(spread(len(data)))
        try:
            features = _through(steps[:-1], sample.for_estimator())[-1]
        except Exception as error:
            raise refusal(error) from error
        values, breakage = dict[str, Tensor](), None
        for name in export.graph.output_names:
            try:
                values |= export.run([name], sample)
            except OnnxLoomError as error:
                # An output with no row for each row of data is passed over. Any other fault is the whole table's too,
                # where the row has its true number.
                if breakage := find_breakage(error, export, steps, sample):
                    break
                if error.operator or not isinstance(error, RunError):
                    export.run([name], data)
                    raise
        if not values and not breakage:
            raise OnnxLoomError("No output of the model has a row for each row of data, so none can be compared.")
        last = steps[-1].estimator
        pairing = unpaired(export.graph.output_names[-1], last, features) if breakage else pair(values, last, features)
        untuned = cls(export, steps, data, pairing, breakage)
        try:
            want = untuned.want
        except Exception as error:
            raise refusal(error) from error
        trial = replace(untuned, pairing=with_tolerance(untuned.pairing, want.scores, atol, rtol))
        # The estimator need not run again.
        vars(trial).update(stages=untuned.stages, want=want)
        return trial

    @cached_property
    def stages(self) -> list[Any]:
        """What each step of the estimator gets."""
        return _through(self.steps[:-1], self.data.for_estimator())

    @cached_property
    def want(self) -> Answers:
        return self.pairing.of_estimator(self.steps[-1].estimator, self.stages[-1])

    @cached_property
    def got(self) -> Answers:
        if self.breakage:
            return self.want._replace(scores=np.full(self.want.scores.shape, np.nan))
        return self.pairing.of_file(self.export.run(self.pairing.outputs, self.data))

    @cached_property
    def differing(self) -> Tensor:
        return np.flatnonzero(self.pairing.differ(self.got, self.want))

    @property
    def lacks_columns(self) -> bool:
        """Whether the estimator knows of its columns what the file does not."""
        return bool(self.data.stored(self.export.inputs)) and not stored_columns(self.export.inputs[0])

    def resumed(self, step: int, features: Any) -> Answers:
        """The estimator's answers if the step of that number got `features`."""
        return self.pairing.of_estimator(self.steps[-1].estimator, _through(self.steps[step:-1], features)[-1])


def spread(count: int) -> Tensor:
    return np.unique(np.linspace(0, count - 1, SAMPLE_ROWS).astype(np.int64))


def _through(steps: Sequence[Step], features: Any) -> list[Any]:
    stages = [features]
    for step in steps:
        stages.append(call(step.estimator, "transform", stages[-1]))
    return stages

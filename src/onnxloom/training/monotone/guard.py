"""Ties the columns of X to the forests of a model: to constrain a fit, or to check one."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from onnxloom.graph.model import Model
from onnxloom.passes.zipmap import strip_zipmaps
from onnxloom.tables.batches import count_rows
from onnxloom.training.data.rows import ColumnNames, Rows, spread_rows
from onnxloom.training.data.runner import BatchRunner
from onnxloom.training.errors import MonotonicityWarning, TrainingError
from onnxloom.training.loss.arithmetic import OPSETS
from onnxloom.training.loss.trees import LEAF_ATTRIBUTES, Projection
from onnxloom.training.model.storage import lift
from onnxloom.training.monotone.columns import Column, chosen_columns, columns_of, features_moved
from onnxloom.training.monotone.forests import MonotoneForest, forests_behind, trained_forests
from onnxloom.training.monotone.projection import order_projection
from onnxloom.training.settings import Monotone
from onnxloom.values import Tensor

_CHECKED_ROWS = 500
_MOST_CHECKED_FEATURES = 32
_MOST_NAMED = 4
# Each column is tried on its own, which for an image or the like would cost more than the fit.
_MOST_TRIED_COLUMNS = 2048


class MonotoneGuard:
    """`chosen` names the trained weights of `model`."""

    def __init__(self, model: Model, chosen: Collection[str], scores: str) -> None:
        self._model, self._chosen, self._scores = model, chosen, scores
        self._fronts: dict[str, BatchRunner] = {}
        # These go the way that was asked for, whichever way they went before.
        self._constrained: set[int] = set()
        # Whether the model as it was given is as monotone as was asked for.
        self.original_complies = True

    def kept(self, recorded: Sequence[int] | None) -> dict[str, Projection]:
        """Projections that keep what the file records, or without a record all that the trees are seen to follow."""
        if not self._has_leaves or (recorded is not None and not any(recorded)):
            return {}
        model, homes = self._lifted
        found = {}
        for forest in trained_forests(model.graph, homes):
            signs = np.array([*(recorded or ()), *[0] * forest.table.width][: forest.table.width])
            # A record that the trees do not follow is of other trees, or of features in another order.
            is_recorded = recorded is not None and forest.follows(signs)
            # What cannot be constrained, such as probabilities of many classes, was not trained under constraints.
            with suppress(TrainingError):
                signs = signs if is_recorded else forest.directions
                if forest.weight and signs.any() and (projection := order_projection(forest, signs)):
                    found[forest.weight] = projection
        return found

    def projections(self, monotone: Monotone, rows: Rows, names: ColumnNames) -> dict[str, Projection]:
        """By the name of the weight."""
        columns = columns_of(rows, names)
        wanted = self._had(columns, rows) if isinstance(monotone, str) else chosen_columns(monotone, columns)
        self._constrained = {column.number for column in wanted}
        if not wanted:
            return {}
        directions = {forest: np.zeros(forest.table.width, int) for forest in self._forests}
        for column, direction in wanted.items():
            self._constrain(column, direction, rows, directions)
        found = {}
        self.original_complies = all(forest.follows(signs) for forest, signs in directions.items())
        for forest, signs in directions.items():
            if forest.weight is None and (forest.directions != signs)[signs != 0].any():
                raise TrainingError(f"The {forest.node} is not monotone as asked, and its leaves are not trained.")
            if forest.weight and (projection := order_projection(forest, signs)):
                found[forest.weight] = projection
        return found

    def check(self, weights: Mapping[str, Tensor], rows: Rows, names: ColumnNames) -> MonotonicityWarning | None:
        """What the forests had and, with these weights, have lost for some of `rows`."""
        if not self._has_leaves:
            return None
        sample = spread_rows(rows, min(_CHECKED_ROWS, count_rows(rows)))
        try:
            lost = [found for forest in self._forests for found in self._lost(forest, weights, sample, names)]
        except TrainingError:
            # Where `monotone` would be refused, nothing is known to have been monotone.
            return None
        lost = [found for found in lost if found[1].number not in self._constrained]
        if not lost:
            return None
        lost.sort(key=lambda found: -found[0])
        parts = [
            f"{'fell' if direction > 0 else 'rose'} as {column} grew, and now does for {count} of {count_rows(sample)}"
            " rows"
            for count, column, direction in lost[:_MOST_NAMED]
        ]
        more = f" So it is with {len(lost) - _MOST_NAMED} more columns." if len(lost) > _MOST_NAMED else ""
        return MonotonicityWarning(
            f"The fit has lost monotonicity. The forest's score never {'; it never '.join(parts)}.{more} "
            "To keep it, fit again with monotone='keep' (--monotone keep)."
        )

    @property
    def _has_leaves(self) -> bool:
        return any(key in name for name in self._chosen for key in LEAF_ATTRIBUTES)

    @cached_property
    def _lifted(self) -> tuple[Model, dict[str, str]]:
        return lift(self._model, self._chosen)

    @cached_property
    def _forests(self) -> list[MonotoneForest]:
        model, homes = self._lifted
        return forests_behind(strip_zipmaps(model.graph, OPSETS[""]), self._scores, homes)

    def _front(self, forest: MonotoneForest) -> BatchRunner | None:
        model, source = self._lifted[0], forest.node.inputs[0]
        if source not in model.graph.input_names and source not in self._fronts:
            self._fronts[source] = BatchRunner(model, [source], "numpy")
        return self._fronts.get(source)

    def _moved(self, forest: MonotoneForest, column: Column, rows: Rows) -> dict[int, int] | None:
        """As `features_moved`, for the features that the forest tests."""
        if rows[column.input].dtype.hasobject:
            return None
        moved = features_moved(self._front(forest), forest.node.inputs[0], column, rows)
        counts = forest.regions.split_counts
        return moved and {feature: sign for feature, sign in moved.items() if feature < counts.size and counts[feature]}

    def _constrain(
        self, column: Column, direction: int, rows: Rows, directions: Mapping[MonotoneForest, Tensor]
    ) -> None:
        for forest, signs in directions.items():
            moved = self._moved(forest, column, rows)
            if moved is None or forest.regions.categorical[list(moved)].any():
                raise TrainingError(
                    f"The model cannot be kept monotone in {column}: it takes the values as categories, "
                    "or makes a feature of them that both rises and falls."
                )
            for feature, sign in moved.items():
                if signs[feature] == -sign * direction:
                    raise TrainingError(
                        f"The model cannot be kept monotone in {column}: another column of monotone moves feature "
                        f"{feature} of the {forest.node} too, and asks for the other direction."
                    )
                signs[feature] = sign * direction

    def _had(self, columns: Sequence[Column], rows: Rows) -> dict[Column, int]:
        had = {}
        for column in columns if any(forest.directions.any() for forest in self._forests) else ():
            if direction := self._direction(column, rows):
                had[column] = direction
        if not had:
            raise TrainingError("monotone='keep' has nothing to keep: there is no column that every tree follows.")
        return had

    def _direction(self, column: Column, rows: Rows) -> int:
        found = set()
        for forest in self._forests:
            if (moved := self._moved(forest, column, rows)) is None:
                return 0
            found |= {sign * int(forest.directions[feature]) for feature, sign in moved.items()}
        return found.pop() if len(found) == 1 else 0

    def _lost(
        self, forest: MonotoneForest, weights: Mapping[str, Tensor], rows: Rows, names: ColumnNames
    ) -> Iterator[tuple[int, Column, int]]:
        if forest.weight is None or not forest.directions.any():
            return
        front, features = self._front(forest), np.flatnonzero(forest.directions)
        x = (front.run(rows)[0] if front else rows[forest.node.inputs[0]]).reshape(count_rows(rows), -1)
        busiest = features[np.argsort(-forest.regions.split_counts[features], kind="stable")][:_MOST_CHECKED_FEATURES]
        counts = {f: forest.rows_against(x, f, forest.directions[f], weights[forest.weight]) for f in busiest.tolist()}
        columns = columns_of(rows, names) if any(counts.values()) else []
        for column in columns[: _MOST_TRIED_COLUMNS if front else None]:
            moved = [*(self._moved(forest, column, rows) or ())]
            # A column that moves several features may be monotone though one of them is not.
            if len(moved) == 1 and counts.get(moved[0]) and (direction := self._direction(column, rows)):
                yield counts[moved[0]], column, direction

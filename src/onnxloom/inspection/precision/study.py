"""Finds the rows whose result depends on float32 rounding, from the model and its feeds alone.

The model runs as it is, in float64, and in float64 with its rounded numbers moved within their rounding. Forests
keep the float32 run's input throughout, and are judged apart: a split counts if the row lies within reach of its
threshold, and moving the value across changes an output.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from onnxloom.errors import ModelError, OnnxLoomError
from onnxloom.executable.feeds import checked_feed
from onnxloom.forests.table import Mode, TreeTable
from onnxloom.graph.builder import Names
from onnxloom.graph.load import ModelSource
from onnxloom.graph.model import Model, Node, ValueInfo
from onnxloom.inspection.feeding import ColumnOptions, fed, is_frame, with_index
from onnxloom.inspection.precision.close_splits import Features, Route, Routes
from onnxloom.inspection.precision.feature_names import FeatureNames
from onnxloom.inspection.precision.report import Finding, GrowthFinding, PrecisionReport, SplitFinding
from onnxloom.inspection.precision.rounding import wide_runs
from onnxloom.inspection.precision.row_errors import row_errors, row_of
from onnxloom.inspection.scopes import first_output, node_label
from onnxloom.inspection.views.trees import SIGNS, forests_in, table_of
from onnxloom.inspection.views.view import is_forest
from onnxloom.opset.prepare import prepare_model
from onnxloom.opset.randomness import RANDOM_OPERATORS
from onnxloom.opset.schemas import newest_opsets
from onnxloom.passes.editing import widened
from onnxloom.passes.prune import prune
from onnxloom.passes.zipmap import strip_zipmaps
from onnxloom.reports import Place
from onnxloom.runtime.session import InferenceSession
from onnxloom.tables.batches import count_rows
from onnxloom.values import Tensor, TensorType, Value

_ONE_ROUNDING = 2.0**-24


def check_precision(
    model: ModelSource | Model,
    feeds: Mapping[str, Value] | Any,
    *,
    tolerance: float = 1e-4,
    keep: str | Iterable[object] | None = (),
    columns: str | Iterable[object] | None = None,
) -> PrecisionReport:
    """The rows whose result float32 rounding changes, each with its cause. Feed float64 data if you have it.

    A row counts if it could take another side of a tree's split and get another result, or if rounding moves an
    output by more than `tolerance` of its size. A data frame is read as `score` reads it, and its `keep` columns and
    pandas index name the rows in the report.
    """
    if not tolerance >= 0:
        raise OnnxLoomError(f"The tolerance must be zero or more, not {tolerance}.")
    prepared = prepare_model(model)
    graph = prune(strip_zipmaps(prepared.graph, prepared.opsets.get("", newest_opsets()[""])))
    for node in (node for inner in graph.walk() for node in inner.nodes if node.is_op(*RANDOM_OPERATORS)):
        raise ModelError(f"The {node} draws random numbers, which hide what rounding does. Extract a part without it.")
    # Read for float64 inputs, a frame keeps the digits that float32 would lose.
    given = fed(widened(prepared) if is_frame(feeds) else prepared, feeds, ColumnOptions(keep, columns))
    kept = with_index(given.kept, feeds) if is_frame(feeds) else given.kept
    study = _PrecisionStudy(replace(prepared, graph=graph), given.feeds, given.names)
    findings = [*study.split_findings(), *study.growth_findings(tolerance)] if study.n_rows else []
    return PrecisionReport(sorted(findings, key=lambda finding: finding.row), study.n_rows, tolerance, kept)


class _PrecisionStudy:
    def __init__(self, model: Model, feeds: Mapping[str, Value], columns: Mapping[str, Sequence[str]]) -> None:
        self._model, self._feeds, self._columns, graph = model, feeds, columns, model.graph
        self._outputs = list(dict.fromkeys(graph.output_names))
        self._session = InferenceSession(model, engine="numpy")
        read = list(dict.fromkeys(node.inputs[0] for node in graph.nodes if is_forest(node)))
        self._actual = self._run([*self._outputs, *read])
        self._forest_inputs = [name for name in read if self._actual[name].dtype.kind == "f"]
        names = Names(graph)
        self._stand_ins = {name: names.fresh(f"{name}_as_fed") for name in self._forest_inputs}
        inputs = (info for info in graph.inputs if info.name in feeds)
        self.n_rows = count_rows({info.name: checked_feed(info, feeds[info.name]) for info in inputs})

    def _run(self, names: Sequence[str]) -> dict[str, Value]:
        return dict(zip(names, self._session.run(names, self._feeds), strict=True))

    def _with_stand_ins(self, names: Sequence[str]) -> Model:
        """The model with a new input for each of `names`, which its forests read instead."""
        graph, chosen = self._model.graph, {name: self._stand_ins[name] for name in names}
        nodes = tuple(
            replace(node, inputs=(chosen[node.inputs[0]],)) if is_forest(node) and node.inputs[0] in chosen else node
            for node in graph.nodes
        )
        added = (
            ValueInfo(chosen[name], TensorType(self._actual[name].dtype, self._actual[name].shape)) for name in names
        )
        return replace(self._model, graph=replace(graph, nodes=nodes, inputs=(*graph.inputs, *added)))

    def _wide_runs(self, names: Sequence[str]) -> Iterator[dict[str, Value]]:
        model = widened(self._with_stand_ins(self._forest_inputs))
        inputs = (info for info in model.graph.inputs if info.name in self._feeds)
        feeds = {info.name: checked_feed(info, self._feeds[info.name]) for info in inputs}
        fixed = {stand_in: self._actual[name] for name, stand_in in self._stand_ins.items()}
        return (dict(zip(names, values, strict=True)) for values in wide_runs(model, names, feeds, fixed))

    @cached_property
    def _trials(self) -> tuple[dict[str, Value], dict[str, Tensor], dict[str, Tensor]]:
        """The float64 values, each output's error by row, and how far each forest's input moves between trials."""
        runs = self._wide_runs(list(self._actual))
        wide = next(runs)
        errors = {name: row_errors(self._actual[name], wide[name], self.n_rows) for name in self._outputs}
        spreads = {name: np.zeros(self._actual[name].shape) for name in self._forest_inputs}
        for trial in runs:
            for name in errors:
                errors[name] = np.maximum(errors[name], row_errors(trial[name], wide[name], self.n_rows))
            for name in spreads:
                if trial[name].shape == wide[name].shape == spreads[name].shape:
                    with np.errstate(invalid="ignore"):
                        spreads[name] = np.fmax(spreads[name], np.abs(trial[name] - wide[name]))
        return wide, errors, spreads

    def split_findings(self) -> Iterator[Finding]:
        wide, _, spreads = self._trials
        for name in self._forest_inputs:
            actual = self._actual[name]
            exact = wide[name] if wide[name].shape == actual.shape else actual
            features = Features(*map(np.atleast_2d, (actual, exact, spreads[name])))
            yield from self._tried(name, features)

    @cached_property
    def _tables(self) -> dict[Node, TreeTable]:
        return {node: table_of(node) for node in forests_in(self._model.graph)}

    @cached_property
    def _feature_names(self) -> FeatureNames:
        graph = self._model.graph
        names = [*(name for name in graph.input_names if name in self._feeds), *graph.producers]
        return FeatureNames(self._model, self._run(names), self._columns)

    @cached_property
    def _first_trees(self) -> dict[Node, int]:
        counts = [table.roots.size for table in self._tables.values()]
        return dict(zip(self._tables, np.cumsum([0, *counts]).tolist(), strict=False))

    def _tried(self, name: str, features: Features) -> Iterator[Finding]:
        """Takes each row across one close split at a time, and keeps the splits where an output follows."""
        forests = [node for node in self._model.graph.nodes if is_forest(node) and node.inputs[0] == name]
        routes = Routes({node: self._tables[node] for node in forests}, features)
        session, shape = None, self._actual[name].shape
        for x, taken in routes:
            session = session or InferenceSession(self._with_stand_ins([name]), engine="numpy")
            results = session.run(self._outputs, {**self._feeds, self._stand_ins[name]: x.reshape(shape)})
            other = dict(zip(self._outputs, results, strict=True))
            changes = {output: row_errors(other[output], self._actual[output], self.n_rows) for output in other}
            for route in taken:
                # A forest may see several lines for each row of the feeds.
                row = route[-1].row * self.n_rows // len(x)
                if output := next((output for output in changes if changes[output][row] > 0), None):
                    yield self._split_finding(route, features, row, output, other[output])

    def _split_finding(self, route: Route, features: Features, row: int, output: str, other: Value) -> SplitFinding:
        *earlier, split = route
        node = split.node
        table = self._tables[node]
        return SplitFinding(
            row=row,
            node=node_label(node),
            operator=node.op_type,
            output=output,
            prediction=row_of(self._actual[output], self.n_rows, row),
            other_prediction=row_of(other, self.n_rows, row),
            place=Place(first_output(node), (), int(table.tree[split.branch]), split.branch),
            tree=self._first_trees[node] + int(table.tree[split.branch]),
            split=split.branch,
            after=tuple(crossed.branch for crossed in earlier),
            feature=split.feature,
            column=self._feature_names.of(node.inputs[0], split.feature),
            comparison=SIGNS[Mode(table.mode[split.branch])],
            threshold=float(table.threshold[split.branch]),
            value=float(features.actual[split.row, split.feature]),
            float64_value=float(features.wide[split.row, split.feature]),
        )

    def growth_findings(self, tolerance: float) -> Iterator[Finding]:
        _, errors, _ = self._trials
        explained = np.zeros(self.n_rows, bool)
        for output in self._outputs:
            rows = np.flatnonzero((errors[output] > tolerance) & ~explained)
            explained[rows] = True
            if rows.size:
                yield from self._explained(output, rows)

    def _explained(self, output: str, rows: Tensor) -> Iterator[Finding]:
        """For each row, the node before `output` whose result is the most times less exact than its inputs."""
        errors, others = self._all_errors
        nodes = prune(replace(self._model.graph, outputs=(ValueInfo(output),))).nodes
        written = [(node, name) for node in nodes for name in node.outputs if name]
        if not written:
            return
        floor = np.full(rows.size, _ONE_ROUNDING)
        before = [np.max([floor, *(errors[n][rows] for n in node.reads if n in errors)], axis=0) for node, _ in written]
        growth = [errors[name][rows] / error for (_, name), error in zip(written, before, strict=True)]
        for place, (row, worst) in enumerate(zip(rows.tolist(), np.argmax(growth, axis=0).tolist(), strict=True)):
            node, name = written[worst]
            yield GrowthFinding(
                row=row,
                node=node_label(node),
                operator=node.op_type,
                output=output,
                prediction=row_of(self._actual[output], self.n_rows, row),
                other_prediction=row_of(self._farthest(output, others, row), self.n_rows, row),
                place=Place(name),
                name=name,
                error_before=float(before[worst][place]),
                error_after=float(errors[name][row]),
            )

    def _farthest(self, output: str, others: Mapping[str, list[tuple[Value, Tensor]]], row: int) -> Value:
        return max(others[output], key=lambda other: other[1][row])[0]

    @cached_property
    def _all_errors(self) -> tuple[dict[str, Tensor], dict[str, list[tuple[Value, Tensor]]]]:
        """Every value's error by row; and each output in every float64 run, with its distance from the model's."""
        names = list(dict.fromkeys((*self._model.graph.producers, *self._outputs)))
        runs = self._wide_runs(names)
        wide = next(runs)
        # A row that cancels is small beside the others, and its error counts against its own size.
        error_of = partial(row_errors, n_rows=self.n_rows, alone=True)
        errors = {name: error_of(value, wide[name]) for name, value in self._run(names).items()}
        values = {name: [wide[name]] for name in self._outputs}
        for trial in runs:
            for name in names:
                errors[name] = np.maximum(errors[name], error_of(trial[name], wide[name]))
            for name in values:
                values[name].append(trial[name])
        return errors, {
            name: [(value, row_errors(value, self._actual[name], self.n_rows)) for value in tried]
            for name, tried in values.items()
        }

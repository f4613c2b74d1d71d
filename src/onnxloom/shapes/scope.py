"""One pass over a graph: each node's rule in turn, with the constraints collected but not yet solved."""

from __future__ import annotations

import re
from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from onnxloom.dims import Dim, ShapeConstraint, Size, TooComplexError, abbreviating, symbol
from onnxloom.dims.bounds import ANY_SIZE, Interval
from onnxloom.dims.dim import MAX_WEIGHT, let_depth, terms_of
from onnxloom.errors import ShapeError, printable, quoted
from onnxloom.graph.model import Graph, Node, SparseTensor
from onnxloom.opset.binding import keywords_for
from onnxloom.opset.functions import has_schema_body, schema_body
from onnxloom.opset.schemas import schema_of
from onnxloom.opset.subgraphs import check_subgraphs
from onnxloom.shapes.context import Context
from onnxloom.shapes.folding import with_contents
from onnxloom.shapes.registry import Rule, Rules, rule
from onnxloom.shapes.result import UNKNOWN, OnnxKind, ShapeResult, UndecidedError
from onnxloom.shapes.signature import outputs_by_schema

_LARGEST_SIZE = 2**63 - 1
_HIGHEST_RANK = 64
_DEEPEST_CONTAINER = 8
_NOTHING_KNOWN = ShapeResult()


class ShapeNote(NamedTuple):
    """Something for the user to know. `kind` is "unknown operator", "conflict" or "failure"."""

    kind: str
    message: str


@dataclass
class Walk:
    """What the scopes of one inference share. `made` holds the symbols that it invented, in order."""

    rules: Rules = field(default_factory=dict)
    taken: set[str] = field(default_factory=set)
    made: dict[str, int] = field(default_factory=dict)
    notes: dict[ShapeNote, None] = field(default_factory=dict)
    bodies: dict[Graph, Scope] = field(default_factory=dict)
    # Some size or rank was left unknown that more knowledge of the inputs might settle.
    undecided: bool = False
    # The compiler takes long formulas abbreviated. It names symbols after a node's output, not its operator, so that
    # separate walks cannot clash.
    for_compiler: bool = False
    _counts: Counter[str] = field(default_factory=Counter)

    def copy(self) -> Walk:
        return replace(self, made={**self.made}, notes={**self.notes}, bodies={**self.bodies}, _counts=+self._counts)

    def new_symbol(self, node: Node) -> Dim:
        if self.for_compiler:
            stem = next(filter(None, node.outputs), "") + "#"
        else:
            stem = re.sub(r"\W", "_", node.op_type[:40].lower(), flags=re.ASCII) + "_"
        while (name := f"{stem}{self._counts[stem]}") in self.taken or name in self.made:
            self._counts[stem] += 1
        self.made[name], self.undecided = len(self.made), True
        return symbol(name)


class Scope:
    """The results of one graph. A node that fails leaves its outputs unknown, and its error in `failures`."""

    def __init__(self, walk: Walk, parent: Scope | None = None, caller: Node | None = None) -> None:
        self.walk = walk
        # The operator whose function body this is: it answers for the body's constraints.
        self.caller: Node | None = (parent and parent.caller) or caller
        self.loop_depth: int = parent.loop_depth if parent else 0
        self.results: dict[str, ShapeResult] = {}
        self.outputs: list[ShapeResult] = []
        self.constraints: dict[ShapeConstraint, None] = {}
        self.failures: list[ShapeError] = []
        # For formulas f, the least c for which f + c is known not to be negative.
        self.least_shifts: MutableMapping[Size, int] = ChainMap({}, parent.least_shifts) if parent else {}
        # The least value of symbols that earlier nodes have bounded.
        self.ranges: MutableMapping[str, Interval] = ChainMap({}, parent.ranges) if parent else {}
        self._producers: Mapping[str, Node] = {}

    def run(self, graph: Graph, known: Mapping[str, ShapeResult]) -> Scope:
        self._producers = graph.producers
        for name, tensor in graph.initializers.items():
            sparse = isinstance(tensor, SparseTensor)
            stored = ShapeResult.tensor(tensor.dtype, tensor.shape, sparse=sparse)
            self.results[name] = (
                replace(stored, array=graph.constant(name)) if stored.is_small or not sparse else stored
            )
        self.results.update(known)
        for node in graph.nodes:
            inputs = [self.results.get(name, _NOTHING_KNOWN) if name else None for name in node.inputs]
            try:
                outputs = self.infer(node, inputs)
            except ShapeError as error:
                self.failures.append(error)
                outputs = outputs_by_schema(node, inputs)
            for name, output in zip(node.outputs, outputs, strict=True):
                if name:
                    self.results[name] = _with_declared_dtype(output, graph, name) if output.dtype is None else output
        self.outputs = [self.results.get(name, _NOTHING_KNOWN) for name in graph.output_names]
        return self

    def body(self, graph: Graph, inputs: Iterable[ShapeResult], *, repeats: bool = False) -> Scope:
        """Infers a subgraph. What it requires stays in the scope returned, for the caller to adopt or not."""
        known = {name: self.results.get(name, _NOTHING_KNOWN) for name in graph.outer_names}
        for name, result in zip(graph.input_names, inputs, strict=True):
            known[name] = _with_declared_dtype(result, graph, name) if result.dtype is None else result
        self.walk.bodies[graph] = scope = Scope(self.walk, self)
        scope.loop_depth += repeats
        return scope.run(graph, known)

    def named(self, result: ShapeResult, node: Node) -> ShapeResult:
        """`result` with a symbol of its own for each unknown size."""
        if result.kind is OnnxKind.OPTIONAL and result.element:
            return ShapeResult.optional(self.named(result.element, node), result.present)
        if result.shape is None:
            self.walk.undecided = self.walk.undecided or result.kind in (OnnxKind.TENSOR, OnnxKind.UNKNOWN)
            return result
        if result.formulas is not None and any(self._is_hidden(item) for item in result.formulas.flat if item):
            result = result.with_values([None if x and self._is_hidden(x) else x for x in result.formulas.flat])
        if not any(map(self._is_unknown, result.dims)):
            return result
        shape = (self.walk.new_symbol(node) if self._is_unknown(size) else size for size in result.dims)
        return replace(result, shape=tuple(shape))

    def _is_unknown(self, size: Size) -> bool:
        if isinstance(size, int):
            return size > _LARGEST_SIZE
        # A long formula gives way to a symbol while the next rule still has room to compute with it.
        is_long = size.weight > MAX_WEIGHT // 3 and not self.walk.for_compiler
        return UNKNOWN.symbols <= size.symbols or is_long or self._is_hidden(size)

    def _is_hidden(self, size: Size) -> bool:
        """An abbreviation would tell a user nothing."""
        return not self.walk.for_compiler and let_depth(size) > 0

    def infer(self, node: Node, inputs: Sequence[ShapeResult | None], *, may_retry: bool = True) -> list[ShapeResult]:
        """The node's outputs. Raises ShapeError if it can never run on such inputs."""
        own = self.walk.rules.get((node.domain, node.op_type))
        function = own or (rule.find(node) if schema_of(node) else None)
        context = Context(node, inputs, self)
        try:
            with abbreviating():
                outputs = _apply(function, context, inputs) if function else self._through_body(context, inputs)
        except UndecidedError:
            outputs = []
        except TooComplexError:
            # The compiler could not compute a size that has no formula.
            if may_retry and not self.walk.for_compiler:
                return self.infer(node, self._with_symbols_for_formulas(node, inputs), may_retry=False)
            outputs = []
        except ShapeError:
            raise
        except Exception as error:
            raise self._failure(node, inputs, error) from error
        if len(outputs) < len(node.outputs):
            outputs += outputs_by_schema(node, inputs)[len(outputs) :]
        if not own and (folded := with_contents(node, inputs, outputs)) is not outputs:
            if not all(output.is_small for output in outputs):
                context.constraints.clear()
            outputs = folded
        for size in (size for output in outputs for size in output.shape or ()):
            if isinstance(size, int) and size < 0:
                raise self._failure(node, inputs, f"an output would have the size {size}")
        for constraint in context.constraints:
            if not any(map(self._is_hidden, constraint.sizes)):
                self._adopt(constraint)
        return [self.named(_within_reason(output), node) for output in outputs]

    def _with_symbols_for_formulas(self, node: Node, inputs: Sequence[ShapeResult | None]) -> list[ShapeResult | None]:
        """With these, a rule whose arithmetic overflowed can still tell the rank, and the other sizes."""

        @cache
        def plain(size: Dim) -> Dim:
            return size if size.name else self.walk.new_symbol(node)

        def without_formulas(result: ShapeResult) -> ShapeResult:
            # Unlike a size, an element may be negative, so no symbol can stand for it.
            return (result if result.formulas is None else result.without_contents()).map_sizes(plain)

        return [without_formulas(result) if result else None for result in inputs]

    def _adopt(self, constraint: ShapeConstraint) -> None:
        """Later nodes may rely on a lower bound at once, which keeps their formulas short."""
        self.constraints[constraint] = None
        low, high = constraint.sizes[:2]
        if constraint.kind == "at_most" and isinstance(low, int) and low > 0 and len(terms_of(high)) == 1:
            ((factors, coefficient),) = terms_of(high)
            least = low if len(factors) == coefficient == 1 else 1
            for name in filter(None, (factor.name for factor in factors)):
                self.ranges[name] = max(least, self.ranges.get(name, ANY_SIZE)[0]), ANY_SIZE[1]

    def _through_body(self, context: Context, inputs: Sequence[ShapeResult | None]) -> list[ShapeResult]:
        node = context.node
        if not has_schema_body(node):
            operator = f"{printable(node.op_type[:80])} (domain {quoted(node.domain or 'ai.onnx')})"
            message = f"There is no shape rule for {operator}, so the outputs of the {node} are unknown."
            self.walk.notes[ShapeNote("unknown operator", message)] = None
            return []
        if any(result and result.dtype is None for result in inputs):
            return []
        body = schema_body(node, [result.to_type() if result else None for result in inputs])
        if body is None:
            return []
        known = {name: result for name, result in zip(body.input_names, inputs, strict=True) if result}
        inner = Scope(self.walk, self, node).run(body, known)
        if inner.failures:
            raise ValueError(f"in its function body, {inner.failures[0]}")
        context.constraints += inner.constraints
        return inner.outputs

    def _failure(self, node: Node, inputs: Sequence[ShapeResult | None], cause: object) -> ShapeError:
        shown = [
            f"{result} (from the {self._producers[name]})" if name in self._producers else str(result)
            for name, result in zip(node.inputs[:6], inputs, strict=False)
            if result
        ]
        reason = printable(str(cause)[:400]).rstrip(".")
        message = f"The {node} cannot take {' and '.join(shown) or 'these attributes'}: {reason}."
        return ShapeError(message, node=node.name, operator=node.op_type, input_types=tuple(map(str, inputs)))


def _apply(function: Rule, context: Context, inputs: Sequence[ShapeResult | None]) -> list[ShapeResult]:
    node = context.node
    if node.attributes:
        check_subgraphs(node)
    returned = function(*inputs, **keywords_for(function, node, context=context))
    outputs = list(returned if isinstance(returned, tuple | list) else [] if returned is None else [returned])
    for index, output in enumerate(outputs):
        if not isinstance(output, ShapeResult):
            raise TypeError(f"its shape rule must return ShapeResult objects, not {type(output).__name__}")
        # A rule that returns its input speaks of the type alone.
        if not node.is_op("Identity") and any(output is given for given in inputs):
            outputs[index] = (
                replace(output.without_contents(), sparse=False) if output.sparse else output.without_contents()
            )
    return outputs[: len(node.outputs)]


def _within_reason(result: ShapeResult) -> ShapeResult:
    """A few nodes can double a rank, or nest a container, again and again."""
    if len(result.shape or ()) > _HIGHEST_RANK:
        return result.without_shape()
    inner: ShapeResult | None = result
    for _ in range(_DEEPEST_CONTAINER):
        if not (inner := inner and inner.element):
            return result
    return ShapeResult(result.kind)


def _with_declared_dtype(result: ShapeResult, graph: Graph, name: str) -> ShapeResult:
    """Exporters get shapes wrong, but a model with a wrong dtype loads nowhere."""
    declared = ShapeResult.from_type(graph.declared_types.get(name))
    if declared.kind is OnnxKind.TENSOR and result.kind in (OnnxKind.TENSOR, OnnxKind.UNKNOWN):
        return result.astype(declared.dtype)
    return declared.without_shape() if result.kind is OnnxKind.UNKNOWN else result

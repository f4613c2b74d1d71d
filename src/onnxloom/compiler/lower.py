"""Goes through a graph node by node, and lowers each one that it can. The others keep their kernels, with a reason."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from onnxloom.compiler.formulas import UnsupportedError
from onnxloom.compiler.lowering.bodies import function_body
from onnxloom.compiler.lowering.operand import Operand, is_native
from onnxloom.compiler.lowering.registry import expect, lowering, validating
from onnxloom.compiler.lowering.rounding import values_deciding_sizes
from onnxloom.compiler.program import Kind, Program
from onnxloom.compiler.scope import Known, LoweringScope, is_untyped
from onnxloom.compiler.targets.target import Target
from onnxloom.compiler.text import closed_codes, is_about_text, is_text, lower_text, text_of
from onnxloom.dims import ShapeConstraint, Size, TooComplexError, maximum, symbol
from onnxloom.errors import ModelError, ShapeError
from onnxloom.executable.format import Variant
from onnxloom.graph.builder import Names
from onnxloom.graph.model import ML, Graph, Node, ValueInfo
from onnxloom.kernels.ml.maps import zipmap_keys
from onnxloom.kernels.registry import kernel
from onnxloom.opset.binding import keywords_for
from onnxloom.opset.functions import composites, has_schema_body
from onnxloom.opset.traits import Trait, data_positions, has_trait
from onnxloom.passes.purity import OwnOperators
from onnxloom.passes.sink import sunk_into_branches
from onnxloom.shapes.inference import infer_node
from onnxloom.shapes.result import OnnxKind, ShapeResult
from onnxloom.values import STRING, dtype_name

# Any other error is a fault of the compiler's.
_REFUSALS = (UnsupportedError, ModelError, ShapeError, TooComplexError)
_NO_RULE = "the compiler has no rule for this operator"
# Each If whose branches differ in rank doubles the code after it.
_MOST_DOUBLINGS = 4


def lower(graph: Graph, variant: Variant, own: OwnOperators, target: Target, *, may_guess: bool) -> Program:
    """`graph` must have unique names. `variant` describes its inputs, and then the outer names that it reads."""
    program = Program(target, variant, (*graph.input_names, *graph.outer_names))
    scope = LoweringScope(program, Names(graph), may_guess=may_guess)
    for name, given in zip(program.inputs, variant, strict=True):
        shape = given and [size if isinstance(size, int) else symbol(size) for size in given[1]]
        scope.add_array(name, ShapeResult() if given is None else ShapeResult.tensor(given[0], shape))
    containers = frozenset(name for name, given in zip(program.inputs, variant, strict=True) if given is None)
    _Lowerer(scope, own, containers).graph(graph, is_body=False)
    program.outputs = tuple(name and scope.array_name(name) for name in graph.output_names)
    program.results = tuple(scope[name] if name else ShapeResult() for name in graph.output_names)
    program.body = tuple(scope.builder.blocks[0].statements)
    return program


class _RankFromDataError(Exception):
    """A node gives a value whose rank only a run shows, and others read it."""


class _Lowerer:
    """`containers` are the inputs that are known to be no tensors."""

    def __init__(self, scope: LoweringScope, own_operators: OwnOperators, containers: frozenset[str]) -> None:
        self.scope, self.builder = scope, scope.builder
        self.own_operators, self.containers = own_operators, containers
        self.doublings = 0

    def graph(self, graph: Graph, *, is_body: bool, has_own_nodes: bool = True) -> None:
        """In a body, a node that is not native is refused, and the node that holds it with it.

        Unless it `has_own_nodes`, as a composite has not, its work counts as that of the node that it stands for.
        """
        self.scope.add_constants(graph.initializers)
        pending = list(reversed(graph.nodes))
        deciding = set() if is_body else values_deciding_sizes(graph)
        while pending:
            node = pending.pop()
            if has_own_nodes:
                self.builder.node = node
            if not is_body:
                self.builder.decides_size = not deciding.isdisjoint(node.outputs)
            if node.is_op("If") and self.doublings < _MOST_DOUBLINGS:
                pending = self._branch(node, pending[::-1], graph, is_body=is_body)[::-1]
            else:
                self._node(node, is_body=is_body)

    def _branch(self, node: Node, later: list[Node], graph: Graph, *, is_body: bool) -> list[Node]:
        """Gives the nodes that are left. Those that need a rank which the branches differ in are lowered in each."""
        with suppress(_RankFromDataError), self.builder.attempt():
            self._node(node, is_body=is_body)
            vague = {name for name in node.outputs if name and self._has_rank_from_data(name)}
            if vague and any(not vague.isdisjoint(other.reads) for other in later):
                raise _RankFromDataError
            return later
        before, joined, after = sunk_into_branches(node, later, graph.output_names)
        self.doublings += 1
        holder = self.builder.node
        try:
            with suppress(*_REFUSALS), self.builder.attempt():
                outputs = tuple(ValueInfo(name) for other in before for name in other.outputs if name)
                self.graph(Graph(tuple(before), (), outputs), is_body=is_body, has_own_nodes=holder is node)
                self.builder.node = holder
                self._node(joined, is_body=True)
                return after
        finally:
            self.doublings -= 1
            self.builder.node = holder
        self._node(node, is_body=is_body)
        return later

    def _has_rank_from_data(self, name: str) -> bool:
        operand = self.scope.known[name].operand
        return operand is not None and operand.true_rank is not None

    def _node(self, node: Node, *, is_body: bool) -> None:
        is_own = (node.domain, node.op_type) in self.own_operators
        refusal: Exception = UnsupportedError("its kernel is your own" if is_own else _NO_RULE)
        for way in () if is_own else self._ways(node, is_body=is_body):
            try:
                with self.builder.attempt():
                    way(node)
                return
            except _REFUSALS as error:
                refusal = error
        if not is_body:
            self._leave_to_session(node, _reason_of(refusal), is_own=is_own)
        elif isinstance(refusal, ShapeError):
            raise refusal
        else:
            raise UnsupportedError(f"its body has {node}, and {_reason_of(refusal)}")

    def _ways(self, node: Node, *, is_body: bool) -> Iterator[Callable[[Node], None]]:
        """From the fastest. The last one's refusal is the node's reason."""
        if is_about_text(self.scope, node):
            yield partial(lower_text, self.scope, self._lower)
            return
        if not node.domain and has_trait(node, Trait.ELEMENTWISE) and any(map(self._has_rank_from_data, node.reads)):
            yield self._lower_padded
        elif not node.domain or lowering.find(node) or has_schema_body(node):
            yield self._lower
        if node.is_op("ZipMap", domain=ML) and not is_body:
            yield self._zip_map

    def _leave_to_session(self, node: Node, reason: str, *, is_own: bool) -> None:
        results = [ShapeResult()] * len(node.outputs)
        if not is_own:
            with suppress(ShapeError):
                results = self._infer(node)[0]
        kind = Kind.UNTYPED if not is_own and self._awaits_types(node) else Kind.KERNEL
        values = (*map(self.scope.__getitem__, node.reads), *results)
        # The nodes of a body are compiled apart, and answer for themselves.
        is_numeric = not is_own and not any(node.subgraphs) and all(map(_is_numeric, values))
        self.scope.call_on_host(kind, node, (*node.inputs, *node.captured), reason, is_numeric=is_numeric)
        self._add_arrays(node, results)

    def _add_arrays(self, node: Node, results: Sequence[ShapeResult]) -> None:
        for name, result in zip(node.outputs, results, strict=True):
            if name:
                self.scope.add_array(name, result)

    def _awaits_types(self, node: Node) -> bool:
        results = [self.scope[name] for name in node.reads]
        heavy = composites.find(node) is not None or node.is_op("Conv", "Scan", "Loop")
        tensors = all(result.kind in (OnnxKind.TENSOR, OnnxKind.UNKNOWN) for result in results)
        return heavy and tensors and any(map(is_untyped, results)) and self.containers.isdisjoint(node.reads)

    def _infer(self, node: Node) -> tuple[list[ShapeResult], list[ShapeConstraint]]:
        inputs = [self.scope[name] if name else None for name in (*node.inputs, *node.captured)]
        return infer_node(node, inputs, dict.fromkeys(self.own_operators, lambda *_, **__: None))

    def _zip_map(self, node: Node) -> None:
        results, scores = self._infer(node)[0], self.scope.operand(node.inputs[0])
        expect(scores.rank == 2 and is_native(scores.dtype) and scores.dtype.kind == "f", "it gets no matrix of floats")
        with validating():
            zipmap_keys(node)
        self.scope.call_on_host(Kind.ZIPMAP, node, node.inputs)
        self._add_arrays(node, results)

    def _lower(self, node: Node) -> None:
        scope = self.scope
        if node.is_op("Identity"):
            scope.known[node.outputs[0]] = scope.known[node.inputs[0]]
            return
        # A body is inferred as it is lowered.
        results, constraints = ([], []) if any(node.subgraphs) else self._infer(node)
        for constraint in constraints:
            # The others bound sizes that inference invented, and that the rule measures or guards itself.
            if self.builder.knows(*constraint.sizes):
                self.builder.require(constraint)
        if results and all(result.is_fully_known for result in results):
            made = [*map(Known, results)]
        elif lowering.find(node) is None and has_schema_body(node):
            made = self._expand(node)
        else:
            made = self._apply_rule(node, results)
        for known, result in zip(made, results, strict=False):
            expect(result.dtype is None or result.dtype == known.result.dtype, "its inputs are not of the right types")
            if result.formulas is not None and result.shape == known.result.shape:
                known.result = result
        expect(not any(node.outputs[len(made) :]), "it has no native form for one of its optional outputs")
        scope.known.update((name, known) for name, known in zip(node.outputs, made, strict=False) if name)

    def _lower_padded(self, node: Node) -> None:
        """Element-wise work needs no true ranks, since broadcasting ignores the ones that pad a shape on the left."""
        scope = self.scope
        inputs = list(node.inputs)
        ranks: dict[int, Size] = {}
        for position, name in enumerate(node.inputs):
            if name:
                operand = scope.any_operand(name)
                ranks[position] = operand.rank if operand.true_rank is None else operand.true_rank
                if operand.true_rank is not None:
                    inputs[position] = scope.names.fresh("padded")
                    scope.known[inputs[position]] = Known.of(replace(operand, true_rank=None))
        self._lower(replace(node, inputs=tuple(inputs), outputs=(padded := scope.names.fresh("padded"),)))
        rank = maximum(*(ranks[position] for position in data_positions(node) if position in ranks))
        result = scope.operand(padded)
        scope.known[node.outputs[0]] = Known.of(replace(result, true_rank=None if rank == result.rank else rank))

    def _apply_rule(self, node: Node, inferred: Sequence[ShapeResult]) -> list[Known]:
        scope, builder = self.scope, self.builder
        if (rule := lowering.find(node)) is None:
            raise UnsupportedError(_NO_RULE)
        operands = [scope.operand(name) if name else None for name in node.inputs]
        offered: dict[str, Any] = {"builder": builder, "lower_body": partial(self._lower_body, node)}
        offered |= {"measure": builder.measure, "run_seed": scope.run_seed}
        shapes = [result.shape for result in inferred if result.shape is not None]
        returned = rule(*operands, **keywords_for(rule, node, shapes=shapes, **offered))
        returned = returned if isinstance(returned, tuple) else (returned,)
        for operand in returned:
            expect(is_native(operand.dtype), f"it has no native form for {dtype_name(operand.dtype)}")
            expect(builder.knows(*operand.shape), "the size of its result depends on data")
        return [text_of(scope, operand) if operand.is_text else Known.of(operand) for operand in returned]

    def _lower_body(self, node: Node, body: Graph, inputs: Sequence[Operand]) -> list[Operand]:
        scope, holder = self.scope, self.builder.node
        expect(all(body.output_names) and len(inputs) == len(body.inputs), "its body does not fit it")
        for name, operand in zip(body.input_names, inputs, strict=True):
            is_exact = operand.known.shape == operand.shape and operand.known.is_fully_known
            scope.known[name] = Known(operand.known, operand) if is_exact else Known.of(operand)
        try:
            self.graph(body, is_body=True, has_own_nodes=node.is_op("If", "Loop") and holder.is_op("If", "Loop"))
        finally:
            self.builder.node = holder
        return [closed_codes(scope, n) if is_text(scope, n) else scope.any_operand(n) for n in body.output_names]

    def _expand(self, node: Node) -> list[Known]:
        """Lowers the node's function body in its place."""
        scope, given = self.scope, list(filter(None, node.inputs))
        for result in map(scope.__getitem__, given):
            expect(not is_untyped(result), "only a run shows the type or rank of an input of it")
            expect(result.kind is OnnxKind.TENSOR, "an input of it is no tensor")
        body = function_body(node, [scope[name] if name else None for name in node.inputs])
        expect(all(body.output_names), "its body does not fit it")
        scope.known.update(zip(body.input_names, map(scope.known.__getitem__, given), strict=True))
        # A user's kernel replaces the nodes of a body only where the NumPy engine would run that body too.
        own = self.own_operators
        self.own_operators = () if own and kernel.find(node) else own
        try:
            self.graph(body, is_body=True, has_own_nodes=False)
        finally:
            self.own_operators = own
        return [scope.known[name] for name in body.output_names]


def _is_numeric(result: ShapeResult) -> bool:
    return result.kind is OnnxKind.TENSOR and result.dtype is not None and result.dtype != STRING


def _reason_of(error: Exception) -> str:
    if isinstance(error, TooComplexError):
        return "the formulas of its sizes are too complex"
    return str(error) if isinstance(error, UnsupportedError) else f"it is invalid: {error}".removesuffix(".")

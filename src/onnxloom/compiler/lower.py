"""Goes through a graph node by node, and lowers each one that it can. The others keep their kernels, with a reason."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from onnxloom.compiler.branches import lower_apart
from onnxloom.compiler.formulas import UnsupportedError
from onnxloom.compiler.lowered import Kind, Lowered
from onnxloom.compiler.lowering.builder import Operand, is_native
from onnxloom.compiler.lowering.control import count_is_fixed
from onnxloom.compiler.lowering.counted_loops import expand_counted_loop
from onnxloom.compiler.lowering.registry import expect, lowering, validating
from onnxloom.compiler.lowering.trees import add_scores_node
from onnxloom.compiler.scope import Known, Scope, is_fully_known, is_untyped
from onnxloom.compiler.targets.target import Target
from onnxloom.compiler.text import is_about_text, lower_text
from onnxloom.dims import ShapeConstraint, TooComplexError
from onnxloom.errors import ModelError, ShapeError
from onnxloom.graph.builder import GraphBuilder, Names
from onnxloom.graph.model import ML, Graph, Node
from onnxloom.kernels.ml.maps import zipmap_keys
from onnxloom.opset.binding import keywords_for
from onnxloom.passes.expand_ml import EXPANSIONS, expand_ml_node
from onnxloom.passes.purity import OwnOperators
from onnxloom.shapes.inference import infer_node
from onnxloom.shapes.result import OnnxKind, ShapeResult
from onnxloom.values import TensorType, dtype_name

# Any other error is a fault of the compiler's.
_REFUSALS = (UnsupportedError, ModelError, ShapeError, TooComplexError)
_EXPANSION_OPSETS = {"": 21, ML: 3}
_NO_RULE = "the compiler has no rule for this operator"


def lower(graph: Graph, inputs: Mapping[str, ShapeResult], own_operators: OwnOperators, target: Target) -> Lowered:
    """`graph` must have unique names. `inputs` describes its inputs and the outer names that it reads."""
    scope = Scope(target, Names(graph))
    for name, result in inputs.items():
        scope.add_array(name, result)
    scope.out.inputs = tuple(inputs)
    containers = frozenset(name for name, result in inputs.items() if result.kind is not OnnxKind.TENSOR)
    return _lower_graph(own_operators, containers, scope, graph)


def _lower_graph(own_operators: OwnOperators, containers: frozenset[str], scope: Scope, graph: Graph) -> Lowered:
    lowerer = _Lowerer(scope, own_operators, containers)
    scope.add_constants(graph.initializers)
    for node in graph.nodes:
        scope.builder.node = node
        lowerer.take(node, Kind.KERNEL)
    scope.out.outputs = tuple(name and scope.array_name(name) for name in graph.output_names)
    scope.out.results = tuple(scope[name] if name else ShapeResult() for name in graph.output_names)
    return scope.out


class _Lowerer:
    """`containers` are the inputs that are known to be no tensors."""

    def __init__(self, scope: Scope, own_operators: OwnOperators, containers: frozenset[str]) -> None:
        self.scope, self.own_operators, self.containers = scope, own_operators, containers

    def take(self, node: Node, kind: Kind) -> None:
        """Adds a node of the graph, or one DERIVED from such a node."""
        own = kind is Kind.KERNEL and (node.domain, node.op_type) in self.own_operators
        reason = "its kernel is your own" if own else _NO_RULE
        for way in () if own else self._ways(node):
            try:
                with self.scope.attempt():
                    way(node)
                return
            except _REFUSALS as error:
                reason = _reason_of(error)
        try:
            results = [ShapeResult()] * len(node.outputs) if own else self._infer(node)[0]
        except ShapeError:
            results = [ShapeResult()] * len(node.outputs)
        kind = Kind.UNTYPED if not own and self._awaits_types(node) else kind
        self.scope.call_on_host(kind, node, (*node.inputs, *node.captured), reason)
        self._add_arrays(node, results)

    def _ways(self, node: Node) -> Iterator[Callable[[Node], None]]:
        """From the fastest. The last one's refusal is the node's reason."""
        if is_about_text(self.scope, node):
            yield partial(lower_text, self.scope, self._lower)
            return
        if not node.domain or lowering.find(node):
            yield self._lower
        if node.is_op("Loop") or (node.domain, node.op_type) in EXPANSIONS:
            yield self._expand
        if node.is_op("If", "Loop"):
            yield partial(lower_apart, self.scope, partial(_lower_graph, self.own_operators, self.containers))
        if node.is_op("ZipMap", domain=ML):
            yield self._zip_map

    def _add_arrays(self, node: Node, results: Sequence[ShapeResult]) -> None:
        for name, result in zip(node.outputs, results, strict=True):
            if name:
                self.scope.add_array(name, result)

    def _awaits_types(self, node: Node) -> bool:
        results = [self.scope[name] for name in node.reads]
        heavy = (node.domain, node.op_type) in EXPANSIONS or node.is_op("Conv", "Scan", "Loop")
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
        is_settled = results and all(map(is_fully_known, results))
        made = [*map(Known, results)] if is_settled else self._apply_rule(node, results)
        for constraint in constraints:
            # The others bound sizes that inference invented, and that the rule has measured or guarded itself.
            if constraint.symbols <= scope.out.witnesses.keys():
                scope.builder.require(constraint)
        expect(not any(node.outputs[len(made) :]), "it has no native form for one of its optional outputs")
        scope.known.update((name, known) for name, known in zip(node.outputs, made, strict=False) if name)

    def _apply_rule(self, node: Node, inferred: Sequence[ShapeResult]) -> list[Known]:
        scope = self.scope
        if (rule := lowering.find(node)) is None:
            raise UnsupportedError(_NO_RULE)
        operands = [scope.operand(name) if name else None for name in node.inputs]
        offered: dict[str, Any] = {"builder": scope.builder, "lower_body": self._lower_body}
        offered |= {"measure": scope.measure, "run_seed": scope.run_seed}
        shapes = [result.shape for result in inferred if result.shape is not None]
        returned = rule(*operands, **keywords_for(rule, node, shapes=shapes, **offered))
        returned = returned if isinstance(returned, tuple) else (returned,)
        made = [Known(ShapeResult.tensor(operand.dtype, operand.shape), operand) for operand in returned]
        for known, result in zip(made, inferred, strict=False):
            expect(result.dtype is None or result.dtype == known.result.dtype, "its inputs are not of the right types")
            if result.formulas is not None and result.shape == known.result.shape:
                known.result = result
        for known in made:
            expect(is_native(known.result.dtype), f"it has no native form for {dtype_name(known.result.dtype)}")
            expect(known.result.symbols <= scope.out.witnesses.keys(), "the size of its result depends on data")
        return made

    def _lower_body(self, body: Graph, inputs: Sequence[Operand]) -> list[Operand]:
        scope = self.scope
        expect(all(body.output_names) and len(inputs) == len(body.inputs), "its body does not fit it")
        scope.add_constants(body.initializers)
        for name, operand in zip(body.input_names, inputs, strict=True):
            exact = operand.known.shape == operand.shape and is_fully_known(operand.known)
            result = operand.known if exact else ShapeResult.tensor(operand.dtype, operand.shape)
            scope.known[name] = Known(result, operand)
        for node in body.nodes:
            try:
                expect((node.domain, node.op_type) not in self.own_operators, "its kernel is your own")
                if (node.domain, node.op_type) in EXPANSIONS:
                    self._expand(node, native_only=True)
                else:
                    self._lower(node)
            except _REFUSALS as error:
                raise UnsupportedError(f"its body has {node}, and {_reason_of(error)}") from None
        return [scope.operand(name) for name in body.output_names]

    def _expand(self, node: Node, *, native_only: bool = False) -> None:
        scope, builder = self.scope, GraphBuilder(_EXPANSION_OPSETS, self.scope.names)
        if node.is_op("Loop"):
            outputs = self._expand_loop(node, builder)
        else:
            types = [_tensor_type(scope[name]) for name in node.inputs]
            outputs = expand_ml_node(node, builder, types, tree_scores=add_scores_node) or ()
        expect(outputs, "it has no native form for these attributes and types")
        scope.add_constants(builder.initializers)
        for part in builder.nodes:
            if native_only or part.op_type == node.op_type:
                self._lower(part)
            else:
                self.take(part, Kind.DERIVED)
        scope.known.update((name, scope.known[part]) for name, part in zip(node.outputs, outputs, strict=False) if name)

    def _expand_loop(self, node: Node, builder: GraphBuilder) -> tuple[str, ...]:
        count, condition = (self.scope.operand(name) if name else None for name in (*node.inputs, "", "")[:2])
        conditional = not count_is_fixed(node.attributes["body"].value, condition)
        expect(count is not None or conditional, "it has neither a count nor a condition")
        with validating():
            return expand_counted_loop(node, builder, conditional=conditional)


def _reason_of(error: Exception) -> str:
    if isinstance(error, TooComplexError):
        return "the formulas of its sizes are too complex"
    return str(error) if isinstance(error, UnsupportedError) else f"it is invalid: {error}".removesuffix(".")


def _tensor_type(result: ShapeResult) -> TensorType:
    expect(not is_untyped(result), "only a run shows the type or rank of an input of it")
    expect(result.kind is OnnxKind.TENSOR, "an input of it is no tensor")
    return TensorType(result.dtype, tuple(size if isinstance(size, int) else None for size in result.dims))

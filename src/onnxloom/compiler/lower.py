"""Goes through a graph node by node, and lowers each one that it can. The others stay with their NumPy kernels."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from onnxloom.compiler.formulas import (
    Expr,
    Position,
    Stage,
    UnsupportedError,
    dense_strides,
    flat_index,
    index_value,
)
from onnxloom.compiler.lowered import HostCall, Lowered, Port
from onnxloom.compiler.lowering.builder import Builder, Operand, is_native, stage_filled_by
from onnxloom.compiler.lowering.control import count_is_fixed
from onnxloom.compiler.lowering.counted_loops import expand_counted_loop
from onnxloom.compiler.lowering.registry import expect, lowering
from onnxloom.compiler.lowering.trees import add_scores_node
from onnxloom.compiler.targets.target import host_target
from onnxloom.dims import Dim, ShapeConstraint, TooComplexError, symbol
from onnxloom.errors import ModelError, ShapeError
from onnxloom.graph.builder import GraphBuilder, Names, make_node
from onnxloom.graph.model import ML, PRIVATE, Graph, Node, SparseTensor
from onnxloom.opset.binding import keywords_for
from onnxloom.passes.expand_ml import EXPANSIONS, expand_ml_node
from onnxloom.passes.purity import OwnOperators
from onnxloom.shapes.inference import infer_node
from onnxloom.shapes.result import OnnxKind, ShapeResult
from onnxloom.values import Tensor, TensorType

# An invalid node raises one of these. Its kernel then words the refusal.
_REFUSALS = (UnsupportedError, ModelError, ShapeError, ValueError, IndexError, TooComplexError, ZeroDivisionError)
_EXPANSION_OPSETS = {"": 21, ML: 3}
_REARRANGING = ("Flatten", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


@dataclass
class _Known:
    """`name` is the array that holds the value, if one does. `recipe` makes one with no copy."""

    result: ShapeResult
    operand: Operand | None = None
    name: str | None = None
    recipe: HostCall | None = None


def lower(
    graph: Graph, inputs: Mapping[str, ShapeResult], own_operators: OwnOperators, distrusted: Collection[str]
) -> Lowered:
    """`graph` must have unique names. `inputs` describes its inputs and the outer names that it reads.

    Nothing is assumed of the sizes that `distrusted` operators make, so nodes on such sizes stay in Python.
    """
    return _Lowerer(graph, own_operators, distrusted).run(inputs)


class _Lowerer:
    def __init__(self, graph: Graph, own_operators: OwnOperators, distrusted: Collection[str]) -> None:
        self.graph, self.own_operators, self.distrusted = graph, own_operators, distrusted
        self.out = Lowered(Builder(host_target()))
        self.builder, self.names = self.out.builder, Names(graph)
        self.known: dict[str, _Known] = {}
        self.containers: set[str] = set()
        self.named: list[tuple[_Known, Stage | None]] = []

    def run(self, inputs: Mapping[str, ShapeResult]) -> Lowered:
        self._add_constants(self.graph.initializers)
        self.containers = {name for name, result in inputs.items() if result.kind is not OnnxKind.TENSOR}
        for name, result in inputs.items():
            self._add_array(name, result)
        for node in self.graph.nodes:
            self.builder.node = node
            self._take(node, derived=False)
        self.out.outputs = tuple(name and self._array_name(name) for name in self.graph.output_names)
        return self.out

    def _add_constants(self, constants: Mapping[str, Tensor | SparseTensor]) -> None:
        for name, tensor in constants.items():
            self.known[name] = _Known(
                ShapeResult.constant(tensor.dense() if isinstance(tensor, SparseTensor) else tensor)
            )

    def _add_array(self, name: str, result: ShapeResult, maker: str = "") -> None:
        """A value that Python holds. Each of its sizes becomes a formula of symbols that some array shows."""
        witnesses = self.out.witnesses
        if result.kind is not OnnxKind.TENSOR:
            result = result.without_shape()
        elif result.shape is not None:
            shape = list(result.shape)
            for axis, size in enumerate(result.shape):
                if isinstance(size, Dim) and not size.symbols <= witnesses.keys():
                    own = size.name or f"{name}##{axis}"
                    shape[axis], witnesses[own] = symbol(own), (name, axis)
                    self.out.makers.update({own: maker} if maker else {})
            result = result.like(shape)
        self.known[name] = _Known(result, name=name)

    def _take(self, node: Node, *, derived: bool) -> None:
        """Adds a node of the main graph, or of the expansion of one."""
        own = not derived and (node.domain, node.op_type) in self.own_operators
        if not own and self._is_trusted(node):
            for way in (self._lower, self._expand):
                try:
                    with self._attempt():
                        way(node)
                    return
                except _REFUSALS:
                    pass
        try:
            results = [ShapeResult()] * len(node.outputs) if own else self._infer(node)[0]
        except ShapeError:
            results = [ShapeResult()] * len(node.outputs)
        origin = self.builder.node if derived else node
        self._call_on_host(HostCall(node, (), origin, derived, untyped=not own and self._awaits_types(node)))
        for name, result in zip(node.outputs, results, strict=True):
            if name:
                # The count of a Loop is never distrusted: one run of no turns would send all later ones to Python.
                self._add_array(name, result, "" if origin.is_op("Loop") and derived else node.op_type)

    def _is_trusted(self, node: Node) -> bool:
        symbols = (s for name in node.reads for s in self.known[name].result.symbols) if self.distrusted else ()
        return not any(self.out.makers.get(name) in self.distrusted for name in symbols)

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        """If the block fails, the arrays that it asked for are forgotten with its statements."""
        n_calls, n_witnesses, n_named = len(self.out.host_calls), len(self.out.witnesses), len(self.named)
        try:
            with self.builder.attempt():
                yield
        except _REFUSALS:
            del self.out.host_calls[n_calls:]
            while len(self.out.witnesses) > n_witnesses:
                self.out.witnesses.popitem()
            while len(self.named) > n_named:
                known, stage = self.named.pop()
                known.name = None
                self.out.ports.pop(stage, None)  # type: ignore[arg-type]
            raise

    def _awaits_types(self, node: Node) -> bool:
        results = [self.known[name].result for name in node.reads]
        heavy = (node.domain, node.op_type) in EXPANSIONS or node.is_op("Conv", "Scan", "Loop")
        tensors = all(result.kind in (OnnxKind.TENSOR, OnnxKind.UNKNOWN) for result in results)
        untyped = any(result.dtype is None or result.shape is None for result in results)
        return heavy and tensors and untyped and self.containers.isdisjoint(node.reads)

    def _call_on_host(self, call: HostCall) -> None:
        inputs = tuple(name and self._array_name(name) for name in (*call.node.inputs, *call.node.captured))
        self.out.host_calls.append(call._replace(inputs=inputs))

    def _infer(self, node: Node) -> tuple[list[ShapeResult], list[ShapeConstraint]]:
        inputs = [self.known[name].result if name else None for name in (*node.inputs, *node.captured)]
        return infer_node(node, inputs, dict.fromkeys(self.own_operators, lambda *_, **__: None))

    def _lower(self, node: Node) -> None:
        if node.is_op("Identity"):
            self.known[node.outputs[0]] = self.known[node.inputs[0]]
            return
        rule = lowering.find(node)
        expect(rule or not node.domain)
        # A body is inferred as it is lowered.
        results, constraints = ([], []) if any(node.subgraphs) else self._infer(node)
        if results and all(map(_is_fully_known, results)):
            made = [_Known(result) for result in results]
        else:
            made = self._apply_rule(node, results)
        for constraint in constraints:
            # The others bound sizes that inference invented, and that the rule has measured or guarded itself.
            if constraint.symbols <= self.out.witnesses.keys():
                self.builder.require(constraint)
        expect(not any(node.outputs[len(made) :]))
        self.known.update((name, known) for name, known in zip(node.outputs, made, strict=False) if name)

    def _apply_rule(self, node: Node, inferred: Sequence[ShapeResult]) -> list[_Known]:
        if (rule := lowering.find(node)) is None:
            raise UnsupportedError
        offered: dict[str, Any] = {"builder": self.builder, "lower_body": self._lower_body, "measure": self._measure}
        offered["run_seed"] = self._run_seed
        keywords = keywords_for(rule, node, shapes=[r.shape for r in inferred if r.shape is not None], **offered)
        returned = rule(*(self._operand(name) if name else None for name in node.inputs), **keywords)
        operands = returned if isinstance(returned, tuple) else (returned,)
        made = [_Known(ShapeResult.tensor(operand.dtype, operand.shape), operand) for operand in operands]
        for size in (size for operand in operands for size in operand.shape):
            self.builder.at_most(1, size)
        for known, result in zip(made, inferred, strict=False):
            expect(result.dtype is None or result.dtype == known.result.dtype)
            if result.formulas is not None and result.shape == known.result.shape:
                known.result = result
        expect(all(is_native(k.result.dtype) and k.result.symbols <= self.out.witnesses.keys() for k in made))
        source = self.known[node.inputs[0]] if node.is_op(*_REARRANGING) else None
        if source and (source.name or source.recipe) and not (self.builder.depth or self.builder.batch_axes):
            made[0].recipe = HostCall(node, (), self.builder.node, derived=True)
        return made

    def _measure(self, count: Operand) -> Dim:
        expect(not self.builder.depth and not self.builder.batch_axes, "a size inside a loop depends on data")
        name, carrier = self.names.fresh("count"), self.names.fresh("size")
        self.known[name] = _Known(ShapeResult.tensor(count.dtype, ()), self.builder.reshape(count, ()))
        self._call_on_host(HostCall(make_node("Measure", [name], [carrier], 1, PRIVATE), (), self.builder.node, True))
        self.known[carrier] = _Known(ShapeResult(), name=carrier)
        self.out.witnesses[carrier] = carrier, 0
        return symbol(carrier)

    def _run_seed(self) -> Operand:
        name = self.names.fresh("seed")
        self._call_on_host(HostCall(make_node("RunSeed", [], [name], 1, PRIVATE), (), self.builder.node, True))
        self._add_array(name, ShapeResult.tensor("int64", ()))
        return self._operand(name)

    def _lower_body(self, body: Graph, inputs: Sequence[Operand]) -> list[Operand]:
        expect(all(body.output_names))
        self._add_constants(body.initializers)
        for name, operand in zip(body.input_names, inputs, strict=True):
            exact = operand.known.shape == operand.shape and _is_fully_known(operand.known)
            self.known[name] = _Known(
                operand.known if exact else ShapeResult.tensor(operand.dtype, operand.shape), operand
            )
        for node in body.nodes:
            expect((node.domain, node.op_type) not in self.own_operators)
            if (node.domain, node.op_type) in EXPANSIONS:
                self._expand(node, native_only=True)
            else:
                self._lower(node)
        return [self._operand(name) for name in body.output_names]

    def _expand(self, node: Node, *, native_only: bool = False) -> None:
        builder = GraphBuilder(_EXPANSION_OPSETS, self.names)
        if node.is_op("Loop"):
            outputs = self._expand_loop(node, builder)
        else:
            expect((node.domain, node.op_type) in EXPANSIONS)
            types = [_tensor_type(self.known[name].result) for name in node.inputs]
            outputs = expand_ml_node(node, builder, types, tree_scores=add_scores_node) or ()
        expect(outputs)
        self._add_constants(builder.initializers)
        for part in builder.nodes:
            if native_only or part.op_type == node.op_type:
                self._lower(part)
            else:
                self._take(part, derived=True)
        self.known.update((name, self.known[part]) for name, part in zip(node.outputs, outputs, strict=False) if name)

    def _expand_loop(self, node: Node, builder: GraphBuilder) -> tuple[str, ...]:
        count, condition = (self._operand(name) if name else None for name in (*node.inputs, "", "")[:2])
        conditional = not count_is_fixed(node.attributes["body"].value, condition)
        expect(count is not None or conditional)
        return expand_counted_loop(node, builder, conditional=conditional)

    def _operand(self, name: str) -> Operand:
        known = self.known[name]
        result = known.result
        if known.operand is not None:
            return replace(known.operand, known=result)
        if result.kind is not OnnxKind.TENSOR or result.dtype is None or result.shape is None:
            raise UnsupportedError
        if result.array is not None:
            known.operand = self.builder.constant(result.array)
        elif _is_fully_known(result):
            return replace(self.builder.compute(result.shape, lambda at: _entry(result, at)), known=result)
        else:
            assert known.name is not None
            stage = Stage(result.dtype, result.shape, dense=True)
            self.out.ports[stage], known.operand = Port(known.name, result.shape), self.builder.whole(stage)
        return known.operand

    def _array_name(self, name: str) -> str:
        """The name of an array that holds the value, which native code may have to give out."""
        known = self.known[name]
        if known.name is None and known.result.array is not None:
            self.out.constants[name], known.name = known.result.array, name
        elif known.name is None and known.recipe is not None:
            chain = [known]
            while (source := self.known[chain[-1].recipe.node.inputs[0]]).name is None:  # type: ignore[union-attr]
                chain.append(source)
            for link in reversed(chain):
                assert link.recipe is not None
                self._call_on_host(link.recipe)
                link.name = link.recipe.node.outputs[0]
                self.named.append((link, None))
        elif known.name is None:
            operand = self._operand(name)
            stage = stage_filled_by(operand)
            if stage is None or stage in self.out.ports or stage.array is not None:
                stage = self.builder.copy(operand, 0)
            stage.dense, self.out.ports[stage], known.name = True, Port(name, operand.shape), name
            self.named.append((known, stage))
        assert known.name is not None
        return known.name


def _is_fully_known(result: ShapeResult) -> bool:
    return result.array is not None or (
        result.formulas is not None and all(v is not None for v in result.formulas.flat)
    )


def _tensor_type(result: ShapeResult) -> TensorType:
    expect(result.kind is OnnxKind.TENSOR and result.shape is not None)
    return TensorType(result.dtype, tuple(size if isinstance(size, int) else None for size in result.dims))


def _entry(result: ShapeResult, position: Position) -> Expr:
    """An element of a small tensor of sizes."""
    assert result.formulas is not None and result.dtype is not None
    number, (first, *others) = index_value(flat_index(position, dense_strides(result.dims))), result.formulas.flat
    chosen = reduce(
        lambda rest, entry: number.apply("eq", entry[0]).select(index_value(entry[1]), rest),
        enumerate(others, 1),
        index_value(first),
    )
    return chosen.cast(result.dtype)

"""The compiled engine's planner: native regions, with NumPy kernels between them for what has no native form."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from onnxloom.compiler.launch import AssumptionError, IndexFaultError
from onnxloom.compiler.llvm.machine_code import compiler_lock
from onnxloom.compiler.lower import lower
from onnxloom.compiler.lowered import HostCall, Lowered
from onnxloom.compiler.native.strings import NativeKeyIndex
from onnxloom.compiler.partition import partition
from onnxloom.compiler.region import Region
from onnxloom.compiler.tape import Section
from onnxloom.dims import TooComplexError
from onnxloom.errors import OnnxLoomError
from onnxloom.graph.model import ML, Graph, Node, ValueInfo
from onnxloom.graph.rewrite import with_unique_names
from onnxloom.kernels.ml.encoders import label_encoder
from onnxloom.runtime.plan import Observer, Plan, Step
from onnxloom.runtime.planner import Call, Planner, assemble
from onnxloom.runtime.variants import Variant, fits, variant_of, with_equal_symbols
from onnxloom.values import Value

LOOK_UP = "numpy:take"
_MOST_PLANS, _MOST_SIGNATURES = 16, 256


class CompilerWarning(RuntimeWarning):
    """The compiler failed on a graph, which runs on NumPy instead."""


class CompiledPlan(NamedTuple):
    """For each step, `regions` has its region if it is one, and `built_in` its node if that runs on our own kernel."""

    plan: Plan
    variant: Variant
    regions: list[Region | None]
    built_in: list[Node | None]
    makers: Mapping[str, str]
    distrusted: frozenset[str]


def signature_of(inputs: Sequence[Value]) -> tuple[Any, ...]:
    return tuple([(x.shape, x.dtype) if type(x) is np.ndarray else None for x in inputs])


class CompiledGraph:
    """Compiles a graph when it first sees inputs of a kind, and runs it as written if they break every assumption."""

    def __init__(self, graph: Graph, planner: Planner, threads: int) -> None:
        self.graph, self._planner, self._threads = graph, planner, threads
        self._names = (*graph.input_names, *graph.outer_names)
        self._declared = [graph.declared_types.get(name) for name in self._names]
        self._distrusted = frozenset[str]()
        self._plans: dict[tuple[Variant, frozenset[str]], CompiledPlan | None] = {}
        self._by_signature: dict[tuple[Any, ...], CompiledPlan] = {}

    def plan_that_served(self, inputs: Sequence[Value]) -> CompiledPlan | None:
        return self._by_signature.get(signature_of(inputs))

    def run(self, inputs: Sequence[Value], observer: Observer | None = None) -> list[Value]:
        if compiled := self.plan_that_served(inputs):
            try:
                return compiled.plan.run(inputs, observer)
            except AssumptionError as error:
                if observer is not None or not self._learn_from(error, compiled):
                    return self._as_written.run(inputs, observer)
        served = self._first_run(inputs)
        if served and observer is None:
            return served[1]
        return (served[0].plan if served else self._as_written).run(inputs, observer)

    @cached_property
    def _as_written(self) -> Plan:
        return self._planner.plan(self.graph)

    def _first_run(self, inputs: Sequence[Value]) -> tuple[CompiledPlan, list[Value]] | None:
        for variant in dict.fromkeys(variant_of(inputs, self._declared, fix_ones=fix) for fix in (False, True)):
            while (compiled := self._compiled(variant, self._distrusted)) and fits(compiled.variant, inputs):
                try:
                    results = compiled.plan.run(inputs)
                except IndexFaultError:
                    return None
                except AssumptionError as error:
                    if self._learn_from(error, compiled):
                        continue
                    break
                if len(self._by_signature) >= _MOST_SIGNATURES:
                    self._by_signature.clear()
                self._by_signature[signature_of(inputs)] = compiled
                return compiled, results
        return None

    def _learn_from(self, error: AssumptionError, compiled: CompiledPlan) -> bool:
        """Whether sizes that depend on data broke a guard, as an empty NonZero does. Later plans leave those alone."""
        makers = {compiled.makers[name] for name in error.symbols if name in compiled.makers}
        self._distrusted |= makers
        return not makers <= compiled.distrusted

    def _compiled(self, variant: Variant, distrusted: frozenset[str]) -> CompiledPlan | None:
        """No plan is ever dropped, because shortcuts point into its constants."""
        key = variant, distrusted
        if key not in self._plans and len(self._plans) < _MOST_PLANS:
            with compiler_lock:
                try:
                    if key not in self._plans:
                        self._plans[key] = self._compile(variant, distrusted)
                except (OnnxLoomError, MemoryError, TooComplexError):
                    # The graph as written needs no formulas of sizes. It meets the other troubles, and words them.
                    self._plans[key] = None
                except Exception as error:
                    self._plans[key] = None
                    message = f"The compiler failed ({error!r:.200}), so this graph runs on NumPy. Please report it."
                    warnings.warn(message, CompilerWarning, stacklevel=2)
        return self._plans.get(key)

    def _compile(self, variant: Variant, distrusted: frozenset[str]) -> CompiledPlan:
        lowered = self._translate(variant, distrusted)
        if (merged := with_equal_symbols(variant, lowered.builder.guards)) != variant:
            variant, lowered = merged, self._translate(merged, distrusted)
        calls, regions, built_in = [], list[Region | None](), list[Node | None]()
        for item in partition(lowered):
            region = None if isinstance(item, HostCall) else Region(item, self._threads)
            regions.append(region)
            built_in.append(item.node if isinstance(item, HostCall) and not self._is_own(item) else None)
            calls.append(self._host_call(item, lowered) if isinstance(item, HostCall) else _native_call(region))
        ends = Graph((), (), tuple(map(ValueInfo, lowered.outputs)), lowered.constants)
        return CompiledPlan(assemble(ends, self._names, calls), variant, regions, built_in, lowered.makers, distrusted)

    def _translate(self, variant: Variant, distrusted: frozenset[str]) -> Lowered:
        return lower(self.graph, dict(zip(self._names, variant, strict=True)), self._planner.operators, distrusted)

    def _is_own(self, call: HostCall) -> bool:
        return not call.derived and (call.node.domain, call.node.op_type) in self._planner.operators

    def _host_call(self, call: HostCall, lowered: Lowered) -> Call:
        node = call.node
        if node.op_type == "Measure":
            return Call(lambda n: np.empty((n.item(), 0)), call.inputs, node.outputs, (call.origin,), "native:size")
        table = lowered.constants.get(call.inputs[0]) if call.derived and node.is_op("Gather") else None
        if isinstance(table, np.ndarray) and table.ndim == 1:
            # A classifier's text labels, which every row that it scores needs.
            return Call(table.take, call.inputs[1:], node.outputs, (call.origin,), LOOK_UP)
        if node.is_op("LabelEncoder", "CategoryMapper", domain=ML) and not self._is_own(call):
            encode = label_encoder(node=node, index_type=NativeKeyIndex)
            return Call(encode, call.inputs, node.outputs, (call.origin,), "numpy:label_encoder")
        if call.untyped:
            outputs = tuple(ValueInfo(name) for name in node.outputs)
            alone = self._closed(Graph((node,), (), outputs))
            given = dict(zip((*node.inputs, *node.captured), call.inputs, strict=True))
            inputs = tuple(given[name] for name in alone.outer_names)
            return Call(self._nested(alone), inputs, node.outputs, (node,), "compiled when typed", nested=True)
        planner = Planner({}) if call.derived else _BodyCompiler(self._planner.operators, self)
        return planner.call(node)._replace(inputs=call.inputs, nodes=(call.origin,))

    def _closed(self, graph: Graph) -> Graph:
        """With the constants that it reads from this graph as its own."""
        own = {name: self.graph.initializers[name] for name in graph.outer_names if name in self.graph.initializers}
        return replace(graph, initializers={**own, **graph.initializers})

    def _nested(self, graph: Graph) -> Callable[..., tuple[Value, ...]]:
        inner = CompiledGraph(with_unique_names(graph), self._planner, self._threads)
        return lambda *inputs, observer=None: tuple(inner.run(inputs, observer))

    def plan_body(self, body: Graph) -> _BodyPlan:
        closed = self._closed(body)
        names = (*body.input_names, *body.outer_names)
        kept = [*range(len(body.inputs)), *(names.index(name, len(body.inputs)) for name in closed.outer_names)]
        return _BodyPlan((), (), names, (), CompiledGraph(closed, self._planner, self._threads), kept)


@dataclass(frozen=True, slots=True)
class _BodyPlan(Plan):
    """Stands in for the plan of a body, whose steps depend on the values that it gets."""

    compiled: CompiledGraph
    kept: list[int]

    def run(self, inputs: Sequence[Value], observer: Observer | None = None) -> list[Value]:
        return self.compiled.run([inputs[position] for position in self.kept], observer)


@dataclass(frozen=True)
class _BodyCompiler(Planner):
    outer: CompiledGraph

    def plan_body(self, node: Node, body: Graph) -> Plan:
        return self.outer.plan_body(body)


def _native_call(region: Region | None) -> Call:
    assert region is not None
    steps = {section: _section_step(section, number) for number, section in enumerate(region.tape.sections)}

    def run(*inputs: Value, observer: Observer | None = None) -> tuple[Value, ...]:
        if observer is None:
            return tuple(region.launch_for(inputs)(*inputs))

        def observe(section: Section, n_bytes: int, work: Callable[[], None]) -> None:
            written = [np.broadcast_to(np.uint8(0), n_bytes)]
            observer.begin_step(steps[section], ())
            work()
            observer.end_step(steps[section], written)

        return region.run_in_sections(inputs, observe)

    return Call(run, region.input_names, region.output_names, (), "native", nested=True)


def _section_step(section: Section, number: int) -> Step:
    names = (*(name for node in section.nodes for name in node.outputs), str(number))
    return Step(tuple, (), (), (), section.nodes, (), names, section.label, nested=False)

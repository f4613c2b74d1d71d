"""What a session knows of its model once it has parsed it. A warm start never imports this."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import onnx

from onnxloom.compat.descriptions import inferred_outputs, node_arg
from onnxloom.errors import FeedError, listed
from onnxloom.executable.signature import Input, ModelMetadata, NodeArg, Signature
from onnxloom.graph.load import ModelSource
from onnxloom.graph.model import Graph, Model
from onnxloom.graph.type_protos import readable
from onnxloom.kernels.optimizers import TRAINING
from onnxloom.opset.prepare import LAST_IR_WITHOUT_DEFAULTS, prepare_model
from onnxloom.opset.randomness import Streams
from onnxloom.opset.schemas import newest_opsets
from onnxloom.passes.half_floats import with_wide_intermediates
from onnxloom.passes.streams import with_numbered_streams
from onnxloom.passes.zipmap import strip_zipmaps
from onnxloom.runtime.planner import Operators, Planner
from onnxloom.runtime.program import NumpyProgram, select
from onnxloom.runtime.variants import VariantMode, declared_variant

if TYPE_CHECKING:
    from onnxloom.compiler.program import Program
    from onnxloom.compiler.targets.target import Target


class ParsedModel:
    """`graph` is the one that runs, which may lack the model's ZipMaps. `main` gives its outputs on NumPy."""

    def __init__(
        self,
        source: ModelSource | Model,
        operators: Operators,
        zipmap: bool,
        threads: int,
        streams: Streams | None = None,
    ) -> None:
        streams = streams or Streams()
        self.model = _without_gradient_nodes(prepare_model(source, operators), operators)
        self.graph, self._planner, self._threads = self.model.graph, Planner(operators, streams=streams), threads
        opset = self.model.opsets.get("", newest_opsets()[""])
        if not zipmap:
            self.graph = strip_zipmaps(self.graph, opset)
        self._planner.check_supported(self.graph)
        numbered = with_numbered_streams(self.graph, operators, seed_all=streams.seed is not None)
        self.operators = operators
        self.running = with_wide_intermediates(numbered, opset, operators)
        self.main = self.program(self.graph.output_names, frozenset())

    def program(self, outputs: Sequence[str], overridden: frozenset[str]) -> NumpyProgram:
        self.check_values(outputs)
        return self.program_of(self.running, outputs, overridden)

    def program_of(self, graph: Graph, outputs: Sequence[str], overridden: frozenset[str]) -> NumpyProgram:
        """`graph` is the `running` one, or a rewriting of it."""
        return NumpyProgram(select(graph, outputs, overridden), self._planner, self._threads)

    def check_values(self, names: Sequence[str]) -> None:
        if unknown := [name for name in names if name not in self.graph.local_names]:
            known = listed(self.graph.output_names)
            raise FeedError(f"The model has no value {listed(unknown)}. Its outputs are {known}.")

    def simplified(self, graph: Graph) -> Graph:
        """A selection from `graph`, as the compiler takes it."""
        from onnxloom.passes.simplify import simplify

        return simplify(graph, self.model.opsets, self._planner.operators, for_compiler=True)

    def lowered(self, target: Target, mode: VariantMode = VariantMode.USUAL) -> Program:
        """The main graph, for feeds of the types that it declares."""
        from onnxloom.compiler.pipeline import lower_variant

        variant = declared_variant((info.type for info in self.main.graph.inputs), mode)
        operators, may_guess = self._planner.operators, mode is not VariantMode.GENERAL
        return lower_variant(self.simplified_main, variant, operators, target, may_guess=may_guess)

    @cached_property
    def simplified_main(self) -> Graph:
        return self.simplified(self.main.graph)

    def signature(self) -> Signature:
        graph, has_defaults = self.graph, self.model.ir_version > LAST_IR_WITHOUT_DEFAULTS
        return Signature(
            tuple(node_arg(info) for info in graph.inputs if info.name not in graph.initializers),
            tuple(map(node_arg, graph.outputs)),
            tuple(node_arg(info) for info in graph.inputs if info.name in graph.initializers and has_defaults),
            graph.input_names,
            tuple(Input(info.name, info.type) for info in self.main.graph.inputs),
            _metadata(self.model),
        )

    def inferred_outputs(self) -> tuple[NodeArg, ...]:
        """The signature has only what the model declares, which is all that a run needs."""
        return inferred_outputs(self.graph, [*self._planner.operators])


def _without_gradient_nodes(model: Model, operators: Operators) -> Model:
    nodes = (node for graph in model.graph.walk() for node in graph.nodes) if TRAINING in model.opsets else ()
    if (TRAINING, "Gradient") in operators or not any(node.is_op("Gradient", domain=TRAINING) for node in nodes):
        return model
    from onnxloom.gradients.operator import expand_gradient_nodes

    return expand_gradient_nodes(model)


def _metadata(model: Model) -> ModelMetadata:
    notes = onnx.ModelProto.FromString(model.annotations)
    return ModelMetadata(
        notes.producer_name,
        model.graph.name,
        onnx.GraphProto.FromString(model.graph.annotations).doc_string,
        notes.domain,
        notes.doc_string,
        notes.model_version,
        {readable(entry.key): readable(entry.value) for entry in notes.metadata_props},
    )

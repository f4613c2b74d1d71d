"""InferenceSession."""

from __future__ import annotations

import copy
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from onnxloom.errors import FeedError, OnnxLoomError, listed, quoted
from onnxloom.graph.load import ModelSource
from onnxloom.graph.model import Model
from onnxloom.graph.save import from_portable, to_portable
from onnxloom.kernels.optimizers import TRAINING
from onnxloom.opset.prepare import LAST_IR_WITHOUT_DEFAULTS, prepare_model
from onnxloom.opset.schemas import newest_opsets
from onnxloom.passes.zipmap import strip_zipmaps
from onnxloom.runtime.blas import available_cores
from onnxloom.runtime.compiled_program import CompiledProgram
from onnxloom.runtime.metadata import CPU_PROVIDER, ModelMetadata, NodeArg, SessionOptions, model_metadata, node_arg
from onnxloom.runtime.plan import Observer
from onnxloom.runtime.planner import Operators, Planner
from onnxloom.runtime.program import Program, select
from onnxloom.values import Value

if TYPE_CHECKING:
    from onnxloom.inspection.profile import Profile
    from onnxloom.inspection.trace import Trace

_ENGINES = ("compiled", "numpy")
_PICKLE_FORMAT = 1
_MOST_CACHED_PROGRAMS = 32
_NONE = frozenset[str]()


class InferenceSession:
    """A model, ready to run. One session serves several threads at once.

    `engine` is "compiled" or "numpy". `threads=None` uses the cores available to the process. `zipmap=False`
    returns class probabilities as an array. `operators` maps (domain, operator) to a kernel of your own.
    """

    def __init__(
        self,
        model: ModelSource | Model,
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Any]] | None = None,
        provider_options: Any = None,
        *,
        engine: str = "compiled",
        threads: int | None = None,
        zipmap: bool = True,
        operators: Operators | None = None,
    ) -> None:
        if engine not in _ENGINES:
            raise OnnxLoomError(f"The engine must be 'compiled' or 'numpy', not {quoted(engine)}.")
        _check_providers(providers)
        if threads is None:
            threads = getattr(sess_options, "intra_op_num_threads", 0) or None
        if threads is not None and not (hasattr(threads, "__index__") and threads >= 1):
            raise OnnxLoomError(f"threads must be a positive integer or None, not {threads!r}.")
        self._engine, self._requested_threads, self._zipmap = engine, threads, zipmap
        self._threads = int(threads or available_cores())
        self._operators = _checked_operators(operators or {})
        self._model = _without_gradient_nodes(prepare_model(model, self._operators), self._operators)
        self._graph = self._model.graph
        if not zipmap:
            self._graph = strip_zipmaps(self._graph, self._model.opsets.get("", newest_opsets()[""]))
        Planner(self._operators).check_supported(self._graph)
        self._plain_inputs = frozenset(self._graph.input_names).difference(self._graph.initializers)
        self._programs: dict[tuple[tuple[str, ...], frozenset[str]], Program] = {}
        self._main = self._program(self._graph.output_names, frozenset())

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Value], run_options: Any = None
    ) -> list[Value]:
        """The values named, which may be any of the main graph's; None gives the model's outputs."""
        if type(input_feed) is dict and input_feed.keys() == self._plain_inputs:
            if output_names is None:
                return self._main.run(input_feed)
            return self._program(_checked_names(output_names) or self._graph.output_names, _NONE).run(input_feed)
        return self._program_for(output_names, input_feed).run(input_feed)

    def trace(
        self,
        feeds: Mapping[str, Value],
        *,
        names: str | Iterable[str] | None = None,
        operators: str | Iterable[str] | None = None,
        iterations: int | Container[int] | None = None,
        values: bool = True,
        partial: bool = False,
    ) -> Trace:
        """Every value of a run of the graph as it is written, those of each branch and iteration included.

        `names` and `operators` keep the values that match, where * stands for any text. `iterations` keeps the
        first few iterations of each loop, or those listed. `values=False` keeps summaries only. With `partial=True`
        a node that fails ends the trace, and its error is `trace.error`.
        """
        from onnxloom.inspection.trace import record_trace

        # The trace outlives the call, so it must not share memory with the caller's arrays.
        own = {name: copy.deepcopy(value) for name, value in feeds.items()} if isinstance(feeds, Mapping) else feeds
        filters = names, operators, iterations, values, partial
        return record_trace(self._graph, lambda observer: self._observe(own, observer, as_written=True), *filters)

    def profile(self, feeds: Mapping[str, Value], *, runs: int = 3) -> Profile:
        """The time and bytes of each step that this session's engine takes: the mean of `runs`, after a warm-up."""
        from onnxloom.inspection.profile import record_profile

        return record_profile(lambda observer: self._observe(feeds, observer, as_written=False), runs)

    def get_inputs(self) -> list[NodeArg]:
        return [node_arg(info) for info in self._graph.inputs if info.name in self._plain_inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [node_arg(info) for info in self._graph.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        if self._model.ir_version <= LAST_IR_WITHOUT_DEFAULTS:
            return []
        return [node_arg(info) for info in self._graph.inputs if info.name not in self._plain_inputs]

    def get_modelmeta(self) -> ModelMetadata:
        return model_metadata(self._model)

    def get_providers(self) -> list[str]:
        return [CPU_PROVIDER]

    def __repr__(self) -> str:
        return f"InferenceSession({quoted(self._graph.name)}, engine={self._engine!r}, threads={self._threads})"

    def __getstate__(self) -> dict[str, Any]:
        options = {"engine": self._engine, "threads": self._requested_threads, "zipmap": self._zipmap}
        return {"format": _PICKLE_FORMAT, "model": to_portable(self._model), "operators": self._operators, **options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _PICKLE_FORMAT:
            raise OnnxLoomError("This session was pickled by a newer onnxloom. Upgrade onnxloom to open it.")
        options = {key: state[key] for key in ("engine", "threads", "zipmap", "operators")}
        InferenceSession.__init__(self, from_portable(*state["model"]), **options)

    def _observe(self, feeds: Mapping[str, Value], observer: Observer, as_written: bool) -> dict[str, Value]:
        """Runs under `observer`, and gives the outputs. As written, every node runs alone, the unneeded ones too."""
        program = self._program_for(None, feeds)
        if as_written:
            graph = self._graph
            read = {name for node in graph.nodes for name in node.reads}
            unread = (name for name in (*feeds, *graph.producers) if name not in read)
            ends = tuple(dict.fromkeys((*graph.output_names, *unread)))
            program = Program(select(graph, ends, frozenset(feeds)), Planner(self._operators), self._threads)
        return dict(zip(program.graph.output_names, program.execute(program.inputs_from(feeds), observer), strict=True))

    def _program_for(self, output_names: Sequence[str] | None, feeds: Mapping[str, Value]) -> Program:
        if not isinstance(feeds, Mapping):
            raise FeedError(f"Feeds are a dict from input names to values, not a {type(feeds).__name__}.")
        outputs = _checked_names(output_names) or self._graph.output_names
        overridden = frozenset(feeds.keys() - self._plain_inputs)
        if unknown := overridden.difference(self._graph.input_names):
            inputs = listed(arg.name for arg in self.get_inputs()) or "none"
            raise FeedError(f"The model has no input {listed(sorted(unknown, key=str))}. Its inputs are {inputs}.")
        return self._program(outputs, overridden)

    def _program(self, outputs: tuple[str, ...], overridden: frozenset[str]) -> Program:
        program = self._programs.get((outputs, overridden))
        if program is None:
            if unknown := [name for name in outputs if name not in self._graph.local_names]:
                known = listed(self._graph.output_names)
                raise FeedError(f"The model has no value {listed(unknown)}. Its outputs are {known}.")
            if len(self._programs) >= _MOST_CACHED_PROGRAMS:
                self._programs = {(self._graph.output_names, frozenset()): self._main}
            parts = select(self._graph, outputs, overridden), Planner(self._operators), self._threads
            program = CompiledProgram(*parts, self._model.opsets) if self._engine == "compiled" else Program(*parts)
            self._programs[outputs, overridden] = program
        return program


def _without_gradient_nodes(model: Model, operators: Operators) -> Model:
    nodes = (node for graph in model.graph.walk() for node in graph.nodes) if TRAINING in model.opsets else ()
    if (TRAINING, "Gradient") in operators or not any(node.is_op("Gradient", domain=TRAINING) for node in nodes):
        return model
    from onnxloom.gradients.operator import expand_gradient_nodes

    return expand_gradient_nodes(model)


def _checked_names(names: Sequence[str] | None) -> tuple[str, ...]:
    if isinstance(names, str):
        raise FeedError(f"The outputs are a list of names: write [{quoted(names)}].")
    try:
        hash(outputs := () if names is None else tuple(names))
    except TypeError:
        raise FeedError(f"The outputs are a list of names or None, not {quoted(names)}.") from None
    return outputs


def _check_providers(providers: Sequence[str | tuple[str, Any]] | None) -> None:
    given = [providers] if isinstance(providers, str) else providers or [CPU_PROVIDER]
    names = [provider if isinstance(provider, str) else provider[0] for provider in given]
    if CPU_PROVIDER not in names:
        raise OnnxLoomError(f"Only the CPU is used, so providers must include {CPU_PROVIDER!r}; got {listed(names)}.")


def _checked_operators(operators: Operators) -> Operators:
    for key, function in operators.items():
        if not (isinstance(key, tuple) and len(key) == 2 and callable(function)):
            raise OnnxLoomError(f"operators maps (domain, operator) to a function; {quoted(key)} does not.")
    return {("" if domain == "ai.onnx" else domain, name): function for (domain, name), function in operators.items()}

"""InferenceSession."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from onnxloom.compat.methods import CompatibleSession
from onnxloom.compat.settings import check_keywords
from onnxloom.compiler.targets.target import checked_precision, host_target
from onnxloom.errors import ModelError, OnnxLoomError, quoted
from onnxloom.executable.plan import Observer
from onnxloom.executable.session import Request, thread_count
from onnxloom.executable.signature import NodeArg
from onnxloom.forks import delaying_forks
from onnxloom.runtime.cache import Cache
from onnxloom.runtime.compiled import CompilerWarning
from onnxloom.runtime.in_place import InPlaceProgram
from onnxloom.runtime.programs import CompiledPrograms, NumpyPrograms
from onnxloom.runtime.source import Source
from onnxloom.values import Value

if TYPE_CHECKING:
    from onnxloom.compat.options import SessionOptions
    from onnxloom.graph.load import ModelSource
    from onnxloom.graph.model import Model
    from onnxloom.inspection.runs.profile import Profile
    from onnxloom.inspection.runs.trace import Trace
    from onnxloom.runtime.model import ParsedModel
    from onnxloom.runtime.planner import Operators
    from onnxloom.runtime.streaming import StreamPrograms
    from onnxloom.state.stream import Stream

_ENGINES = ("compiled", "numpy")
_PICKLE_FORMAT = 1
_MOST_DONATING = 8


class InferenceSession(CompatibleSession):
    """A model, ready to run. One session serves several threads at once.

    `engine` is "compiled" or "numpy". `threads=None` uses the cores available to the process. `zipmap=False`
    returns class probabilities as an array. `operators` maps (domain, operator) to a kernel of your own.
    `cache=None` writes to the cache on disk only for a model that is given as a path; True and False decide for any.
    `matmul_precision="high"` lets the compiled engine multiply by a network's weights in int16.
    """

    def __init__(
        self,
        model: ModelSource | Model | Source | None = None,
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Any]] | None = None,
        provider_options: Any = None,
        *,
        engine: str = "compiled",
        threads: int | None = None,
        zipmap: bool = True,
        operators: Operators | None = None,
        cache: bool | None = None,
        matmul_precision: str = "highest",
        path_or_bytes: ModelSource | None = None,
        **keywords: Any,
    ) -> None:
        check_keywords(keywords, ("engine", "threads", "zipmap", "operators", "cache", "matmul_precision"))
        if (model is None) == (path_or_bytes is None):
            raise ModelError("A session needs one model: a path, bytes or a ModelProto, as `model` or `path_or_bytes`.")
        model = path_or_bytes if model is None else model
        if engine not in _ENGINES:
            raise OnnxLoomError(f"The engine must be 'compiled' or 'numpy', not {quoted(engine)}.")
        self._matmul_precision = checked_precision(matmul_precision)
        settings = self._configure(model, sess_options, providers)
        threads = settings.threads if threads is None else threads
        self._engine, self._requested_threads, self._zipmap = engine, threads, zipmap
        self._threads, self._operators = thread_count(threads), _checked_operators(operators or {})
        if engine == "compiled" and host_target() is None:
            warnings.warn("Models run on NumPy, since no code can be made for this processor.", CompilerWarning, 2)
        with delaying_forks():
            # Weights that the options give come from memory, whatever the path.
            path = None if settings.gives_weights else self._model_path
            self._cache = model.cache if isinstance(model, Source) else Cache(cache, path)
            self._maker = self._new_maker(settings.edited(model))
            self._begin(self._maker.signature)
            if settings.needs_graph:
                settings.use_graph(self._parsed.model)
        self._donating: dict[object, InPlaceProgram] = {}
        self._streaming: dict[object, StreamPrograms] = {}
        self._start_recording()

    def _new_maker(self, model: ModelSource | Model | Source) -> CompiledPrograms | NumpyPrograms:
        options = self._operators, self._zipmap, self._threads
        if self._engine == "numpy" or host_target() is None:
            return NumpyPrograms(model, *options)
        source = model if isinstance(model, Source) else Source(model, self._cache)
        return CompiledPrograms(source, *options, self._matmul_precision)

    @property
    def _parsed(self) -> ParsedModel:
        return self._maker.model.parsed

    def _new_program(self, request: Request) -> Any:
        outputs, differences = request
        plain = self._plain_inputs
        return self._recorded(self._maker.program(outputs, differences - plain, differences & plain))

    def _donating_program(
        self, outputs: Sequence[str], fed: Iterable[str], donated: Mapping[str, str]
    ) -> InPlaceProgram:
        """One that leaves outputs in the arrays of the inputs that are `donated` to them, for feeds of these names."""
        key = tuple(outputs), frozenset(fed) - self._plain_inputs, tuple(donated.items())
        if (program := self._donating.get(key)) is None:
            fastest = self._maker.fastest(self._parsed.program(*key[:2]), (key[0], sorted(key[1])), donated)
            program = InPlaceProgram(self._recorded(fastest), outputs, donated)
            self._donating = dict([*self._donating.items(), (key, program)][-_MOST_DONATING:])
        return program

    def stream(self, state: Mapping[str, str] | None = None) -> Stream:
        """Runs that keep their state between them, such as a decoder's cache, which then grows in place.

        `state` has, for each input that is state, the output that is its next value. None pairs `past_key_values.*`
        and `past*` with `present*`. A state starts empty, or as zeros where its size is fixed.
        """
        return self._stream(state)

    def _stream(self, state: Mapping[str, str] | None, last_only: str | None = None) -> Stream:
        """The output `last_only` may then be computed for the last token alone."""
        with delaying_forks():
            from onnxloom.runtime.streaming import StreamPrograms
            from onnxloom.state.pairs import checked_pairs
            from onnxloom.state.stream import Stream

            pairs = checked_pairs(self._signature, state)
            if (programs := self._streaming.get(key := (tuple(pairs.items()), last_only))) is None:
                programs = StreamPrograms(self._maker, pairs, last_only, self._recorded)
                programs = self._streaming.setdefault(key, programs)
        return Stream(programs.step_for)

    def get_outputs(self) -> list[NodeArg]:
        """With the types and sizes that inference adds to those declared."""
        return copy.deepcopy([*self._maker.outputs])

    def trace(
        self,
        feeds: Mapping[str, Value] | Any,
        *,
        names: str | Iterable[str] | None = None,
        operators: str | Iterable[str] | None = None,
        iterations: int | Container[int] | None = None,
        values: bool = True,
        partial: bool = False,
        keep: str | Iterable[object] | None = (),
        columns: str | Iterable[object] | None = None,
    ) -> Trace:
        """Every value of a run of the graph as it is written, those of each branch and iteration included.

        `names` and `operators` keep the values that match, where * stands for any text. `iterations` keeps the
        first few iterations of each loop, or those listed. `values=False` keeps summaries only. With `partial=True`
        a node that fails ends the trace, and its error is `trace.error`. A data frame is read as `score` reads it.
        """
        from onnxloom.inspection.runs.trace import ColumnOptions, Filters, record_trace

        return record_trace(
            self, feeds, Filters(names, operators, iterations, values), partial, ColumnOptions(keep, columns)
        )

    def profile(self, feeds: Mapping[str, Value], *, runs: int = 3) -> Profile:
        """The time and bytes of each step that this session's engine takes: the mean of `runs`, after a warm-up."""
        from onnxloom.inspection.runs.profile import profile_session

        return profile_session(self, feeds, runs)

    def __repr__(self) -> str:
        name = quoted(self._signature.metadata.graph_name)
        return f"InferenceSession({name}, engine={self._engine!r}, threads={self._threads})"

    def __getstate__(self) -> dict[str, Any]:
        from onnxloom.graph.save import to_portable

        options = {"engine": self._engine, "threads": self._requested_threads, "zipmap": self._zipmap}
        return {
            "format": _PICKLE_FORMAT,
            "model": to_portable(self._parsed.model),
            "operators": self._operators,
            "cache": (self._cache.choice, self._cache.model_path, self._cache.is_private),
            "matmul_precision": self._matmul_precision,
            **options,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        from onnxloom.graph.save import from_portable

        if state["format"] > _PICKLE_FORMAT:
            raise OnnxLoomError("This session was pickled by a newer onnxloom. Upgrade onnxloom to open it.")
        options = {key: state[key] for key in ("engine", "threads", "zipmap", "operators")}
        model = from_portable(*state["model"])
        # By default the cache is written only where the model's file is there too.
        cache = Cache(*state.get("cache", [None]))
        source = Source(model, cache) if state["engine"] == "compiled" else model
        InferenceSession.__init__(self, source, matmul_precision=state.get("matmul_precision", "highest"), **options)
        self._cache = cache

    def _run_every_node(self, feeds: Mapping[str, Value], observer: Observer) -> dict[str, Value]:
        """Each runs alone, on NumPy, and the unneeded ones too. Gives the values that no node reads."""
        self._program_for(None, feeds)
        graph = self._parsed.graph
        read = {name for node in graph.nodes for name in node.reads}
        unread = (name for name in (*feeds, *graph.producers) if name not in read)
        ends = tuple(dict.fromkeys((*graph.output_names, *unread)))
        return dict(zip(ends, self._parsed.program(ends, frozenset(feeds)).run(feeds, observer), strict=True))


def _checked_operators(operators: Operators) -> Operators:
    for key, function in operators.items():
        if not (isinstance(key, tuple) and len(key) == 2 and callable(function)):
            raise OnnxLoomError(f"operators maps (domain, operator) to a function; {quoted(key)} does not.")
    return {("" if domain == "ai.onnx" else domain, name): function for (domain, name), function in operators.items()}

"""A graph on the compiled engine: its executables, found or made when inputs of a new kind arrive."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from onnxloom.compiler.lock import compiler_lock
from onnxloom.errors import OnnxLoomError
from onnxloom.executable.format import Executable, Foreign, Variant
from onnxloom.executable.image import UnmappableError, check_executable_memory, mapped
from onnxloom.executable.load import Loaded, fits
from onnxloom.executable.plan import AssumptionError, BadIndexError, NodeLike, Observer, Plan, Step
from onnxloom.opset.randomness import RANDOM_OPERATORS, Streams, attempt
from onnxloom.runtime.blas import quiet_numpy
from onnxloom.runtime.cache import NewFile
from onnxloom.runtime.store import Store
from onnxloom.runtime.variants import VariantMode, declared_variant, is_fully_declared, variant_of
from onnxloom.values import Value, ValueType

if TYPE_CHECKING:
    from onnxloom.graph.model import Graph
    from onnxloom.runtime.planner import Operators

# Past these, the oldest is dropped. It is still in the cache.
_MOST_EXECUTABLES, _MOST_PLANS = 16, 32
# By themselves, or in their bodies.
_MAY_DRAW = (*RANDOM_OPERATORS, "Dropout", "If", "Loop", "Scan", "SequenceMap")


class CompilerWarning(RuntimeWarning):
    """A graph, or a numeric node of it, runs on NumPy."""


class Engine(NamedTuple):
    """What all the compiled graphs of a session share. `warned` has the reasons that it has given for using NumPy."""

    store: Store
    operators: Operators
    threads: int
    streams: Streams
    warned: set[str]

    def warn_of_numpy(self, subject: str, reason: str) -> None:
        if reason not in self.warned:
            self.warned.add(reason)
            warnings.warn(f"{subject} runs on NumPy, which is slower, because {reason}.", CompilerWarning, stacklevel=2)


class Served(NamedTuple):
    """An executable in memory, the context that its NumPy kernels need, and its plans by the outputs that they give."""

    loaded: Loaded
    context: Callable[[], AbstractContextManager[Any]]
    plans: dict[tuple[int, ...], Plan]
    is_general: bool

    def plan(self, positions: tuple[int, ...]) -> Plan:
        if (plan := self.plans.get(positions)) is None:
            if len(self.plans) >= _MOST_PLANS:
                self.plans.clear()
            plan = self.plans[positions] = self.loaded.plan(positions)
        return plan


class CompiledGraph:
    """`request` tells it from the session's other graphs. `graph` gives it simplified, if it must be compiled.

    `donated` has, by the position of an output, the input that it may overwrite.
    """

    def __init__(
        self,
        engine: Engine,
        request: object,
        declared: Sequence[ValueType | None],
        graph: Callable[[], Graph],
        donated: Mapping[int, str] | None = None,
    ) -> None:
        self.donated = donated or {}
        self.engine, self._request, self._declared, self._graph = engine, request, declared, graph
        # By the variant, and whether it is the general program. A text is the reason why there is no executable.
        self._variants: dict[tuple[Variant, bool], Served | str] = {}
        self._latest: Served | None = None

    def prepare(self) -> None:
        """Compiles ahead of the first run, if the declarations tell for what."""
        if all(map(is_fully_declared, self._declared)):
            served = self._served(declared_variant(self._declared), is_general=False)
            self._latest = served if isinstance(served, Served) else None

    def run(
        self,
        inputs: Sequence[Value],
        positions: tuple[int, ...],
        observer: Observer | None,
        fitting: Served | None = None,
    ) -> tuple[Served, list[Value]]:
        """The executable that served, and the outputs at `positions`. One that is known to be `fitting` is tried first.

        Raises AssumptionError if the inputs fit no code that can be made.
        """
        refusals: dict[int, AssumptionError] = {}
        for served in self._candidates(inputs, fitting, refusals):
            if id(served) in refusals:
                continue
            try:
                if isinstance(served, str):
                    raise AssumptionError(served)
                if served is not fitting and not fits(served.loaded.executable.variant, inputs):
                    raise AssumptionError("the code needs sizes of the inputs to be equal", may_be_guess=True)
                is_new = positions not in served.plans
                with served.context():
                    results = served.plan(positions).run(inputs, observer)
            except BadIndexError:
                raise
            except AssumptionError as error:
                # Its traceback would keep the run's arrays alive.
                refusals[id(served)] = AssumptionError(str(error), may_be_guess=error.may_be_guess)
                continue
            if is_new:
                self._warn_of_nodes(served.loaded.executable)
            if not served.is_general:
                self._latest = served
            return served, results
        raise AssumptionError(str([*refusals.values()][-1]))

    def _candidates(
        self, inputs: Sequence[Value], fitting: Served | None, refusals: Mapping[int, AssumptionError]
    ) -> Iterator[Served | str]:
        if fitting is not None:
            yield fitting
        elif (latest := self._latest) and fits(latest.loaded.executable.variant, inputs):
            yield latest
        for mode in VariantMode:
            # Feeds that are invalid get their error without waiting for more code.
            if mode is not VariantMode.GENERAL or [*refusals.values()][-1].may_be_guess:
                yield self._served(variant_of(inputs, self._declared, mode), is_general=mode is VariantMode.GENERAL)

    def _served(self, variant: Variant, *, is_general: bool) -> Served | str:
        if (served := self._variants.get(key := (variant, is_general))) is None:
            with compiler_lock:
                served = self._variants.get(key) or self._load(variant, is_general)
                self._variants = dict([*self._variants.items(), (key, served)][-_MOST_EXECUTABLES:])
        return served

    def _warn_of_nodes(self, executable: Executable) -> None:
        steps = executable.program.steps
        left = [(step.origins[0], step.action) for step in steps if isinstance(step.action, Foreign)]
        if numeric := [(node, action.reason) for node, action in left if action.is_numeric and action.reason]:
            (node, reason), others = numeric[0], len({node for node, _ in numeric}) - 1
            more = f"; `onnxloom show` lists {others:,} more" if others else ""
            self.engine.warn_of_numpy(f"The {node}", reason + more)

    def _load(self, variant: Variant, is_general: bool) -> Served | str:
        engine, store = self.engine, self.engine.store
        try:
            check_executable_memory()
            request = self._request, variant, is_general
            executable = store.executable(request, partial(self._compile, variant, is_general))
            assert executable.image is not None
            pools = [store.pools[name] for name in executable.pools]
            loaded = Loaded(executable, mapped(executable.image), pools, engine.threads, partial(_host, engine))
            foreign = [step.origins[0] for step in executable.program.steps if isinstance(step.action, Foreign)]
            return Served(loaded, _numpy_context(foreign, engine.threads), {}, is_general)
        except MemoryError:
            return "there was not enough memory to compile it"
        except (UnmappableError, _UncompilableError) as error:
            return str(error)

    def _compile(self, variant: Variant, is_general: bool, pool: NewFile) -> Executable:
        from onnxloom.compiler.encoding.constants import Constants
        from onnxloom.compiler.encoding.steps import Encoder
        from onnxloom.compiler.llvm.link import link
        from onnxloom.compiler.pipeline import lower_variant, run_stages
        from onnxloom.dims import TooComplexError

        store = self.engine.store
        try:
            graph, operators = self._graph(), self.engine.operators
            program = lower_variant(graph, variant, operators, store.target, may_guess=not is_general)
            program.donated = {program.outputs[position]: name for position, name in self.donated.items()}
            encoder = Encoder(store.target, Constants(pool, store.pieces))
            executable = encoder.executable(run_stages(program))
            return executable._replace(image=link(encoder.functions, store.target))
        except TooComplexError:
            raise _UncompilableError("the formulas of its sizes are too complex") from None
        except (OnnxLoomError, MemoryError, Warning):
            raise
        except Exception as error:
            message = f"The compiler failed ({error!r:.200}), so this graph runs on NumPy. Please report it."
            warnings.warn(message, CompilerWarning, stacklevel=2)
            self.engine.warned.add(reason := f"the compiler failed ({error!r:.200})")
            raise _UncompilableError(reason) from None


def _numpy_context(nodes: Sequence[NodeLike], threads: int) -> Callable[[], AbstractContextManager[Any]]:
    quiet = quiet_numpy(nodes, threads)
    if not any(node.op_type in _MAY_DRAW for node in nodes):
        return quiet

    @contextmanager
    def undoing_draws() -> Iterator[None]:
        with quiet(), attempt():
            yield

    return undoing_draws


def _host(engine: Engine, action: Foreign) -> Step:
    from onnxloom.runtime.foreign import foreign_step

    return foreign_step(action, engine)


class _UncompilableError(Exception):
    """Its text is the reason."""

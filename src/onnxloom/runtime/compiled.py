"""A graph on the compiled engine: its executables, found or made when inputs of a new kind arrive."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from onnxloom.compiler.lock import compiler_lock
from onnxloom.errors import OnnxLoomError
from onnxloom.executable.format import Executable, Foreign, Variant
from onnxloom.executable.image import UnmappableError, check_executable_memory, mapped
from onnxloom.executable.load import Loaded, all_steps, fits
from onnxloom.executable.plan import AssumptionError, BadIndexError, NodeLike, Observer, Plan, Step
from onnxloom.opset.randomness import RANDOM_OPERATORS, Streams, attempt
from onnxloom.runtime.blas import quiet_numpy
from onnxloom.runtime.cache import NewFile
from onnxloom.runtime.store import Store
from onnxloom.runtime.variants import variant_of
from onnxloom.values import Value, ValueType

if TYPE_CHECKING:
    from onnxloom.graph.model import Graph
    from onnxloom.runtime.planner import Operators

# Past these, the oldest is dropped. It is still in the cache.
_MOST_EXECUTABLES, _MOST_PLANS = 16, 32
# By themselves, or in their bodies.
_MAY_DRAW = (*RANDOM_OPERATORS, "Dropout", "If", "Loop", "Scan", "SequenceMap")


class CompilerWarning(RuntimeWarning):
    """A graph cannot be compiled, and runs on NumPy instead."""


class Engine(NamedTuple):
    """What all the compiled graphs of a session share."""

    store: Store
    operators: Operators
    threads: int
    streams: Streams


class Served(NamedTuple):
    """An executable in memory, the context that its NumPy kernels need, and its plans by the outputs that they give."""

    loaded: Loaded
    context: Callable[[], AbstractContextManager[Any]]
    plans: dict[tuple[int, ...], Plan]

    def plan(self, positions: tuple[int, ...]) -> Plan:
        if (plan := self.plans.get(positions)) is None:
            if len(self.plans) >= _MOST_PLANS:
                self.plans.clear()
            plan = self.plans[positions] = self.loaded.plan(positions)
        return plan


class CompiledGraph:
    """`request` tells it from the session's other graphs. `graph` gives it simplified, if it must be compiled."""

    def __init__(
        self, engine: Engine, request: object, declared: Sequence[ValueType | None], graph: Callable[[], Graph]
    ) -> None:
        self._engine, self._request, self._declared, self._graph = engine, request, declared, graph
        # A text is the reason why there is no executable.
        self._variants: dict[Variant, Served | str] = {}
        self._latest: Served | None = None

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
        tried, refusal = list[Served | str](), None
        for served in self._candidates(inputs, fitting):
            if any(served is other for other in tried):
                continue
            tried.append(served)
            try:
                if isinstance(served, str):
                    raise AssumptionError(served)
                if served is not fitting and not fits(served.loaded.executable.variant, inputs):
                    raise AssumptionError("the code needs sizes of the inputs to be equal")
                with served.context():
                    results = served.plan(positions).run(inputs, observer)
            except BadIndexError:
                raise
            except AssumptionError as error:
                refusal = str(error)
                continue
            self._latest = served
            return served, results
        raise AssumptionError(str(refusal))

    def _candidates(self, inputs: Sequence[Value], fitting: Served | None) -> Iterator[Served | str]:
        if fitting is not None:
            yield fitting
        elif (latest := self._latest) and fits(latest.loaded.executable.variant, inputs):
            yield latest
        for fix_ones in (False, True):
            variant = variant_of(inputs, self._declared, fix_ones=fix_ones)
            if (served := self._variants.get(variant)) is None:
                with compiler_lock:
                    served = self._variants.get(variant) or self._load(variant)
                    self._variants = dict([*self._variants.items(), (variant, served)][-_MOST_EXECUTABLES:])
            yield served

    def _load(self, variant: Variant) -> Served | str:
        engine, store = self._engine, self._engine.store
        try:
            check_executable_memory()
            executable = store.executable((self._request, variant), lambda bank: self._compile(variant, bank))
            assert executable.image is not None
            banks = [store.banks[name] for name in executable.banks]
            loaded = Loaded(executable, mapped(executable.image), banks, engine.threads, partial(_host, engine))
            foreign = [step.origins[0] for step in all_steps(executable.program) if isinstance(step.action, Foreign)]
            return Served(loaded, _numpy_context(foreign, engine.threads), {})
        except UnmappableError as error:
            warnings.warn(f"Models run on NumPy, which is slower, because {error}.", CompilerWarning, stacklevel=2)
            return str(error)
        except MemoryError:
            return "there was not enough memory to compile it"
        except _UncompilableError as error:
            return str(error)

    def _compile(self, variant: Variant, bank: NewFile) -> Executable:
        from onnxloom.compiler.constants import Constants
        from onnxloom.compiler.llvm.link import link
        from onnxloom.compiler.pipeline import compile_lowered, lower_variant
        from onnxloom.dims import TooComplexError

        store = self._engine.store
        try:
            lowered, variant = lower_variant(self._graph(), variant, self._engine.operators, store.target)
            executable, functions = compile_lowered(lowered, variant, Constants(bank, store.pieces))
            return executable._replace(image=link(functions, store.target))
        except TooComplexError:
            raise _UncompilableError("the formulas of its sizes are too complex") from None
        except (OnnxLoomError, MemoryError, Warning):
            raise
        except Exception as error:
            message = f"The compiler failed ({error!r:.200}), so this graph runs on NumPy. Please report it."
            warnings.warn(message, CompilerWarning, stacklevel=2)
            raise _UncompilableError(f"the compiler failed ({error!r:.200})") from None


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

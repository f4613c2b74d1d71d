"""Stream: runs of a session that pass their state on."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from onnxloom.dims import evaluate
from onnxloom.errors import FeedError, RunError
from onnxloom.executable.feeds import checked_feed
from onnxloom.executable.session import check_mapping, checked_names
from onnxloom.executable.stopping import run_stoppable
from onnxloom.state.caches import Saved
from onnxloom.state.layout import Layout
from onnxloom.values import Value


class Step(NamedTuple):
    """`run` gives the values `outputs`, and `probe` the values `probes`. Both take feeds for the layout's graph.

    The caller has asked for `names`.
    """

    layout: Layout
    names: tuple[str, ...]
    outputs: tuple[str, ...]
    run: Callable[[Mapping[str, Value]], list[Value]]
    probes: tuple[str, ...]
    probe: Callable[[Mapping[str, Value]], list[Value]]


class _State(NamedTuple):
    """`kept` is by the inputs of the layout's graph: plain states, buffers, and the numbers of tokens held."""

    layout: Layout
    kept: dict[str, Value]

    def model_inputs(self) -> dict[str, Value]:
        values = {name: self.kept[name] for name in (*self.layout.plain, *self.layout.unchanged)}
        for group in self.layout.groups:
            values |= group.pasts(self.kept)
        return values

    def copied(self) -> _State:
        """With buffers of its own. No run writes into the rest."""
        kept = dict(self.kept)
        for group in self.layout.groups:
            kept |= group.copied(self.kept)
        return _State(self.layout, kept)


class Stream:
    """Made by `InferenceSession.stream`. Each state input is fed its output of the last run that succeeded."""

    def __init__(self, step_for: Callable[[tuple[str, ...], Mapping[str, Value]], Step]) -> None:
        """`step_for` takes the names that are asked for, if any, and the feeds."""
        self._step_for = step_for
        self._lock = threading.Lock()
        self._state: _State | None = None

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Value], run_options: Any = None
    ) -> list[Value]:
        """The values named; None gives the outputs that are no state. A state that is fed replaces the one kept."""
        check_mapping(input_feed)
        step = self._step_for(checked_names(output_names), input_feed)
        with self._lock:
            results = self._advance(step, input_feed, run_options)
        # The caller may change what it gets, and the stream keeps the plain states.
        kept = step.layout.plain.values()
        return [copy.deepcopy(results[name]) if name in kept else results[name] for name in step.names]

    def reset(self) -> None:
        """Forgets the state, and frees its memory."""
        with self._lock:
            self._state = None

    @property
    def state(self) -> dict[str, Value]:
        """A copy of what the next run would be fed, by input. Feeding it to any stream goes on from here."""
        with self._lock:
            return copy.deepcopy(self._state.model_inputs()) if self._state else {}

    def __copy__(self) -> Stream:
        """It goes on from here by itself. Runs write into the buffers, so two streams can never share them."""
        twin = Stream(self._step_for)
        with self._lock:
            twin._state = self._state and self._state.copied()
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> Stream:
        return copy.copy(self)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A stream cannot be pickled. Pickle its `state`, and feed that to a new stream's first run.")

    def _advance(self, step: Step, given: Mapping[str, Value], run_options: Any) -> dict[str, Value]:
        layout, state = step.layout, self._state
        if state is None or state.layout is not layout or not layout.first.keys().isdisjoint(given):
            sizes = layout.sizes.of(given)
            state = self._loaded(layout, given, sizes)
        else:
            sizes = layout.sizes.of(given) if layout.groups else {}
        kept = state.kept
        for leader in (group.caches[0] for group in layout.groups):
            layout.first[leader.past].check_batch(kept[leader.buffer], sizes)
        results = _slid_values(state, step.names)
        probed = dict(zip(step.probes, step.probe({**given, **kept}), strict=True)) if step.probes else {}
        saved: Saved = []
        for group in layout.groups:
            saved += group.prepare(kept, evaluate(group.count, sizes), probed)
        try:
            results |= zip(step.outputs, _run(step, given, kept, run_options), strict=True)
            following = _State(layout, kept | {name: results[output] for name, output in layout.plain.items()})
            for group in layout.groups:
                following.kept.update(group.advanced(kept, probed, results))
            presents = _slid_values(following, (past for past in layout.sliding if layout.sliding[past] in step.names))
        except BaseException:
            for places, tokens in saved:
                places[...] = tokens
            raise
        self._state = following
        return results | {layout.sliding[past]: value for past, value in presents.items()}

    def _loaded(self, layout: Layout, given: Mapping[str, Value], sizes: Mapping[str, int]) -> _State:
        """New buffers for the state that is fed, or else kept, or else the first."""
        values = self._state.model_inputs() if self._state else {}
        for name, first in layout.first.items():
            if name in given:
                values[name] = checked_feed(first.info, given[name])
            elif name not in values:
                values[name] = first.make(sizes)
        kept = {name: values[name] for name in layout.plain}
        # No run replaces these, so the caller's own arrays would stay in use.
        kept |= {name: copy.deepcopy(values[name]) if name in given else values[name] for name in layout.unchanged}
        for group in layout.groups:
            kept |= group.loaded(values)
        return _State(layout, kept)


def _run(step: Step, given: Mapping[str, Value], kept: Mapping[str, Value], run_options: Any) -> list[Value]:
    feeds, layout = {**given, **kept}, step.layout
    try:
        return run_stoppable(step.run, feeds, run_options) if hasattr(run_options, "terminate") else step.run(feeds)
    except (FeedError, RunError):
        # A plain state may broadcast to another batch, so only a failure shows that it does not.
        sizes = layout.sizes.of(given)
        for name in layout.plain.keys() - given.keys():
            layout.first[name].check_batch(kept[name], sizes)
        raise


def _slid_values(state: _State, names: Iterable[str]) -> dict[str, Value]:
    """The sliding caches among `names`. No value of the graph has them as the model does."""
    wanted = [name for name in names if name in state.layout.sliding]
    values = state.model_inputs() if wanted else {}
    return {name: values[name] for name in wanted}

"""All that the tables need from the inside of a session."""

from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from onnxloom.graph.load import ModelSource
from onnxloom.graph.model import Graph
from onnxloom.passes.zipmap import zipmap_labels
from onnxloom.runtime.session import InferenceSession

Scorable: TypeAlias = ModelSource | InferenceSession

_without_zipmap: WeakKeyDictionary[InferenceSession, InferenceSession] = WeakKeyDictionary()


class SessionParts(NamedTuple):
    """`graph` is the model's own, with any ZipMap still in it."""

    graph: Graph
    threads: int


def parts_of(session: InferenceSession) -> SessionParts:
    return SessionParts(session._parsed.model.graph, session._threads)


def array_session(model: Scorable, threads: int | None = None) -> InferenceSession:
    """A session that returns class probabilities as an array. A session that is given keeps its own settings."""
    if not isinstance(model, InferenceSession):
        return InferenceSession(model, threads=threads, zipmap=False)
    if model not in _without_zipmap:
        if not zipmap_labels(model._parsed.graph):
            return model
        _without_zipmap[model] = InferenceSession(
            model._maker.source, engine=model._engine, threads=model._threads, zipmap=False, operators=model._operators
        )
    return _without_zipmap[model]

"""All that the tables need from the inside of a session."""

from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from onnxloom.graph.load import ModelSource
from onnxloom.graph.model import Graph, Model
from onnxloom.passes.zipmap import zipmap_labels
from onnxloom.runtime.session import InferenceSession

Scorable: TypeAlias = ModelSource | InferenceSession

# None for a session that needs no stand-in, which as its own value would never be freed.
_without_zipmap: WeakKeyDictionary[InferenceSession, InferenceSession | None] = WeakKeyDictionary()


class SessionParts(NamedTuple):
    """`graph` is the model's own, with any ZipMap still in it. `model` holds it, and the metadata."""

    graph: Graph
    threads: int
    model: Model


def parts_of(session: InferenceSession) -> SessionParts:
    return SessionParts(session._parsed.model.graph, session._threads, session._parsed.model)


def array_session(model: Scorable, threads: int | None = None) -> InferenceSession:
    """A session that returns class probabilities as an array. A session that is given keeps its own settings."""
    if not isinstance(model, InferenceSession):
        return InferenceSession(model, threads=threads, zipmap=False)
    if model not in _without_zipmap:
        _without_zipmap[model] = (
            session_like(model, model._maker.source) if zipmap_labels(model._parsed.graph) else None
        )
    return _without_zipmap[model] or model


def session_like(session: InferenceSession, model: Any, engine: str | None = None) -> InferenceSession:
    """A session for `model` with the settings of `session`, but no dict per row."""
    settings: dict[str, Any] = {"threads": session._threads, "operators": session._operators}
    settings["matmul_precision"] = session._matmul_precision
    return InferenceSession(model, engine=engine or session._engine, zipmap=False, **settings)

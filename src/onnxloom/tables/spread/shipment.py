"""Carries a scorer to Dask's workers, each of which opens it once."""

import hashlib
import pickle
import threading
from dataclasses import dataclass, field

from onnxloom.tables.scorer import Scorer

_MOST_OPEN = 4
_opened: dict[str, Scorer] = {}
_lock = threading.Lock()


@dataclass(frozen=True)
class Shipment:
    """Plain bytes, so that neither the scheduler nor a transfer between workers builds a session."""

    token: str
    payload: bytes = field(repr=False)

    @classmethod
    def of(cls, scorer: Scorer) -> "Shipment":
        # Unlike pickle, it carries the user's own operators even if they live in a script or a notebook.
        import cloudpickle

        payload = cloudpickle.dumps(scorer)
        return cls(f"onnxloom-model-{hashlib.sha256(payload).hexdigest()[:32]}", payload)

    def __sizeof__(self) -> int:
        """What Dask weighs when it places tasks."""
        return len(self.payload)

    def open(self) -> Scorer:
        with _lock:
            scorer = _opened.pop(self.token, None) or pickle.loads(self.payload)
            _opened[self.token] = scorer
            if len(_opened) > _MOST_OPEN:
                del _opened[next(iter(_opened))]
            return scorer

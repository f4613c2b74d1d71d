"""Scores a Dask data frame lazily."""

from typing import Any

import dask

from onnxloom.tables.reading.frames import frame_of
from onnxloom.tables.scorer import Scorer
from onnxloom.tables.spread.shipment import Shipment


def score_lazily(scorer: Scorer, frame: Any) -> Any:
    """Columns are matched at once, and cells are cast when the result is computed."""
    meta = scorer.score_frame(frame._meta)
    if scorer.request.columns is None and frame.columns.is_unique:
        # Dask then reads only these columns from storage.
        frame = frame[list(frame.columns[frame_of(frame._meta).rows(scorer.request).binding.used])]
    shipment = Shipment.of(scorer)
    # One key for every partition to depend on, so that the model travels once.
    shared = dask.delayed(shipment, name=shipment.token, traverse=False)
    return frame.map_partitions(_score_partition, shared, meta=meta)


def _score_partition(partition: Any, shipment: Shipment) -> Any:
    return shipment.open().score_frame(partition)

"""`score`, `score_batches` and `score_schema`."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from onnxloom.errors import FeedError
from onnxloom.tables.columns.matching import ColumnNames
from onnxloom.tables.columns.notices import Notices
from onnxloom.tables.reading.frames import is_instance
from onnxloom.tables.scorer import Scorer
from onnxloom.tables.sessions import Scorable, array_session


def score(
    model_or_session: Scorable,
    table: Any,
    keep: ColumnNames | None = (),
    *,
    columns: ColumnNames | None = None,
    outputs: str | Iterable[str] | None = None,
    prefix: str = "",
    batch_rows: int | None = None,
) -> Any:
    """Scores a pandas, Polars, PyArrow or Dask table, a dict or a list of dicts, and returns the same kind, in order.

    Columns go to inputs by name. A matrix input whose columns the model does not name takes them in order, less
    those in `keep`, or takes those in `columns`. The result holds the `keep` columns and then the `outputs`, whose
    names start with `prefix`. `batch_rows` is how many rows the model sees at a time. A Dask frame is scored lazily.
    """
    lazy = is_instance(table, "dask.dataframe", "DataFrame")
    # Dask already runs a partition on each core.
    session = array_session(model_or_session, threads=1 if lazy else None)
    scorer = Scorer(session, keep=keep, columns=columns, outputs=outputs, prefix=prefix, batch_rows=batch_rows)
    if lazy:
        from onnxloom.tables.spread.dask_frames import score_lazily

        return score_lazily(scorer, table)
    return scorer.score_frame(table)


def score_batches(
    model_or_session: Scorable,
    batches: Iterable[pa.RecordBatch],
    keep: ColumnNames | None = (),
    *,
    columns: ColumnNames | None = None,
    outputs: str | Iterable[str] | None = None,
    prefix: str = "",
    batch_rows: int | None = None,
) -> Iterator[pa.RecordBatch]:
    """Scores Arrow record batches lazily, one out for each one in, as Spark's `mapInArrow` wants. See `score`."""
    if isinstance(batches, pa.Table | pa.RecordBatch) or not isinstance(batches, Iterable):
        raise FeedError(f"score_batches takes an iterable of record batches, not a {type(batches).__name__}.")
    session = array_session(model_or_session)
    scorer = Scorer(session, keep=keep, columns=columns, outputs=outputs, prefix=prefix, batch_rows=batch_rows)
    return _scored(scorer, batches)


def score_schema(
    model_or_session: Scorable,
    schema: Any,
    keep: ColumnNames | None = (),
    *,
    columns: ColumnNames | None = None,
    outputs: str | Iterable[str] | None = None,
    prefix: str = "",
) -> Any:
    """The schema of the result for a table with `schema`: a Spark StructType for one, or else an Arrow schema."""
    spark = is_instance(schema, "pyspark.sql.types", "StructType")
    if not (spark or isinstance(schema, pa.Schema)):
        raise FeedError(f"score_schema takes a Spark or Arrow schema, not a {type(schema).__name__}.")
    scorer = Scorer(array_session(model_or_session), keep=keep, columns=columns, outputs=outputs, prefix=prefix)
    if spark:
        from onnxloom.tables.spread.spark import spark_schema

        return spark_schema(scorer, schema)
    return scorer.score_frame(schema.empty_table()).schema


def _scored(scorer: Scorer, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    first, notices = 0, Notices()
    for batch in batches:
        if not isinstance(batch, pa.RecordBatch):
            raise FeedError(f"score_batches takes Arrow record batches, and got a {type(batch).__name__}.")
        yield scorer.score_frame(batch, first, notices)
        first += len(batch)
    notices.warn()

"""The schema of a result for Spark."""

from typing import Any

import pyarrow as pa
from pyspark.sql.pandas.types import from_arrow_schema
from pyspark.sql.types import ArrayType, StructType

from onnxloom.tables.reading.frames import frame_of
from onnxloom.tables.scorer import Scorer


def spark_schema(scorer: Scorer, schema: Any) -> Any:
    """Only the results pass through Arrow's types: Spark's own do not all survive the trip there and back."""
    kinds = [pa.list_(pa.null()) if isinstance(field.dataType, ArrayType) else pa.null() for field in schema.fields]
    empty = pa.schema(zip(schema.fieldNames(), kinds, strict=True)).empty_table()
    kept = frame_of(empty).rows(scorer.request).binding.kept
    results = pa.schema(list(scorer.score_frame(empty).schema)[len(kept) :])
    return StructType([*(schema.fields[position] for position in kept), *from_arrow_schema(results).fields])

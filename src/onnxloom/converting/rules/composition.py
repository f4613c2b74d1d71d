"""Steps that pick columns, or join those of other steps."""

from typing import Any

import numpy as np

from onnxloom.converting.conversion import TRANSFORMERS, Conversion, rule
from onnxloom.converting.estimator import steps_of
from onnxloom.converting.features import Column, Features, columns_of


def branches(step: Any) -> list[tuple[str, Any, list[int], bool]]:
    """Of a ColumnTransformer: each name, transformer and its columns' places, and whether it gets them as a vector."""
    places = step._transformer_to_input_indices
    return [
        (name, branch, list(places[name]), np.isscalar(chosen))
        for name, branch, chosen in step.transformers_
        if not _is_dropped(branch) and len(places[name])
    ]


@rule(TRANSFORMERS, "ColumnTransformer")
def column_transformer(conversion: Conversion, step: Any, x: Features) -> list[Column]:
    columns = []
    for name, branch, places, is_vector in branches(step):
        part = x.take(places)
        if is_vector:
            part = Features(part.columns, part.sample.iloc[:, 0] if part.names else part.sample[:, 0])
        columns += _weighted(conversion, step, name, branch, part)
    return columns


@rule(TRANSFORMERS, "FeatureUnion")
def feature_union(conversion: Conversion, step: Any, x: Features) -> list[Column]:
    kept = ((name, branch) for name, branch in step.transformer_list if not _is_dropped(branch))
    return [column for name, branch in kept for column in _weighted(conversion, step, name, branch, x)]


@rule(TRANSFORMERS, "SelectorMixin")
def selector(conversion: Conversion, step: Any, x: Features) -> list[Column]:
    return [x.columns[place] for place in step.get_support(indices=True)]


def _is_dropped(branch: Any) -> bool:
    return isinstance(branch, str) and branch == "drop"


def _weighted(conversion: Conversion, step: Any, name: str, branch: Any, x: Features) -> list[Column]:
    result = conversion.transformed(branch, x, name) if steps_of(branch) else x
    weight = (step.transformer_weights or {}).get(name)
    return list(result.columns) if weight is None else columns_of(result.numbers() * weight)

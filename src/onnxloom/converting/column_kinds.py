"""What a fitted estimator knows of its columns, which a table's cells may not show."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxloom.converting.estimator import feature_names, parts_within
from onnxloom.converting.features import holds_text, stands_for_gap
from onnxloom.converting.trees.libraries import categorical_columns, is_a, textual_columns
from onnxloom.values import Tensor


def known_kinds(estimator: Any) -> tuple[set[str], set[str], set[str]]:
    """The columns that are text, those that are pandas categories, and those in which an empty cell is no gap."""
    texts, categories, whole_texts = set[str](), set[str](), set[str]()
    for part in parts_within(estimator):
        if is_a(part, "sklearn", "ColumnTransformer"):
            single = ((branch, column) for _, branch, column in part.transformers_ if isinstance(column, str))
            whole_texts |= {c for branch, c in single if any(hasattr(p, "vocabulary_") for p in parts_within(branch))}
        if isinstance(part, str) or not (names := feature_names(part)):
            continue
        texts |= {name for name, values in zip(names, _categories(_chain(part)), strict=False) if holds_text(values)}
        if is_a(part, "sklearn", "SimpleImputer") and part.strategy == "most_frequent":
            texts |= {name for name, fill in zip(names, part.statistics_, strict=True) if isinstance(fill, str)}
        categories |= {names[place] for place in categorical_columns(part)}
        texts |= {names[place] for place in textual_columns(part)}
        if is_a(part, "catboost", "CatBoost"):
            whole_texts |= {names[place] for place in part.get_cat_feature_indices()}
    return texts | whole_texts, categories, whole_texts


def known_gaps(*steps: Any) -> dict[str, Any]:
    """What stood for missing text in the fit, for the columns where that shows: None, NaN or ""."""
    gaps = dict[str, Any]()
    for chain in (steps, *(_chain(part) for step in steps for part in parts_within(step))):
        if isinstance(first := chain[0], str) or not (names := feature_names(first)):
            continue
        # An imputer's default, NaN, says nothing of the fit.
        mark = first.missing_values if is_a(first, "sklearn", "SimpleImputer") else np.nan
        if mark is None or (isinstance(mark, str) and not mark):
            gaps = dict.fromkeys(names, mark) | gaps
        encoded = ((name, known) for name, known in zip(names, _categories(chain), strict=False) if holds_text(known))
        gaps = {name: value for name, known in encoded for value in known.tolist() if stands_for_gap(value)} | gaps
    return gaps


def _chain(part: Any) -> Sequence[Any]:
    return [step for _, step in part.steps] if is_a(part, "sklearn", "Pipeline") else [part]


def _categories(chain: Sequence[Any]) -> Sequence[Tensor]:
    """Of each column, if these steps begin with an encoder, or with an imputer that leads to one."""
    reached = chain if is_a(chain[0], "sklearn", "SimpleImputer") else chain[:1]
    return next((getattr(step, "categories_", ()) for step in reached if is_a(step, "sklearn", "_BaseEncoder")), ())

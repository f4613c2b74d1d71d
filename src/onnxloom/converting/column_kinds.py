"""What a fitted estimator knows of its columns, which a table's cells may not show."""

from typing import Any

from onnxloom.converting.estimator import feature_names, parts_within
from onnxloom.converting.features import holds_text
from onnxloom.converting.trees.libraries import categorical_columns, is_a, textual_columns


def known_kinds(estimator: Any) -> tuple[set[str], set[str], set[str]]:
    """The columns that are text, those that are pandas categories, and those in which an empty cell is no gap."""
    texts, categories, whole_texts = set[str](), set[str](), set[str]()
    for part in parts_within(estimator):
        if is_a(part, "sklearn", "ColumnTransformer"):
            single = ((branch, column) for _, branch, column in part.transformers_ if isinstance(column, str))
            whole_texts |= {c for branch, c in single if any(hasattr(p, "vocabulary_") for p in parts_within(branch))}
        if isinstance(part, str) or not (names := feature_names(part)):
            continue
        if is_a(part, "sklearn", "Pipeline") and is_a(part[0], "sklearn", "SimpleImputer"):
            known = next((step.categories_ for _, step in part.steps if hasattr(step, "categories_")), ())
        else:
            known = getattr(part, "categories_", ())
        texts |= {name for name, values in zip(names, known, strict=False) if holds_text(values)}
        if is_a(part, "sklearn", "SimpleImputer") and part.strategy == "most_frequent":
            texts |= {name for name, fill in zip(names, part.statistics_, strict=True) if isinstance(fill, str)}
        categories |= {names[place] for place in categorical_columns(part)}
        texts |= {names[place] for place in textual_columns(part)}
        if is_a(part, "catboost", "CatBoost"):
            whole_texts |= {names[place] for place in part.get_cat_feature_indices()}
    return texts | whole_texts, categories, whole_texts

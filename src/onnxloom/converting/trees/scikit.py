"""scikit-learn's trees, forests and boosters."""

from dataclasses import replace
from typing import Any

import numpy as np

from onnxloom.converting.features import is_gap
from onnxloom.converting.trees.forest import Forest, Link, Members, Tree, UnreadableError
from onnxloom.values import Tensor


def averaged(estimator: Any) -> Forest:
    members = getattr(estimator, "estimators_", [estimator])
    classifies = hasattr(estimator, "classes_")
    if classifies and estimator.n_outputs_ > 1 and any(count != 2 for count in estimator.n_classes_):
        raise UnreadableError("it has several sets of classes")

    def values(tree: Any) -> Tensor:
        if not classifies:
            return tree.value[:, :, 0]
        shares = tree.value / tree.value.sum(2, keepdims=True)
        return shares[:, :, 1] if shares.shape[2] == 2 else shares[:, 0]

    trees = [_tree(member.tree_, values(member.tree_) / len(members)) for member in members]
    return Forest(trees, [0] * len(trees), np.zeros(trees[0].values.shape[1]), "identity", rounds=True)


def boosted(estimator: Any) -> Forest:
    if estimator.init not in (None, "zero"):
        raise UnreadableError("it starts from an estimator of its own")
    factor = 2.0 if estimator.loss == "exponential" else 1.0
    base = estimator._raw_predict_init(np.zeros((1, estimator.n_features_in_), np.float32))[0]
    rate = factor * estimator.learning_rate
    trees = [_tree(member.tree_, member.tree_.value[:, 0] * rate) for member in estimator.estimators_.ravel()]
    if not _takes_gaps(estimator):
        # Its trees have a way for NaN all the same. One way for all is quicker to run.
        trees = [replace(tree, nan_left=np.zeros_like(tree.nan_left)) for tree in trees]
    targets = [number % len(base) for number in range(len(trees))]
    return Forest(trees, targets, factor * base, _link(estimator, len(base)), rounds=True, steepness=factor)


def _takes_gaps(estimator: Any) -> bool:
    return hasattr(estimator, "__sklearn_tags__") and estimator.__sklearn_tags__().input_tags.allow_nan


def isolating(estimator: Any) -> Forest:
    """The sum is the mean length of the paths, over that of an ordinary point."""
    lengths = zip(estimator._decision_path_lengths, estimator._average_path_length_per_tree, strict=True)
    usual, trees = len(estimator.estimators_) * _usual_path(estimator._max_samples), []
    for member, features, (depths, below) in zip(
        estimator.estimators_, estimator.estimators_features_, lengths, strict=True
    ):
        tree = _tree(member.tree_, (depths + below - 1)[:, None] / usual)
        is_subset = len(features) < estimator.n_features_in_
        trees.append(replace(tree, feature=features[tree.feature.clip(0)]) if is_subset else tree)
    return Forest(trees, [0] * len(trees), np.zeros(1), "identity", rounds=True)


def _usual_path(rows: int) -> float:
    return 1.0 if rows <= 2 else 2 * (np.log(rows - 1) + np.euler_gamma) - 2 * (rows - 1) / rows


def histogram_boosted(estimator: Any) -> Forest:
    categories = histogram_categories(estimator)
    # The estimator moves its categorical columns to the front, and numbers their values.
    order = np.array([*categories, *(n for n in range(estimator.n_features_in_) if n not in categories)])
    fed = {n: np.arange(len(known)) if _is_text(known) else np.array(known, float) for n, known in categories.items()}
    # It numbers None after the other categories, and takes only NaN for missing.
    with_none = {n for n, known in _encoded(estimator).items() if None in known}

    def tree(predictor: Any) -> Tree:
        nodes, sets = predictor.nodes, {}
        features, nan_left = order[nodes["feature_idx"]], nodes["missing_go_to_left"] != 0
        for number in np.flatnonzero((nodes["is_categorical"] != 0) & (nodes["is_leaf"] == 0)).tolist():
            values, words = fed[features[number]], predictor.raw_left_cat_bitsets[nodes["bitset_idx"][number]]
            left = _has(words, np.arange(len(values)))
            if features[number] in with_none and _has(words, len(values)) != nan_left[number]:
                raise UnreadableError(
                    f"it learned None as a category of column {features[number]}, which a file cannot tell from a "
                    "new category. Fit it with NaN for gaps, as a pandas column of categories has"
                )
            # An unknown category goes with the missing values, so the set is the other side.
            sets[number] = Members(values[left != nan_left[number]], not nan_left[number])
        left = np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.int64))
        return Tree(features, nodes["num_threshold"], left, nodes["right"], nan_left, nodes["value"][:, None], sets)

    trees = [tree(predictor) for predictors in estimator._predictors for predictor in predictors]
    base = np.ravel(estimator._baseline_prediction)
    targets = [number % len(base) for number in range(len(trees))]
    return Forest(trees, targets, base, _link(estimator, len(base)), rounds=False)


def _has(bitset: Tensor, codes: Any) -> Any:
    return (bitset[codes // 32] >> codes % 32) & 1 == 1


def _encoded(estimator: Any) -> dict[int, list[Any]]:
    if estimator.is_categorical_ is None:
        return {}
    found = estimator._preprocessor.named_transformers_["encoder"].categories_
    columns = np.flatnonzero(estimator.is_categorical_).tolist()
    return {column: known.tolist() for column, known in zip(columns, found, strict=True)}


def histogram_categories(estimator: Any) -> dict[int, list[Any]]:
    return {n: [c for c in known if not is_gap(c)] for n, known in _encoded(estimator).items()}


def histogram_codes(estimator: Any) -> dict[int, list[Any]]:
    """Numbers need no codes, because the trees can test them as they are."""
    return {number: known for number, known in histogram_categories(estimator).items() if _is_text(known)}


def _is_text(categories: list[Any]) -> bool:
    return any(isinstance(category, str) for category in categories)


def _link(estimator: Any, targets: int) -> Link:
    if hasattr(estimator, "classes_"):
        return "logistic" if targets == 1 else "softmax"
    return "exp" if estimator.loss in ("poisson", "gamma") else "identity"


def _tree(tree: Any, values: Tensor) -> Tree:
    nan_left = tree.missing_go_to_left != 0
    return Tree(tree.feature, tree.threshold, tree.children_left, tree.children_right, nan_left, values)

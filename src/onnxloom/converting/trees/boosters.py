"""The trees of LightGBM, XGBoost and CatBoost, from the JSON that each writes."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxloom.converting.trees.forest import Branch, Forest, Link, Members, Tree, UnreadableError, flattened

_LIGHTGBM_LINKS: dict[str, Link] = {
    **dict.fromkeys(("regression", "regression_l1", "huber", "fair", "quantile", "mape"), "identity"),
    **dict.fromkeys(("lambdarank", "rank_xendcg"), "identity"),
    **dict.fromkeys(("binary", "cross_entropy", "multiclassova"), "logistic"),
    **dict.fromkeys(("poisson", "gamma", "tweedie"), "exp"),
    "multiclass": "softmax",
}
_XGBOOST_LINKS: dict[str, Link] = {
    **dict.fromkeys(("reg:squarederror", "reg:squaredlogerror", "reg:absoluteerror"), "identity"),
    **dict.fromkeys(
        ("reg:pseudohubererror", "reg:quantileerror", "rank:pairwise", "rank:ndcg", "rank:map"), "identity"
    ),
    **dict.fromkeys(("binary:logistic", "reg:logistic"), "logistic"),
    **dict.fromkeys(("multi:softprob", "multi:softmax"), "softmax"),
    **dict.fromkeys(("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox"), "exp"),
}
_CATBOOST_LINKS: dict[str, Link] = {
    **dict.fromkeys(("Logloss", "CrossEntropy", "MultiClassOneVsAll"), "logistic"),
    **dict.fromkeys(("Poisson", "Tweedie"), "exp"),
    "MultiClass": "softmax",
}


def lightgbm_forest(estimator: Any) -> Forest:
    dump = getattr(estimator, "booster_", estimator).dump_model()
    objective, *settings = dump.get("objective", "custom").split()
    if objective not in _LIGHTGBM_LINKS or "sqrt" in settings:
        raise UnreadableError(f"its objective is {dump.get('objective', 'custom')}")
    targets, count = dump["num_tree_per_iteration"], len(dump["tree_info"])
    factor = next((float(text.partition(":")[2]) for text in settings if text.startswith("sigmoid:")), 1.0)
    factor /= count // targets if dump["average_output"] else 1

    def describe(node: dict[str, Any]) -> Branch | float:
        if "split_feature" not in node:
            if node.get("leaf_coeff"):
                raise UnreadableError("its leaves are linear models")
            return factor * node["leaf_value"]
        feature, threshold = node["split_feature"], node["threshold"]
        children = node["left_child"], node["right_child"]
        if node["decision_type"] == "==":
            return Branch(feature, 0.0, False, children, Members(np.array(str(threshold).split("||"), float), True))
        # A feature that had no gaps in training takes NaN for zero.
        nan_left = threshold >= 0 if node["missing_type"] == "None" else node["default_left"]
        return Branch(feature, threshold, nan_left, children, has_blank=node["missing_type"] == "Zero")

    trees = [flattened(tree["tree_structure"], describe) for tree in dump["tree_info"]]
    blank = 0.0 if any(np.any(tree.blanks) for tree in trees) else None
    firsts = [number % targets for number in range(count)]
    return Forest(trees, firsts, np.zeros(targets), _LIGHTGBM_LINKS[objective], rounds=False, blank=blank)


def lightgbm_codes(estimator: Any, categorical: Sequence[int]) -> dict[int, list[Any]]:
    """LightGBM keeps the categories of pandas' columns, but not which columns they were if some are ordered."""
    booster = getattr(estimator, "booster_", estimator)
    lists = booster.pandas_categorical or []
    declared = booster.params.get("categorical_column") or booster.params.get("categorical_feature") or []
    columns = next((c for c in (categorical, sorted(declared)) if len(c) == len(lists)), None)
    return {} if columns is None else dict(zip(columns, lists, strict=True))


def xgboost_forest(estimator: Any, sparse: bool) -> Forest:
    """In a `sparse` input, XGBoost takes each zero that is not stored for a missing value."""
    wrapped = hasattr(estimator, "get_booster")
    learner = json.loads((estimator.get_booster() if wrapped else estimator).save_raw("json"))["learner"]
    booster, objective, shape = (
        learner["gradient_booster"],
        learner["objective"]["name"],
        learner["learner_model_param"],
    )
    model = booster.get("gbtree", booster)["model"]
    if objective not in _XGBOOST_LINKS or "trees" not in model:
        raise UnreadableError(f"it is a {booster['name']} model with the objective {objective}")
    count, link = len(model["trees"]), _XGBOOST_LINKS[objective]
    if wrapped and "best_iteration" in learner["attributes"]:
        count = model["iteration_indptr"][int(learner["attributes"]["best_iteration"]) + 1]
    weights = booster.get("weight_drop") or model.get("weight_drop") or [1.0] * count
    base = np.array(json.loads(shape["base_score"]), np.float64)
    base = np.log(base / (1 - base)) if link == "logistic" else np.log(base) if link == "exp" else base
    targets = max(int(shape["num_class"]), int(shape["num_target"]))
    missing = getattr(estimator, "missing", None)
    blank = 0.0 if sparse else None if missing is None or np.isnan(missing) else float(missing)
    trees = [_xgboost_tree(tree, weight) for tree, weight in zip(model["trees"][:count], weights, strict=False)]
    return Forest(trees, model["tree_info"][:count], base + np.zeros(targets), link, rounds=True, blank=blank)


def _xgboost_tree(tree: dict[str, Any], weight: float) -> Tree:
    if int(tree["tree_param"]["size_leaf_vector"]) > 1:
        raise UnreadableError("its leaves are vectors")
    conditions, left = np.array(tree["split_conditions"], np.float32), np.array(tree["left_children"])
    spans = zip(tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"], strict=True)
    return Tree(
        np.array(tree["split_indices"]),
        # XGBoost tests "below".
        np.nextafter(conditions, np.float32("-inf")).astype(np.float64),
        left,
        np.array(tree["right_children"]),
        np.array(tree["default_left"], bool),
        conditions.astype(np.float64)[:, None] * weight,
        {node: Members(np.array(tree["categories"][at : at + size], float), False) for node, at, size in spans},
        left >= 0,
    )


def xgboost_codes(estimator: Any) -> dict[int, list[Any]] | None:
    """None from versions before 3.1, which keep no categories."""
    booster = estimator.get_booster() if hasattr(estimator, "get_booster") else estimator
    if "c" not in (booster.feature_types or ()):
        return {}
    stored = booster.get_categories(export_to_arrow=True) if hasattr(booster, "get_categories") else None
    if stored is None or stored.empty():
        return None
    return {number: known.to_pylist() for number, (_, known) in enumerate(stored.to_arrow()) if known is not None}


def catboost_forest(estimator: Any) -> Forest:
    with tempfile.TemporaryDirectory() as folder:
        estimator.save_model(str(path := Path(folder, "model.json")), format="json")
        dump = json.loads(path.read_text(encoding="utf-8"))
    if set(dump["features_info"]) != {"float_features"}:
        raise UnreadableError("it has features that are not numbers")
    features = {feature["feature_index"]: feature for feature in dump["features_info"]["float_features"]}
    scale, bias = dump["scale_and_bias"]

    def branch(split: dict[str, Any], children: tuple[Any, Any]) -> Branch:
        feature = features[split["float_feature_index"]]
        nan_left = feature["nan_value_treatment"] != "AsTrue"
        return Branch(feature["flat_feature_index"], float(np.float32(split["border"])), nan_left, children)

    def symmetric(tree: dict[str, Any]) -> Tree:
        splits = tree["splits"] or []
        leaves = np.reshape(tree["leaf_values"], (1 << len(splits), -1))

        def describe(node: tuple[int, int]) -> Any:
            level, leaf = node
            children = (level + 1, leaf), (level + 1, leaf | 1 << level)
            return leaves[leaf] if level == len(splits) else branch(splits[level], children)

        return flattened((0, 0), describe)

    def nested(node: dict[str, Any]) -> Any:
        return branch(node["split"], (node["left"], node["right"])) if "split" in node else node["value"]

    trees = [*map(symmetric, dump.get("oblivious_trees", ())), *(flattened(t, nested) for t in dump.get("trees", ()))]
    trees = [replace(tree, values=tree.values * scale) for tree in trees]
    link = _CATBOOST_LINKS.get(estimator.get_all_params()["loss_function"].partition(":")[0], "identity")
    return Forest(trees, [0] * len(trees), np.zeros(trees[0].values.shape[1]) + bias, link, rounds=True)

"""The trees of LightGBM, XGBoost and CatBoost, from the JSON that each writes."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from onnxloom.converting.trees.forest import Branch, Forest, Link, Members, Tree, UnreadableError, flattened
from onnxloom.errors import quoted
from onnxloom.values import Tensor

_LIGHTGBM_LARGEST = 1e300
_LIGHTGBM_LINKS: dict[str, Link] = {
    **dict.fromkeys(("regression", "regression_l1", "huber", "fair", "quantile", "mape"), "identity"),
    **dict.fromkeys(("lambdarank", "rank_xendcg", "custom"), "identity"),
    **dict.fromkeys(("binary", "cross_entropy", "multiclassova"), "logistic"),
    **dict.fromkeys(("poisson", "gamma", "tweedie"), "exp"),
    "multiclass": "softmax",
    "cross_entropy_lambda": "softplus",
}
_XGBOOST_LINKS: dict[str, Link] = {
    **dict.fromkeys(("reg:squarederror", "reg:squaredlogerror", "reg:absoluteerror"), "identity"),
    **dict.fromkeys(
        ("reg:pseudohubererror", "reg:quantileerror", "rank:pairwise", "rank:ndcg", "rank:map"), "identity"
    ),
    **dict.fromkeys(("binary:logistic", "reg:logistic"), "logistic"),
    **dict.fromkeys(("multi:softprob", "multi:softmax"), "softmax"),
    **dict.fromkeys(("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft"), "exp"),
    "binary:logitraw": "identity",
    "binary:hinge": "step",
}
_CATBOOST_LINKS: dict[str, Link] = {
    **dict.fromkeys(("Logloss", "CrossEntropy", "MultiClassOneVsAll"), "logistic"),
    **dict.fromkeys(("MultiLogloss", "MultiCrossEntropy", "Focal"), "logistic"),
    "RMSEWithUncertainty": "mean_and_variance",
    **dict.fromkeys(("Poisson", "Tweedie"), "exp"),
    "MultiClass": "softmax",
}


def lightgbm_forest(estimator: Any) -> Forest:
    dump = getattr(estimator, "booster_", estimator).dump_model()
    objective, *settings = dump.get("objective", "custom").split()
    if objective not in _LIGHTGBM_LINKS:
        raise UnreadableError(f"its objective is {objective}")
    targets, count = dump["num_tree_per_iteration"], len(dump["tree_info"])
    factor = next((float(text.partition(":")[2]) for text in settings if text.startswith("sigmoid:")), 1.0)
    factor /= count // targets if dump["average_output"] else 1
    roots = [tree["tree_structure"] for tree in dump["tree_info"]]
    slopes = sorted({feature for leaf in _lightgbm_leaves(roots) for feature in leaf.get("leaf_features", ())})

    def leaf(node: dict[str, Any]) -> Any:
        values, features = np.zeros(1 + len(slopes)), node.get("leaf_features", [])
        # A linear leaf gives its plain value if one of its features is missing, so it becomes a test of each.
        if (tested := node.get("tested", 0)) < len(features):
            children = node | {"tested": tested + 1}, {"leaf_value": node["leaf_value"]}
            return Branch(features[tested], np.inf, False, children)
        values[0] = node.get("leaf_const", node["leaf_value"])
        values[1 + np.searchsorted(slopes, features)] = node.get("leaf_coeff", [])
        return factor * values

    def describe(node: dict[str, Any]) -> Any:
        if "split_feature" not in node:
            return leaf(node) if slopes else factor * node.get("leaf_const", node["leaf_value"])
        feature, threshold = node["split_feature"], node["threshold"]
        children = node["left_child"], node["right_child"]
        if node["decision_type"] == "==":
            return Branch(feature, 0.0, False, children, Members(np.array(str(threshold).split("||"), float), True))
        # The dump clamps infinity, which is the threshold that parts the gaps from all numbers.
        threshold = np.inf if threshold >= _LIGHTGBM_LARGEST else threshold
        # A feature that had no gaps in training takes NaN for zero.
        nan_left = threshold >= 0 if node["missing_type"] == "None" else node["default_left"]
        return Branch(feature, threshold, nan_left, children, has_blank=node["missing_type"] == "Zero")

    trees, size = [flattened(root, describe) for root in roots], 1 + len(slopes)
    return Forest(
        trees,
        [number % targets * size for number in range(count)],
        np.zeros(targets * size),
        "signed_square" if "sqrt" in settings else _LIGHTGBM_LINKS[objective],
        rounds=False,
        blank=0.0 if any(np.any(tree.blanks) for tree in trees) else None,
        codes=_in_sets(trees),
        steepness=factor,
        slopes=slopes,
    )


def _lightgbm_leaves(roots: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    pending = list(roots)
    while pending:
        if "split_feature" in (node := pending.pop()):
            pending += node["left_child"], node["right_child"]
        else:
            yield node


def lightgbm_categories(estimator: Any) -> tuple[list[list[Any]], list[int]]:
    """The categories of each of pandas' columns, and the places of those that are not ordered. It keeps no others."""
    booster = getattr(estimator, "booster_", estimator)
    declared = booster.params.get("categorical_column") or booster.params.get("categorical_feature") or []
    return booster.pandas_categorical or [], sorted(declared)


def lightgbm_codes(estimator: Any, categorical: Sequence[int]) -> dict[int, list[Any]]:
    lists, declared = lightgbm_categories(estimator)
    columns = next((c for c in (categorical, declared) if len(c) == len(lists)), None)
    return {} if columns is None else dict(zip(columns, lists, strict=True))


def xgboost_forest(estimator: Any, sparse: bool) -> Forest:
    """In a `sparse` input, XGBoost takes each zero that is not stored for a missing value."""
    wrapped = hasattr(estimator, "get_booster")
    learner = json.loads(_xgboost_booster(estimator).save_raw("json"))["learner"]
    booster = learner["gradient_booster"]
    model = booster.get("gbtree", booster)["model"]
    if "trees" not in model:
        raise UnreadableError(f"it is a {booster['name']} model, which has no trees")
    count = len(model["trees"])
    base, link = _xgboost_base_and_link(learner)
    if wrapped and "best_iteration" in learner["attributes"]:
        count = model["iteration_indptr"][int(learner["attributes"]["best_iteration"]) + 1]
    weights = booster.get("weight_drop") or model.get("weight_drop") or [1.0] * count
    missing = getattr(estimator, "missing", None)
    blank = 0.0 if sparse else None if missing is None or np.isnan(missing) else float(missing)
    trees = [_xgboost_tree(tree, weight) for tree, weight in zip(model["trees"][:count], weights, strict=False)]
    firsts = model["tree_info"][:count]
    return Forest(
        trees,
        firsts,
        base,
        link,
        rounds=True,
        blank=blank,
        codes=_in_sets(trees),
        adds_in_float32=True,
        ties_go_left=False,
    )


def xgboost_linear(estimator: Any) -> tuple[Tensor, Tensor, Link]:
    """Of a gblinear model: the weights as [features, targets], the intercepts and the link."""
    learner = json.loads(_xgboost_booster(estimator).save_raw("json"))["learner"]
    base, link = _xgboost_base_and_link(learner)
    weights = np.array(learner["gradient_booster"]["model"]["weights"], np.float32).reshape(-1, len(base))
    # It starts every target from the first one's base.
    return weights[:-1], base[0] + weights[-1].astype(np.float64), link


def xgboost_is_linear(estimator: Any) -> bool:
    return bool(
        json.loads(_xgboost_booster(estimator).save_config())["learner"]["gradient_booster"]["name"] == "gblinear"
    )


def _xgboost_base_and_link(learner: Mapping[str, Any]) -> tuple[Tensor, Link]:
    objective, shape = learner["objective"]["name"], learner["learner_model_param"]
    if objective not in _XGBOOST_LINKS:
        raise UnreadableError(f"its objective is {objective}")
    link = _XGBOOST_LINKS[objective]
    base = np.array(json.loads(shape["base_score"]), np.float32)
    if link in ("logistic", "exp"):
        base = -np.log(1 / base - 1, dtype=np.float64) if link == "logistic" else np.log(base, dtype=np.float64)
    return base + np.zeros(max(int(shape["num_class"]), int(shape["num_target"]))), link


def xgboost_objective(booster: Any) -> str:
    return json.loads(booster.save_config())["learner"]["objective"]["name"]


def _in_sets(trees: Sequence[Tree]) -> set[int]:
    return {int(tree.feature[node]) for tree in trees for node in tree.sets}


def _xgboost_tree(tree: dict[str, Any], weight: float) -> Tree:
    conditions, left = np.array(tree["split_conditions"], np.float32), np.array(tree["left_children"])
    values = conditions.astype(np.float64)[:, None]
    if (width := int(tree["tree_param"]["size_leaf_vector"])) > 1:
        # A leaf's right child is the number of its vector.
        vectors = np.reshape(tree["leaf_weights"], (-1, width))
        values = vectors[np.where(left < 0, tree["right_children"], 0)]
    spans = zip(tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"], strict=True)
    return Tree(
        np.array(tree["split_indices"]),
        # XGBoost tests "below".
        np.nextafter(conditions, np.float32("-inf")).astype(np.float64),
        left,
        np.array(tree["right_children"]),
        np.array(tree["default_left"], bool),
        values * weight,
        {node: Members(np.array(tree["categories"][at : at + size], float), False) for node, at, size in spans},
        left >= 0,
    )


def xgboost_categorical(estimator: Any) -> list[int]:
    return [number for number, kind in enumerate(_xgboost_booster(estimator).feature_types or ()) if kind == "c"]


def xgboost_textual(estimator: Any) -> list[int]:
    return [number for number, (_, known) in _xgboost_categories(estimator).items() if pa.types.is_string(known.type)]


def xgboost_codes(estimator: Any, in_table: Mapping[int, list[Any]]) -> dict[int, list[Any]]:
    """Versions before 3.1 keep no categories, and take the table's."""
    if not (stored := _xgboost_categories(estimator)):
        return dict(in_table) if xgboost_categorical(estimator) else {}
    return {n: _xgboost_spelling(name, known, in_table.get(n, [])) for n, (name, known) in stored.items()}


def _xgboost_categories(estimator: Any) -> dict[int, tuple[str, pa.Array]]:
    booster = _xgboost_booster(estimator)
    if not xgboost_categorical(booster) or not hasattr(booster, "get_categories"):
        return {}
    stored = booster.get_categories(export_to_arrow=True)
    return {} if stored.empty() else {n: pair for n, pair in enumerate(stored.to_arrow()) if pair[1] is not None}


def _xgboost_spelling(name: str, stored: Any, in_table: list[Any]) -> list[Any]:
    """XGBoost joins its categories in UTF-8 but cuts them apart by their characters, which garbles all but ASCII."""
    if not pa.types.is_string(stored.type):
        return stored.to_pylist()
    pieces = stored.view(pa.binary()).to_pylist()
    if b"".join(pieces).isascii():
        return stored.to_pylist()
    texts = list(map(str, in_table))
    is_garbled = list(map(len, texts)) == list(map(len, pieces)) and "".join(texts).encode().startswith(
        b"".join(pieces)
    )
    if not is_garbled and [text.encode() for text in texts] != pieces:
        raise UnreadableError(
            f"XGBoost has not kept the spelling of the categories of {quoted(name)}. Give that column as a pandas "
            "category, with the categories that it was fitted on"
        )
    return in_table


def _xgboost_booster(estimator: Any) -> Any:
    return estimator.get_booster() if hasattr(estimator, "get_booster") else estimator


def catboost_dump(estimator: Any, pool: Any = None) -> dict[str, Any]:
    """With a `pool`, it also has the hashes of that pool's categories."""
    if estimator.get_text_feature_indices() or estimator.get_embedding_feature_indices():
        raise UnreadableError("it has text or embedding features")
    with tempfile.TemporaryDirectory() as folder:
        estimator.save_model(str(path := Path(folder, "model.json")), format="json", pool=pool)
        return json.loads(path.read_text(encoding="utf-8"))


def catboost_forest(estimator: Any) -> Forest:
    if estimator.get_cat_feature_indices():
        raise UnreadableError("it has categorical features, which only onnxloom.convert writes")
    return catboost_trees(estimator, catboost_dump(estimator))


def catboost_trees(estimator: Any, dump: Mapping[str, Any]) -> Forest:
    """After the model's columns the trees read a feature for each test of a category, and then each statistic."""
    info, (scale, bias) = dump["features_info"], dump["scale_and_bias"]
    features = {feature["feature_index"]: feature for feature in info.get("float_features", ())}
    tests = sum(len(feature.get("values", ())) for feature in info.get("categorical_features", ()))
    # Splits are numbered in that order too.
    borders = [[0.5]] * tests + [statistic["borders"] for statistic in info.get("ctrs", ())]
    derived = [(len(estimator.feature_names_) + n, border) for n, own in enumerate(borders) for border in own]
    first_derived = sum(len(feature["borders"] or ()) for feature in features.values())

    def branch(split: dict[str, Any], children: tuple[Any, Any]) -> Branch:
        if split["split_type"] != "FloatFeature":
            place, border = derived[split["split_index"] - first_derived]
            return Branch(place, float(np.float32(border)), True, children)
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
    loss = estimator.get_all_params().get("loss_function", "").partition(":")[0]
    # The plain class predicts raw sums, whatever the loss.
    is_raw = type(estimator).__name__ == "CatBoost" and loss != "RMSEWithUncertainty"
    link = "identity" if is_raw else _CATBOOST_LINKS.get(loss, "identity")
    link = "logistic" if link == "identity" and hasattr(estimator, "predict_proba") else link
    return Forest(trees, [0] * len(trees), np.zeros(trees[0].values.shape[1]) + bias, link, rounds=True)

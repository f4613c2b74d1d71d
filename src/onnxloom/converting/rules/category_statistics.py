"""The features that CatBoost makes of categories: a test for one of them, or a statistic of the target.

A statistic is stored by a hash of some categories and tests. The model has only the hashes of the categories, so
their spelling must come from the table.
"""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from onnxloom.converting.arithmetic import codes, looked_up
from onnxloom.converting.features import Features, columns_of, is_gap, joined
from onnxloom.converting.trees.boosters import catboost_dump
from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.writer import FLOAT32, INT64, Matrix
from onnxloom.errors import quoted
from onnxloom.reports import counted
from onnxloom.values import Tensor

# Each part turns a hash h into _FACTOR * (h + _FACTOR * part), in 64 bits.
_FACTOR = 0x4906BA494954CB65
_EMPTY_BUCKET = -1
# No category's hash, since those have 32 bits.
_UNKNOWN = 1 << 40
_MOST_COMBINATIONS = 20_000_000


def catboost_features(step: Any, dump: Mapping[str, Any], x: Features) -> Matrix:
    """The columns, with each category's place left 0; then the tests; then the statistics."""
    info = dump["features_info"]
    if not (categorical := info.get("categorical_features")):
        return x.numbers(FLOAT32)
    places = [feature["flat_feature_index"] for feature in categorical]
    spellings = _hashes(step, x, places)
    _check_complete(dump, spellings, [str(x.names[place]) if x.names else str(place) for place in places])
    hashed = [
        codes(x.columns[place].alone(), list(known), list(known.values()), _UNKNOWN)
        for place, known in zip(places, spellings, strict=True)
    ]
    numeric = {feature["feature_index"]: feature for feature in info.get("float_features", ())}

    def part(element: Mapping[str, Any]) -> Matrix:
        if element["combination_element"] == "cat_feature_value":
            return hashed[element["cat_feature_index"]]
        if element["combination_element"] == "cat_feature_exact_value":
            return hashed[element["cat_feature_index"]].equals(element["value"]).astype(INT64)
        feature = numeric[element["float_feature_index"]]
        cells = x.columns[feature["flat_feature_index"]].alone().astype(FLOAT32)
        above = (cells > element["border"]).astype(INT64)
        return above + cells.op("IsNaN").astype(INT64) if feature["nan_value_treatment"] == "AsTrue" else above

    statistics = info.get("ctrs", ())
    elements = {statistic["identifier"]: statistic["elements"] for statistic in statistics}

    @cache
    def bucket(identifier: str) -> Matrix:
        first, *others = map(part, elements[identifier])
        key = first * _FACTOR * _FACTOR
        for other in others:
            key = (key + other * _FACTOR) * _FACTOR
        keys, _ = _buckets(dump["ctr_data"][identifier])
        return codes(key, keys.tolist(), range(len(keys)), len(keys))

    tests = [cells.equals(v) for cells, f in zip(hashed, categorical, strict=True) for v in f.get("values", ())]
    values = [looked_up(_values(s, dump["ctr_data"][s["identifier"]]), bucket(s["identifier"])) for s in statistics]
    (unused,) = columns_of((hashed[0] > _UNKNOWN).astype(FLOAT32))
    own = [unused if place in places else column for place, column in enumerate(x.columns)]
    return joined([*own, *columns_of(*tests, *values)], FLOAT32)


def _hashes(step: Any, x: Features, places: list[int]) -> list[dict[Any, int]]:
    """For each categorical column, the hash of each of its values."""
    from catboost import Pool

    cells = np.asarray(x.sample, object)[:, places]
    distinct = [{cell for cell in column.tolist() if not is_gap(cell)} for column in cells.T]
    spelled = [{cell: cell if isinstance(cell, str) else str(int(cell)) for cell in own} for own in distinct]
    texts = sorted({text for own in spelled for text in own.values()})
    rows = np.zeros((len(texts), len(x.columns)), object)
    rows[:, places] = np.array(texts, object)[:, None]
    pool = Pool(rows, cat_features=places, feature_names=step.feature_names_)
    found = {entry["value"]: entry["hash"] for entry in catboost_dump(step, pool)["features_info"]["cat_features_hash"]}
    signed = {text: int(np.int64(number).astype(np.int32)) for text, number in found.items()}
    return [{cell: signed[text] for cell, text in sorted(own.items(), key=str)} for own in spelled]


def _buckets(table: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """The hashes, and the counts that each has."""
    entries = np.array(table["hash_map"], object).reshape(-1, table["hash_stride"])
    keys = np.array(list(map(int, entries[:, 0])), np.uint64).view(INT64)
    return keys[keys != _EMPTY_BUCKET], entries[keys != _EMPTY_BUCKET, 1:].astype(FLOAT32)


def _values(statistic: Mapping[str, Any], table: Mapping[str, Any]) -> Tensor:
    """For each bucket, and last for a hash that has none."""
    _, counts = _buckets(table)
    counts = np.vstack([counts, np.zeros((1, counts.shape[1]), FLOAT32)])
    kind, border, total = statistic["ctr_type"], statistic["target_border_idx"], counts.sum(1)
    if kind == "Borders":
        good = counts[:, border + 1 :].sum(1)
    elif kind == "Buckets":
        good = counts[:, border]
    elif kind in ("Counter", "FeatureFreq"):
        good, total = counts[:, 0], np.float32(table["counter_denominator"])
    else:
        good, total = counts[:, 0], counts[:, 1]
    share = (good + statistic["prior_numerator"]) / (total + statistic["prior_denomerator"])
    return (share + statistic["shift"]) * statistic["scale"]


def _check_complete(dump: Mapping[str, Any], spellings: list[dict[Any, int]], names: list[str]) -> None:
    """The file would take a category that the table lacks for a new one. Each stored hash must so be accounted for."""
    info, known = dump["features_info"], [np.array(list(own.values()), INT64) for own in spellings]

    def choices(element: Mapping[str, Any]) -> Tensor:
        is_category = element["combination_element"] == "cat_feature_value"
        return known[element["cat_feature_index"]] if is_category else np.arange(2)

    def size(statistic: Mapping[str, Any]) -> int:
        return math.prod(len(choices(element)) for element in statistic["elements"])

    for number, feature in enumerate(info["categorical_features"]):
        absent = len(np.setdiff1d(feature.get("values", ()), known[number]))
        element = {"cat_feature_index": number, "combination_element": "cat_feature_value"}
        # Any one statistic of a column has all its categories.
        least = min((s for s in info.get("ctrs", ()) if element in s["elements"]), key=size, default=None)
        if least is not None:
            if size(least) > _MOST_COMBINATIONS:
                raise UnreadableError(f"it is not possible to tell if the table has all of {quoted(names[number])}")
            keys = np.zeros(1, INT64)
            for part in map(choices, least["elements"]):
                keys = ((keys[:, None] + part * _FACTOR) * _FACTOR).ravel()
            absent += len(np.setdiff1d(_buckets(dump["ctr_data"][least["identifier"]])[0], keys))
        if absent:
            raise UnreadableError(
                f"it keeps only hashes of its categories, and the table's column {quoted(names[number])} does not "
                f"account for {counted(absent, 'value')}. Give a table that has every category that it was fitted on"
            )

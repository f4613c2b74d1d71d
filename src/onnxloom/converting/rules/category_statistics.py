"""The features that CatBoost makes of categories: a test for one of them, or a statistic of the target.

A statistic is stored by a hash of some categories and tests. The model has only the hashes of the categories, so
their spelling must come from the table. If the table lacks one, a value that it does not have may be that category or
a new one, so the model is refused.
"""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from onnxloom.converting.arithmetic import codes, looked_up
from onnxloom.converting.conversion import Conversion
from onnxloom.converting.features import Features, columns_of, is_gap, joined
from onnxloom.converting.trees.boosters import catboost_dump
from onnxloom.converting.writer import FLOAT32, INT64, Matrix
from onnxloom.errors import quoted
from onnxloom.values import Tensor

# Each part turns a hash h into _FACTOR * (h + _FACTOR * part), in 64 bits.
_FACTOR = 0x4906BA494954CB65
_EMPTY_BUCKET = -1
# No category's hash, since those have 32 bits.
_UNKNOWN = 1 << 40
_MOST_COMBINATIONS = 20_000_000
_SPARE_CODES = 100
_MOST_CODES = 20_000


def catboost_features(conversion: Conversion, step: Any, dump: Mapping[str, Any], x: Features) -> Matrix:
    """The columns, with each category's place left 0; then the tests; then the statistics."""
    info = dump["features_info"]
    if not (categorical := info.get("categorical_features")):
        return x.numbers(FLOAT32)
    places = [feature["flat_feature_index"] for feature in categorical]
    hashed = _hashed(conversion, step, dump, x, places)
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


def _hashed(conversion: Conversion, step: Any, dump: Mapping[str, Any], x: Features, places: list[int]) -> list[Matrix]:
    distinct = [_distinct(x.take([place]).sample) for place in places]
    spellings = _hashes(step, x, places, distinct)
    cells = [np.asarray(x.take([place]).sample, object).ravel() for place in places]
    if lacking := _incomplete(dump, spellings, cells):
        guessed = [own | _small_numbers(own) if number in lacking else own for number, own in enumerate(distinct)]
        spellings = _hashes(step, x, places, guessed)
        lacking = _incomplete(dump, spellings, cells)
    if lacking:
        names = [quoted(str(x.names[places[n]])) if x.names else f"column {places[n]}" for n in sorted(lacking)]
        conversion.lacks.append(
            f"Cannot convert {conversion.place}, because the table lacks categories that it was fitted on, in "
            f"{' or '.join(names)}. CatBoost keeps only their hashes, so a file could not tell them from new ones. "
            "Convert with the table of the fit, or with one that has a row for each of its categories."
        )
    return [
        codes(x.columns[place].alone(), list(known), list(known.values()), _UNKNOWN)
        for place, known in zip(places, spellings, strict=True)
    ]


def _distinct(column: Any) -> set[Any]:
    """With the categories that a pandas column declares, and no row has."""
    declared = [value for kind in getattr(column, "dtypes", ()) if kind == "category" for value in kind.categories]
    return {cell for cell in (*np.asarray(column, object).ravel().tolist(), *declared) if not is_gap(cell)}


def _small_numbers(values: set[Any]) -> set[Any]:
    """What a column of codes is likely to hold as well."""
    if any(isinstance(value, str | bool) for value in values):
        return set()
    return set(range(-1, min(2 * int(max(values, default=0)) + _SPARE_CODES, _MOST_CODES)))


def _hashes(step: Any, x: Features, places: list[int], distinct: list[set[Any]]) -> list[dict[Any, int]]:
    """For each categorical column, the hash of each of its `distinct` values."""
    from catboost import Pool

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


def _incomplete(dump: Mapping[str, Any], spellings: list[dict[Any, int]], cells: list[Tensor]) -> set[int]:
    """The categorical columns that may have a stored hash which no spelling accounts for."""
    info, known = dump["features_info"], [np.array(list(own.values()), INT64) for own in spellings]

    def choices(element: Mapping[str, Any]) -> Tensor:
        is_category = element["combination_element"] == "cat_feature_value"
        return known[element["cat_feature_index"]] if is_category else np.arange(2)

    def size(statistic: Mapping[str, Any]) -> int:
        return math.prod(len(choices(element)) for element in statistic["elements"])

    def is_complete(statistic: Mapping[str, Any]) -> bool:
        # Of too many combinations, only those in the table's rows are tried. The rows of the fit have all.
        by_row = size(statistic) > _MOST_COMBINATIONS
        keys = np.zeros((1, len(cells[0]) if by_row else 1), INT64)
        for element in statistic["elements"]:
            if by_row and element["combination_element"] == "cat_feature_value":
                number = element["cat_feature_index"]
                part = np.array([[spellings[number].get(cell, _UNKNOWN) for cell in cells[number]]], INT64)
            else:
                part = choices(element)[:, None]
            keys = ((keys[:, None] + part * _FACTOR) * _FACTOR).reshape(-1, keys.shape[1])
        return bool(np.isin(_buckets(dump["ctr_data"][statistic["identifier"]])[0], keys).all())

    lacking = set()
    for number, feature in enumerate(info["categorical_features"]):
        element = {"cat_feature_index": number, "combination_element": "cat_feature_value"}
        # Any one statistic of a column has all its categories.
        least = min((s for s in info.get("ctrs", ()) if element in s["elements"]), key=size, default=None)
        if not np.isin(feature.get("values", ()), known[number]).all() or (least and not is_complete(least)):
            lacking.add(number)
    return lacking

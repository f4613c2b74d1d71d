"""A shipped model scores records as `onnxloom.score` does. One table of cases tests every host."""

import ctypes
import datetime
import json
import math
import warnings
from functools import partial

import numpy as np
import pytest

import onnxloom
from onnxloom.tables.columns.stored import Refused, StoredColumn, store_columns, store_refused
from support.models import parse
from support.shipped import CModel, shipped_package
from support.web import NODE, in_node, installed_package

USUAL = {"term": 36, "grade": "b", "rate %": 0.5, "count": 2, "city": "Oslo"}
RESULTS = dict(zip(USUAL, ("x_0", "x_1", "x_2", "n", "c"), strict=True))
NAN = math.nan
# A column, its cell, and what the model is fed or why the cell is refused. The city is encoded in the model.
CELLS = [
    *(("term", cell, code) for cell, code in [(12, 0), (60.0, 2), ("36", 1), (None, NAN), (NAN, NAN), (1, NAN)]),
    *(("grade", cell, code) for cell, code in [("a", 0), ("B", NAN), ("", NAN), (None, NAN), (7, 2), (True, 3)]),
    *(("rate %", cell, 1234.5) for cell in (1234.5, "1234.5", " +1.2345e3 ", "1,234.5", "1 234.5")),
    *(("rate %", cell, NAN) for cell in (None, "", "NA", " null ", "nan")),
    *(("rate %", cell, fed) for cell, fed in [(True, 1), ("FALSE", 0), ("\N{MINUS SIGN}2", -2), ("-inf", -math.inf)]),
    *(("rate %", cell, "is not a number") for cell in ("abc", "1,234", "0x10", "1_000", "5%")),
    *(("count", cell, fed) for cell, fed in [(-3, -3), (4.0, 4), ("5.0", 5), (True, 1)]),
    *(("count", cell, "does not fit int32") for cell in (2.5, 2**31, "1e10")),
    *(("city", cell, code) for cell, code in [("Oslo", 0), ("Rome", -1), ("", -1), (12, 1), (12.0, 1)]),
    *(("city", cell, 2) for cell in (None, NAN)),
    *(("city", cell, 3) for cell in (40123456789, 40123456789.0, "40123456789")),
    ("term", "long", "is not a number"),
    ("rate %", 1e39, "is too large for float32"),
    ("count", None, "is missing, and int32 has no NaN"),
]
IN_NODE = """
const session = await InferenceSession.create();
const heard = [];
console.warn = (message) => heard.push(message);
const records = JSON.parse(given, (_, value) => (value === "<NaN>" ? NaN : value));
// JSON has no NaN or infinity, so they go as text in a list.
const spelled = (row) => Object.entries(row).map(([key, x]) => [key, Number.isFinite(+x) || x.length ? x : [`${x}`]]);
const result = await session.score(records).then(
  (rows) => ({ rows: [rows].flat().map(spelled) }),
  (error) => ({ error }),
);
assert(!result.error || result.error instanceof FeedError, result.error);
answer({ rows: result.rows, error: result.error?.message, heard });
"""


def loans():
    model = parse("""g (float[N, 3] X, int32[N, 1] count, string[N, 1] city) => (x, n, c) {
        x = Identity(X) n = Identity(count)
        c = ai.onnx.ml.LabelEncoder <
            keys_strings = ["Oslo", "12", "40123456789", "nan"], values_int64s = [0, 1, 3, 2]> (city)
    }""")
    columns = [
        StoredColumn("term", (12, 36, 60)),
        StoredColumn("grade", ("a", "b", "7", "True")),
        StoredColumn("rate %"),
    ]
    store_columns(model, {"X": columns})
    return model


class RefusedError(Exception):
    pass


def in_python(score, refusal, records):
    try:
        result = score(records)
    except refusal as error:
        raise RefusedError(error) from None
    return result if isinstance(records, list) else [result]


def in_javascript(folder, records):
    result = in_node(folder, IN_NODE, json.dumps(records).replace("NaN", '"<NaN>"'))
    for message in result["heard"]:
        warnings.warn(message, stacklevel=1)
    if "error" in result:
        raise RefusedError(result["error"])
    return [{key: float(x[0]) if isinstance(x, list) else x for key, x in row} for row in result["rows"]]


def host_for(kind, model, folder):
    if kind == "tables":
        return partial(in_python, partial(onnxloom.score, onnxloom.InferenceSession(model)), onnxloom.FeedError)
    if kind == "wheel":
        package = shipped_package(model, folder)
        return partial(in_python, package.InferenceSession().score, package.FeedError)
    installed_package(model, folder)
    return partial(in_javascript, folder)


NPM = pytest.param("npm", marks=[pytest.mark.elsewhere, pytest.mark.skipif(not NODE, reason="Node is not installed")])
pytestmark = pytest.mark.filterwarnings("ignore:In column .* never seen", "ignore:.* takes as a new category")


@pytest.fixture(scope="module", params=["tables", "wheel", NPM])
def score(request, tmp_path_factory):
    return host_for(request.param, loans(), tmp_path_factory.mktemp("loans"))


def test_each_cell(score):
    for column, cell, expected in CELLS:
        record = USUAL | {column: cell}
        if isinstance(expected, str):
            with pytest.raises(RefusedError, match=f"row 0 .*column '{column}': .* {expected}"):
                score([record])
        else:
            np.testing.assert_equal(float(score([record])[0][RESULTS[column]]), expected, f"{column}: {cell!r}")


def test_each_cell_in_c(tmp_path):
    model = CModel(loans(), tmp_path)
    library = model.library
    library.m_column_at.restype = ctypes.POINTER(ctypes.c_char_p)
    columns = {library.m_column_at(n)[0].decode(): library.m_column_at(n) for n in range(len(USUAL))}
    assert [*columns] == [*USUAL] and not library.m_column_at(len(USUAL))
    assert '"term", element 0 of a row of inputs[0], fed as the place of its value among 12, 36, 60' in model.header
    floats, counts, cities = np.zeros((2, 3), np.float32), np.zeros((2, 1), np.int32), (ctypes.c_char_p * 2)(b"", b"")

    def put(column, cell):
        data = {"count": counts.ctypes, "city": cities}.get(column, floats.ctypes)
        if cell is None or isinstance(cell, bytes):
            return library.m_set_text(columns[column], data, ctypes.c_int64(1), cell)
        return library.m_set_number(columns[column], data, ctypes.c_int64(1), ctypes.c_double(cell))

    for column, cell, expected in CELLS:
        given = cell.encode() if isinstance(cell, str) else cell
        is_gap = cell is None or cell is NAN
        is_of_its_kind = is_gap or isinstance(cell, str) == isinstance(USUAL[column], str)
        if put(column, given):
            assert isinstance(expected, str) or not is_of_its_kind, (column, cell)
            continue
        assert is_of_its_kind, (column, cell)
        texts = np.array([[text.decode()] for text in cities], object)
        results = dict(zip(USUAL, np.column_stack(model.run([floats, counts, texts]))[1], strict=True))
        np.testing.assert_equal(results[column], expected, f"{column}: {cell!r}")
        put("city", None)


@pytest.mark.parametrize("kind", ["tables", "wheel", NPM])
def test_dates_are_fed_as_seconds(kind, tmp_path):
    model = parse("g (double[N, 1] day) => (seconds) { seconds = Identity(day) }")
    store_columns(model, {"day": [StoredColumn("day", is_date=True)]})
    score = host_for(kind, model, tmp_path)
    cells = {"1970-01-02": 86400, " 1969-12-31 23:59 ": -60, "2024-02-29T01:00:01.25": 1709168401.25}
    cells |= {"1970-01-01 02": 7200, None: NAN, "": NAN, "NaT": NAN}
    refused = ["01/02/2024", "2023-02-29", "2024-01", "2024-01-02 24:00", "2024-01-02T10:00:00Z", 20240102]
    if kind != "npm":
        cells |= {datetime.date(1970, 1, 3): 172800, datetime.datetime(1970, 1, 1, 0, 1): 60}
        cells |= {np.datetime64("1970-01-01T00:00:05"): 5}
        refused.append(datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC))
    for cell, seconds in cells.items():
        np.testing.assert_equal(float(score([{"day": cell}])[0]["seconds"]), seconds, repr(cell))
    for cell in refused:
        with pytest.raises(RefusedError, match=r"column 'day': .* not a date"):
            score([{"day": cell}])


def gapless_loans():
    model = loans()
    store_refused(model, {"X": Refused(frozenset({2}), frozenset({2})), "city": Refused(frozenset({0}))})
    return model


@pytest.mark.parametrize("kind", ["tables", "wheel", NPM])
def test_a_column_that_takes_no_gaps(kind, tmp_path):
    score = host_for(kind, gapless_loans(), tmp_path)
    assert len(score([USUAL | {"term": None, "city": ""}])) == 1
    for column, cell in [("rate %", None), ("rate %", NAN), ("rate %", "NA"), ("city", None), ("city", NAN)]:
        with pytest.raises(RefusedError, match=f"row 1 .*column '{column}': .* is a gap"):
            score([USUAL, USUAL | {column: cell}])
    for cell in ["-inf"] if kind == "npm" else ["-inf", math.inf]:
        with pytest.raises(RefusedError, match=r"row 0 .*column 'rate %': .* is an infinity"):
            score([USUAL | {"rate %": cell}])


def test_a_column_that_takes_no_gaps_in_c(tmp_path):
    library, row = CModel(gapless_loans(), tmp_path).library, np.zeros(3, np.float32)
    library.m_column_at.restype = ctypes.POINTER(ctypes.c_char_p)
    for cell in (NAN, math.inf):
        arguments = (row.ctypes, ctypes.c_int64(0), ctypes.c_double(cell))
        assert [n for n in (0, 2) if library.m_set_number(library.m_column_at(n), *arguments)] == [2]


def test_keys_are_matched_by_name(score):
    expected = {"x_0": 1, "x_1": 1, "x_2": 0.5, "n": 2, "c": 0}
    renamed = {"id": 7, "City ": "Oslo", "COUNT": 2, "Rate_%": 0.5, "grade": "b", "term": 36}
    assert score(USUAL) == score([renamed]) == [expected]
    assert score([]) == []
    without_term = {key: cell for key, cell in USUAL.items() if key != "term"}
    assert math.isnan(score([USUAL, without_term])[1]["x_0"])
    for records, message in [
        ([without_term], "takes .*'term', which the .* lack"),
        ([without_term | {"Term": 12, "TERM": 36}], "More than one column fits"),
        ([USUAL, without_term | {"trem": 12}], "row 1 .* has the key 'trem' where others have 'term'"),
    ]:
        with pytest.raises(RefusedError, match=message):
            score(records)


@pytest.mark.parametrize(("column", "cell"), [("term", 24), ("city", "Rome")])
def test_a_new_category_is_named(score, column, cell):
    with pytest.warns(UserWarning, match=f"column '{column}', .* never seen: '?{cell}"):
        score([USUAL | {column: cell}])


@pytest.mark.parametrize("kind", ["wheel", NPM])
def test_unnamed_columns_fixed_batches_and_class_labels(kind, tmp_path):
    model = parse("""g (float[2, 2] X) => (label, probability) {
        label, p = ai.onnx.ml.LinearClassifier <
            coefficients = [1.0, 0.0, 0.0, 1.0], intercepts = [0.0, 0.0], classlabels_ints = [3, 8]> (X)
        probability = ai.onnx.ml.ZipMap <classlabels_int64s = [3, 8]> (p)
    }""")
    score, rows = host_for(kind, model, tmp_path), [[1, 2], [4, 3], [5, 6]]
    expected = onnxloom.score(model, [{"X": row} for row in rows])
    assert expected[1] == {"label": 3, "probability_3": 4, "probability_8": 3}
    assert score([{"X": row} for row in rows]) == score([{"f0": a, "f1": b} for a, b in rows]) == expected
    backwards = [{"X_1": b, "X_0": a} for a, b in rows]
    assert score(backwards) == onnxloom.score(model, backwards) == expected
    with pytest.warns(UserWarning, match="by position: 'b', 'a'"):
        assert score([{"b": b, "a": a} for b, a in rows]) == expected
    for record, message in [({"X": [1, 2, 3]}, "Rows of 3 values"), (dict.fromkeys("abc", 1), "takes 2 columns")]:
        with pytest.raises(RefusedError, match=message):
            score([record])


@pytest.mark.parametrize("kind", [NPM])
def test_keys_whose_order_javascript_loses_are_refused(kind, tmp_path):
    score = host_for(kind, parse("g (float[N, 2] X) => (y) { y = Identity(X) }"), tmp_path)
    assert score([{"0": 5, "1": 6}, {"1": 6, "0": 5}]) == [{"y_0": 5, "y_1": 6}] * 2
    for record in ({"age": 5, "2020": 6}, {"2021": 5, "2020": 6}):
        with pytest.raises(RefusedError, match="does not keep the order of keys such as '2020'"):
            score([record])

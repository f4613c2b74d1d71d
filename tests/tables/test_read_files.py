import gzip

import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from onnx import numpy_helper

from onnxloom import FeedError
from onnxloom.graph.load import load_model
from onnxloom.tables.read import read_feeds, read_labelled
from onnxloom.tables.reading import csv_blocks, csv_file
from support.tables import digits_model, echo_model

pytestmark = pytest.mark.filterwarnings("ignore:(Skipped|The first row of)")

MATRIX = load_model(digits_model()).graph.inputs
NAMED = load_model(echo_model(a="FLOAT", b="FLOAT", city="STRING")).graph.inputs
TEXT = load_model(echo_model(X="STRING")).graph.inputs
WANT = [[1.5, 2, 3], [4, np.nan, 6.25]]
CLEAN = "id,a,b,c\n007,1.5,2,3\n008,4,,6.25\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def file(tmp_path):
    def write(content, name="data.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


SAVED = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "semicolons with points": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs with decimal commas": SEMICOLONS.replace(";", "\t"),
    "quoted decimal commas": 'id,a,b,c\n007,"1,5",2,3\n008,4,,"6,25"\n',
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "title": "Sales, by region\n\n" + CLEAN,
    "padded title": "Report 2024;;;\n;;;\n" + SEMICOLONS,
    "title of two lines": '"Sales\nreport"\n' + CLEAN,
    "separator line": "sep=;\n" + SEMICOLONS,
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "trailing separators below the header": CLEAN.replace("3\n", "3,\n").replace("5\n", "5,\n"),
    "spaces": CLEAN.replace(",", ", "),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(file, form):
    np.testing.assert_array_equal(read_feeds(MATRIX, file(SAVED[form]), keep=["id"])["X"], WANT)
    feeds = read_feeds(NAMED, file(SAVED[form].replace("id", "City")))
    np.testing.assert_array_equal(np.hstack([feeds["a"], feeds["b"]]), np.array(WANT)[:, :2])
    assert feeds["city"].tolist() == [["007"], ["008"]]


@pytest.mark.parametrize(
    "text",
    [
        "1.5,2,3\n4,,6.25\n",
        "1,5;2;3\n4;;6,25\n",
        "\ufeff1.5,2,3\n4,,6.25\n",
        "0,1,2\n1.5,2,3\n4,,6.25\n",
        "Measurements\n\n1.5,2,3\n4,,6.25\n",
        "Measurements,,\na,b,2020\n1.5,2,3\n4,,6.25\n",
    ],
)
def test_the_header_is_found_with_no_names_to_go_by(file, text):
    np.testing.assert_array_equal(read_feeds(MATRIX, file(text))["X"], WANT)


def test_a_first_row_that_is_mostly_empty_is_data(file):
    np.testing.assert_array_equal(read_feeds(MATRIX, file("1,,\n4,5,6\n"))["X"], [[1, np.nan, np.nan], [4, 5, 6]])


@pytest.mark.parametrize("row", ["NA,NA,NA", "n/a,,"])
def test_a_first_row_of_missing_marks_is_data(file, row):
    np.testing.assert_array_equal(read_feeds(MATRIX, file(f"{row}\n4,5,6\n"))["X"], [[np.nan] * 3, [4, 5, 6]])


def test_a_space_after_each_separator_is_dropped_beside_quoted_cells_too(file):
    feeds = read_feeds(NAMED, file('a, b, city, note\n1, 2, Lyon,"good, very good"\n'))
    assert feeds["city"].tolist() == [["Lyon"]]
    assert read_feeds(NAMED, file("a,city,b\n1, Lyon, 2\n"))["city"].tolist() == [[" Lyon"]]


def test_text_stays_as_typed(file):
    texts = read_feeds(TEXT, file('review\n007\nNA\n" a, ""b""\nc"\n""\n#1; 2\n'))["X"]
    assert texts.ravel().tolist() == ["007", "NA", ' a, "b"\nc', "", "#1; 2"]


def test_a_lone_inputs_name_tells_the_header_from_a_title(file):
    inputs = load_model(echo_model(review="STRING")).graph.inputs
    assert read_feeds(inputs, file("From March\n\nReview\ngood\n"))["review"].tolist() == [["good"]]
    assert read_feeds(TEXT, file("letter\nw\nx\ny\n"))["X"].ravel().tolist() == ["w", "x", "y"]


def test_options_settle_what_a_file_cannot(file):
    assert read_feeds(TEXT, file("good\nbad\n"), header=False)["X"].tolist() == [["good"], ["bad"]]
    assert read_feeds(MATRIX, file("1,2,3\n4,5,6\n"), header=True)["X"].tolist() == [[4, 5, 6]]
    assert read_feeds(MATRIX, file("a:b:c\n1,250:2:3\n"), separator=":", decimal=",")["X"].tolist() == [[1.25, 2, 3]]
    feeds = read_feeds(NAMED, file("Lyon,1,2\n"), columns=["column_2", "column_3", "column_1"])
    assert [value.item() for value in feeds.values()] == [1, 2, "Lyon"]


@pytest.mark.parametrize("row", ['"1,234.5",2,3', "1.234,5;2;3", "1\xa0234,5\t2\t3"])
def test_thousands_before_a_fraction(file, row):
    assert read_feeds(MATRIX, file(row))["X"].tolist() == [[1234.5, 2, 3]]


def test_gzip(file):
    path = file(gzip.compress(CLEAN.encode()), "DATA.CSV.GZ")
    np.testing.assert_array_equal(read_feeds(MATRIX, path, keep="id")["X"], WANT)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("plain_rows", [0, 20_000])
def test_another_encoding_is_an_option_and_not_a_guess(file, encoding, plain_rows):
    path = file(("a,b,city\n" + "1,2,Lyon\n" * plain_rows + "1,2,Zürich €\n").encode(encoding))
    with pytest.raises(FeedError, match=r"not utf-8 text.*--encoding"):
        read_feeds(NAMED, path)
    assert read_feeds(NAMED, path, encoding=encoding)["city"][-1] == "Zürich €"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "is empty"),
        ("a,b,city\n1,2,x\n3,4\n5,6,z\n", "line 3: 2 cells where the table has 3 columns: '3,4'"),
        ("a,b,city\n1,2,x\n3,4,y\n5,6,z,extra\n", "line 4: 4 cells"),
        ("a,b,city\n5,6,z,extra\n", "line 2: 4 cells"),
        ('a,b,city\n1,2,"x\n3,4,y\n', "line 2: a quoted cell is not closed"),
        ('Title\na,b,city\n1,2,"x\ny"\n\n,,\n3,oops,z\n', r"row 2 \(line 7\), column 'b': 'oops' is not a number"),
        ("a\tb\tcity\n1,234\t2\tx\n", "'1,234' is not a number with a decimal point"),
        ("a;b;city\n1,5;2,5;x\n1.234;2;x\n", "'1.234' is not a number with a decimal comma"),
        ("1,2,x\n3,4,y\n", "has no header.*'a', 'b', 'city'"),
        ("1,2,x\na,b,city\n3,4,y\n", "has no header"),
        ("a,b,B,city\n1,2,3,x\n", "More than one column fits the input 'b'"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(file, text, said):
    with pytest.raises(FeedError, match=said):
        read_feeds(NAMED, file(text))


def test_a_file_of_many_blocks_loses_no_row_and_counts_them_all(file):
    text = "a,b,city\n" + "".join(f'{row},0,"two\nlines"\n' for row in range(150_000))
    np.testing.assert_array_equal(read_feeds(NAMED, file(text))["a"].ravel(), np.arange(150_000))
    with pytest.raises(FeedError, match=r"row 150001 \(line 300002\)"):
        read_feeds(NAMED, file(text + "x,0,y\n"))


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-12], "Cannot read"),
        ("a.parquet", b"text", "as Parquet"),
        ("a.npy", b"text", "not a NumPy file"),
        ("a.npz", b"PK\x03\x04cut", "Cannot read"),
        ("a.xlsx", b"PK", "Cannot tell the format"),
    ],
)
def test_a_damaged_file_is_refused(file, name, content, said):
    with pytest.raises(FeedError, match=said):
        read_feeds(MATRIX, file(content, name))


def test_a_glob_is_read_in_natural_order_and_by_the_first_files_columns(file, tmp_path):
    file("c,b,a\n6,5,4\n", "part.10.csv")
    file("a,b,c\n1,2,3\n", "part.2.csv")
    assert read_feeds(MATRIX, tmp_path / "part.*.csv")["X"].tolist() == [[1, 2, 3], [4, 5, 6]]
    assert read_feeds(MATRIX, file("1,2,3\n", "odd [1]*.csv"))["X"].tolist() == [[1, 2, 3]]
    with pytest.raises(FeedError, match="No file matches"):
        read_feeds(MATRIX, tmp_path / "*.parquet")


def test_parquet_leaves_out_a_pandas_index_and_adds_partition_keys(tmp_path):
    pd.DataFrame(WANT, index=[7, 3]).rename(columns=str).to_parquet(tmp_path / "a.parquet")
    np.testing.assert_array_equal(read_feeds(MATRIX, tmp_path / "a.parquet")["X"], WANT)
    table = pa.table({"a": [1, 2], "b": [3, 4], "city": ["São Paulo", "007"]})
    pq.write_to_dataset(table, tmp_path / "set", partition_cols=["city"])
    (tmp_path / "set" / "_SUCCESS").touch()
    for path in (tmp_path / "set", tmp_path / "set" / "*"):
        feeds = read_feeds(NAMED, path)
        assert (feeds["a"].tolist(), feeds["city"].tolist()) == ([[2], [1]], [["007"], ["São Paulo"]])


def test_arrays_go_by_name_and_are_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", city=["x"], B=[2], a=[1], spare=[0])
    assert {k: v.item() for k, v in read_feeds(NAMED, tmp_path / "a.npz").items()} == {"a": 1, "b": 2, "city": "x"}
    np.save(tmp_path / "a.npy", np.array([{}], object))
    with pytest.raises(FeedError, match="pickled"):
        read_feeds(MATRIX, tmp_path / "a.npy")
    np.save(tmp_path / "a.npy", np.ones(3))
    with pytest.raises(FeedError, match="inputs are 'a', 'b', 'city'"):
        read_feeds(NAMED, tmp_path / "a.npy")


def test_a_data_set_is_read_by_name_or_else_by_number(tmp_path):
    inputs = load_model(echo_model(**{f"x{number}": "INT64" for number in range(11)})).graph.inputs
    for names, want in (([""] * 11, range(11)), ([f"x{10 - n}" for n in range(11)], range(10, -1, -1))):
        for number, name in enumerate(names):
            onnx.save_tensor(numpy_helper.from_array(np.array(number), name), tmp_path / f"input_{number}.pb")
        feeds = read_feeds(inputs, tmp_path)
        assert [feeds[info.name].item() for info in inputs] == list(want)


@pytest.mark.parametrize(
    ("cells", "want"),
    [(("1", "0"), np.int64([1, 0])), (("1,5", "2"), np.float64([1.5, 2])), (("007", "1"), np.array(["007", "1"], "O"))],
)
def test_a_target_is_set_aside_and_typed(file, cells, want):
    ((feeds, (target,)),) = read_labelled(MATRIX, file("a;y;b;c\n1;{};2;3\n4;{};5;6\n".format(*cells)), ["y"])
    assert feeds["X"].tolist() == [[1, 2, 3], [4, 5, 6]]
    np.testing.assert_array_equal(target, want, strict=True)


def test_an_empty_target_is_refused(file):
    with pytest.raises(FeedError, match=r"row 2 .*'y': the target is empty"):
        next(read_labelled(MATRIX, file("a,b,c,y\n1,2,3,1\n4,5,6,\n"), ["y"]))


@pytest.mark.parametrize("blocks_at_a_time", [1, 8])
@pytest.mark.parametrize("decimal", ".,")
@pytest.mark.parametrize(
    ("odd_row", "want"),
    [
        ('"x;\ny";1;2;3', [1, 2, 3]),
        ("x;NA;2;3", [np.nan, 2, 3]),
        ("x; 1 ;true;1e2", [1, 1, 100]),
        ("x;;;", [np.nan] * 3),
        (";;;", None),
        ("  ", None),
        ("\r\n" * 300, None),
    ],
    ids=["quotes", "missing mark", "spellings", "empty cells", "empty row", "spaces", "empty lines"],
)
def test_an_odd_row_anywhere_in_a_long_file(file, monkeypatch, blocks_at_a_time, decimal, odd_row, want):
    monkeypatch.setattr(csv_file, "_BLOCK_BYTES", 256)
    monkeypatch.setattr(csv_blocks, "_BLOCKS_AT_A_TIME", blocks_at_a_time)
    numbers = (np.arange(900).reshape(300, 3) / 8).tolist()
    rows = [f"é{n};{a};{b};{c}".replace(".", decimal) for n, (a, b, c) in enumerate(numbers)]
    for place, end in ((0, "\n"), (137, ""), (300, "\n"), (300, "")):
        path = file("\ufeffé;a;b;c\n" + "\r\n".join([*rows[:place], odd_row, *rows[place:]]) + end)
        got = read_feeds(MATRIX, path, keep=["é"])["X"]
        np.testing.assert_array_equal(got, [*numbers[:place], *([want] if want else []), *numbers[place:]])


@pytest.mark.parametrize(
    ("odd_row", "message"),
    [
        (b"x,1,oops,3", r"row 20001 \(line 20002\), column 'b': 'oops' is not a number"),
        (b"x,1,1e39,3", r"row 20001 \(line 20002\), column 'b': .* is too large for float32"),
        (b"x,1,2", "line 20002: 3 cells"),
        (b"\xe9,1,2,3", "--encoding"),
    ],
)
def test_a_fault_late_in_a_file_is_placed(file, monkeypatch, odd_row, message):
    monkeypatch.setattr(csv_file, "_BLOCK_BYTES", 4096)
    with pytest.raises(FeedError, match=message):
        read_feeds(MATRIX, file(b"id,a,b,c\n" + b"x,1,2,3\n" * 20_000 + odd_row + b"\nx,1,2,3\n"), keep=["id"])

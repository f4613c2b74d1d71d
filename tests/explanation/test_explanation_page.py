"""The page of an explanation in Chromium, under real key presses and clicks."""

import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from onnxloom import Explainer, OnnxLoomError
from onnxloom.cli.main import build_app
from support.browser import SHIFT, running_browser
from support.models import parse
from support.tables import saved

NAMES = ["年齢\u3000区分", "net\xa0pay", "the_number_of_days_since_the_last_payment_was_received"]
RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame(RANDOM.normal(size=(60, 3)), columns=NAMES)
WEIGHTS = RANDOM.normal(size=(3, 4)).astype(np.float32)
SCORES = ROWS.to_numpy() @ WEIGHTS
PROBABILITIES = np.exp(SCORES) / np.exp(SCORES).sum(1, keepdims=True)
MODEL = parse("g (float[N,3] x) => (float[N,4] p) { z = MatMul(x, w) p = Softmax(z) }", w=WEIGHTS)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    yield from running_browser(tmp_path_factory)


@pytest.fixture(scope="module")
def explainer():
    return Explainer(MODEL, ROWS, columns=NAMES)


@pytest.fixture
def command_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(MODEL, tmp_path)

    def run(rows, *options):
        rows.to_csv("rows.csv", index=False)
        line = ["explain", "model.onnx", "rows.csv", "--background", "rows.csv", "--html", "page.html", *options]
        result = CliRunner().invoke(build_app(), [*line, "--columns", ",".join(NAMES)])
        assert result.exit_code == 0, result.output
        return (tmp_path / "page.html").read_text(encoding="utf-8")

    return run


def chosen(browser, control):
    return browser.value(f"byId('{control}').selectedOptions[0].text")


def charted(browser):
    """The row and the class whose score the waterfall ends in."""
    distances = np.abs(SCORES - float(browser.texts("#waterfall .number.total")[-1].replace("\u2212", "-")))
    assert distances.min() < 1e-3
    return np.unravel_index(distances.argmin(), distances.shape)


def test_an_id_is_found_exactly_or_said_to_be_absent(browser, command_page):
    ids = [500, 377, 777, 7, 770, *range(1000, 1054), 77]
    browser.open(command_page(ROWS.assign(id=ids), "--keep", "id", "--html-rows", "20"))
    for typed in ("77", "id 77"):
        answer = browser.find(typed)
        assert answer.startswith(f"{typed} is not here") and "--html-rows 60" in answer
        assert (chosen(browser, "row"), charted(browser)[0]) == ("id 500", 0)
    browser.press("Enter")
    assert chosen(browser, "row") == "id 777" and "is not here" in browser.texts("#found")[0]
    assert (browser.find("7"), chosen(browser, "row"), charted(browser)[0]) == ("1 of 5", "id 7", 3)
    browser.press("Enter", "Enter")
    browser.press("Enter", modifiers=SHIFT)
    assert (browser.texts("#found"), chosen(browser, "row"), charted(browser)[0]) == (["2 of 5"], "id 377", 1)


def test_classes_open_on_the_predicted_one_and_back_keeps_controls_and_chart_together(browser, explainer):
    browser.open(explainer(ROWS).to_html())
    assert "before the softmax" in browser.texts("#summary")[0] and "log-odds" not in browser.texts("main")[0]
    for row in range(3):
        best = SCORES[row].argmax()
        assert charted(browser) == (row, best)
        assert browser.texts("#verdict") == [
            f"Predicted: class {best}, with probability {PROBABILITIES[row, best]:.3f}."
        ]
        browser.click("#next")
    browser.click("#output-kind")
    browser.press("2")
    browser.find("41")
    browser.open("<p>Another page</p>")
    for row in (41, 3):
        browser.back()
        assert (chosen(browser, "row"), chosen(browser, "output"), charted(browser)) == (f"row {row}", "2", (row, 2))
        assert f"class 2, with probability {PROBABILITIES[row, 2]:.3f}" in browser.texts("#verdict")[0]


def test_the_command_opens_on_its_class_counts_as_python_does_and_shows_whole_names(browser, command_page):
    other = SCORES[0].argmin()
    browser.open(command_page(ROWS, "--of", str(other)))
    assert (chosen(browser, "row"), charted(browser)) == ("row 0", (0, other))
    browser.find("row 5")
    assert charted(browser) == (5, other)
    assert sorted(browser.texts("#overall .name")) == sorted(NAMES)
    assert browser.value("[...document.querySelectorAll('.name > *')].every((n) => n.scrollWidth <= n.clientWidth)")


def test_rows_go_by_their_index(browser, explainer):
    ids = [*range(58, 0, -1), "می\u200cرود", "a\xa0b"]
    browser.open(explainer(ROWS.set_axis(pd.Index(ids, name="client"))).to_html(of=1))
    for typed, row in (("3", 55), ("می\u200cرود", 58), ("a b", 59), ("row 3", 3)):
        browser.find(typed)
        assert (chosen(browser, "row"), charted(browser)) == (f"client {ids[row]}", (row, 1))
    browser.open(explainer(ROWS[10:]).to_html())
    assert chosen(browser, "row") == "index 10"
    two_levels = pd.MultiIndex.from_product([["north", "south"], range(30)], names=["shop", None])
    assert '"ids":["shop","level_1"]' in explainer(ROWS.set_axis(two_levels)).to_html()
    with pytest.raises(OnnxLoomError, match="`of` is '9'"):
        explainer(ROWS).to_html(of=9)


@pytest.mark.parametrize(
    ("ids", "shown"),
    [
        (pd.date_range("2024-01-01", periods=6), "2024-01-04"),
        (pd.period_range("2024-01", periods=6, freq="M"), "2024-04"),
        (pd.to_timedelta(range(6), "D"), "3 days"),
        (pd.Index([uuid.UUID(int=n) for n in range(6)]), "00000000-0000-0000-0000-000000000003"),
        (pd.Index([None, *range(2**60 + 1, 2**60 + 6)], dtype="Int64"), str(2**60 + 3)),
    ],
)
def test_ids_read_as_pandas_shows_them(browser, explainer, ids, shown):
    for rows, keep in ((ROWS[:6].set_axis(ids.rename("id")), ()), (ROWS[:6].assign(id=ids), "id")):
        browser.open(explainer(rows, keep=keep).to_html())
        assert (browser.find(shown), chosen(browser, "row"), charted(browser)[0]) == ("1 of 1", f"id {shown}", 3)


def test_an_id_is_found_without_its_midnight_or_its_decimal_zero_and_with_the_others(browser, command_page):
    rows = ROWS[:6].assign(day=[f"2024-01-0{n + 1} 00:00:00.000" for n in range(6)], id=np.arange(70.0, 76))
    browser.open(command_page(rows, "--keep", "day,id"))
    for typed, row in (("2024-01-02", 1), ("72", 2), ("id 73", 3), ("2024-01-05 74", 4)):
        assert (browser.find(typed), charted(browser)[0]) == ("1 of 1", row)
    browser.open(command_page(ROWS[:3].assign(id=["a", "1.0", "1"]), "--keep", "id"))
    assert (browser.find("1"), chosen(browser, "row")) == ("1 of 2", "id 1")


def test_rows_of_several_files_go_by_their_file(browser, command_page):
    # A relative path, since the search would also find the digits in the temporary folder's name.
    other = Path("later", "more rows.csv")
    other.parent.mkdir()
    ROWS[50:].to_csv(other, index=False)
    browser.open(command_page(ROWS[:10], str(other)))
    assert (browser.find("3"), chosen(browser, "row"), charted(browser)[0]) == ("1 of 2", "row 3 of rows.csv", 3)
    browser.press("Enter")
    assert (chosen(browser, "row"), charted(browser)[0]) == (f"row 3 of {other}", 53)
    assert (browser.find("row 4 of more rows.csv"), charted(browser)[0]) == ("1 of 1", 54)

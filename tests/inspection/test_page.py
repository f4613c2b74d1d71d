"""The HTML page in Chromium, under real key presses and clicks."""

from types import SimpleNamespace

import numpy as np
import onnx
import pandas as pd
import pytest
from onnx import helper
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import onnxloom
from onnxloom.inspection.page.modules import Module, ModuleMember, by_module
from onnxloom.inspection.page.turns import Moment, turns_to_show
from onnxloom.reports import Place, Report, Table
from support.browser import CONTROL, SHIFT, running_browser
from support.cases import CASES
from support.inspection import HOSTILE, hostile_model, loop_feeds, looping, quantized_network, scaled_tree
from support.models import parse

SELECTED, REPORT = ".selected > .head", "#reports section:not([hidden])"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    yield from running_browser(tmp_path_factory)


def on_numpy(model):
    return onnxloom.InferenceSession(model, engine="numpy")


def tower(layers):
    """Named as PyTorch names an encoder. Each layer adds 1."""
    nodes, x = [], "x"
    for layer in range(layers):
        module = f"/a_long_name_that_every_node_has/layer.{layer}"
        names = [f"{module}/{end}" for end in ("dense/Neg", "dense/Neg_1", "Add", "Abs")]
        nodes += [
            helper.make_node("Neg", [x], [f"{names[0]}_out"], names[0]),
            helper.make_node("Neg", [f"{names[0]}_out"], [f"{names[1]}_out"], names[1]),
            helper.make_node("Add", [f"{names[1]}_out", "one"], [f"{names[2]}_out"], names[2]),
            helper.make_node("Abs", [f"{names[2]}_out"], [x := f"{names[3]}_out"], names[3]),
        ]
    model = parse("g (float[1] x) => (float[1] y) { y = Identity(x) }", one=np.float32(1))
    model.graph.node[0].input[0] = x
    nodes.append(onnx.NodeProto.FromString(model.graph.node.pop().SerializeToString()))
    model.graph.node.extend(nodes)
    return model


def selected_name(browser):
    return browser.texts("#node .heading .name")[0]


def open_tab(browser):
    return browser.texts('#tabs [aria-pressed="true"]')[0]


def test_typing_searches_and_unfolds(browser):
    browser.open(onnxloom.to_html(looping())).press("/", *"sqrx", "Backspace", "t")
    assert browser.value("search.input.value") == "sqrt" and browser.texts("#found") == ["1 of 1"]
    assert browser.can_see(SELECTED, "Sqrt")
    browser.press("a", modifiers=CONTROL)
    browser.press(*"output")
    browser.press("Enter", "Enter")
    browser.press("Enter", modifiers=SHIFT)
    assert browser.texts("#found") == ["2 of 7"]
    browser.press(*"/-0")
    assert browser.value("search.input.value") == "output/-0" and browser.texts("#found") == ["no match"]


def test_keys_work_on_a_node(browser):
    browser.open(onnxloom.to_html(looping())).click(".head", "Loop")
    browser.value("addEventListener('keydown', (event) => (window.cancelled = event.defaultPrevented))")
    for key, modifiers in (("F5", 0), ("-", CONTROL), ("ArrowLeft", CONTROL)):
        browser.press(key, modifiers=modifiers)
        assert browser.value("window.cancelled") is not True
    browser.open(onnxloom.to_html(looping())).click(".head", "Loop")
    browser.press("Enter", "ArrowDown", "ArrowDown")
    assert browser.can_see(SELECTED, "Mod")
    browser.press("ArrowUp", "ArrowRight")
    assert browser.texts("#node h2") == ["c"]
    browser.press("Tab")
    assert browser.value("document.activeElement.id") == "width-grip"
    browser.press("Escape")
    assert browser.value("byId('node').hidden") and not browser.texts(SELECTED)


def test_a_long_attribute_can_be_read_whole(browser):
    model = scaled_tree()[0]
    browser.open(onnxloom.to_html(model)).click(".head", "Scaler")
    browser.click("#node .attributes button", "Show all")
    browser.wait_for(".whole div")
    (offsets,) = (attribute.floats for attribute in model.graph.node[0].attribute if attribute.name == "offset")
    assert np.float32(", ".join(browser.texts(".whole div")).split(", ")).tolist() == list(offsets)


def test_any_tree_can_be_read_whole(browser):
    path = CASES / "exports/lgbm_multiclass_strings/model.onnx"
    for model, tree in ((path, onnxloom.show(path).forests[0].trees - 1), (scaled_tree()[0], 0)):
        browser.open(onnxloom.to_html(model)).click(".head", "TreeEnsemble")
        browser.click("#tree")
        browser.press("a", modifiers=CONTROL)
        browser.press(*str(tree))
        lines = onnxloom.to_text(model, tree=tree).splitlines()
        browser.wait_for(".rules div", lines[0])
        assert browser.texts(".rules div") == lines
    assert len(lines) > 500


def test_a_loop_shows_the_iteration_of_its_nan(browser):
    trace = on_numpy(looping()).trace(loop_feeds(40, start=24.5), iterations=3, values=False)
    browser.open(onnxloom.to_html(looping(), trace=trace))
    assert open_tab(browser) == "Trace" and browser.can_see(SELECTED, "first NaN")
    assert browser.texts(f"{SELECTED} .overlay")[0].startswith("[24] 1 NaN")
    assert "[24] -0.5 to 175" in browser.texts(".overlay")
    browser.click("#node .inputs button", "t")
    assert browser.rows("#node table")[3][:4] == ["loop[24]/t", "float32[2]", "-0.5", "175"]


def test_every_finding_is_listed_sorts_and_leads_to_its_split(browser):
    model, x, _ = scaled_tree()
    report = onnxloom.check_precision(model, {"X": np.tile(x, (24, 1))})
    browser.open(onnxloom.to_html(model, precision=report))
    assert len(report.findings) == 192 == len(as_given := browser.rows(REPORT))
    for sign in (1, -1):
        browser.click(f"{REPORT} th button", "value")
        values = [sign * float(row[5]) for row in browser.rows(REPORT)]
        assert values == sorted(values) and len(set(values)) > 2
    split = browser.rows(REPORT)[-1][-1].split()[-1]
    browser.click(f"{REPORT} tbody tr:last-child td", "variable")
    browser.wait_for(".rules .chosen", f"# split {split}")
    assert browser.can_see(".rules .chosen")
    browser.click(f"{REPORT} th button", "value")
    assert browser.rows(REPORT) == as_given


def test_a_long_trace_is_whole_and_each_row_leads_to_its_node(browser):
    model = tower(260)
    browser.open(onnxloom.to_html(model, trace=on_numpy(model).trace({"x": [0]})))
    browser.wheel(browser.middle(REPORT), 100_000)
    browser.wait_for(f"{REPORT} td", "layer.259/Abs")
    assert len(browser.rows(REPORT)) == 260 * 4 + 2
    browser.click(f"{REPORT} td button", "layer.200/Add")
    assert selected_name(browser).endswith("layer.200/Add") and browser.can_see(SELECTED, "201")


def test_a_failed_run_opens_on_its_node(browser):
    model = tower(30)
    model.graph.node[62].op_type = "MatMul"
    trace = on_numpy(model).trace({"x": [0]}, partial=True)
    browser.open(onnxloom.to_html(model, trace=trace))
    assert browser.can_see(SELECTED, "fails here") and selected_name(browser) == model.graph.node[62].name
    assert browser.texts("#node .problem") == [str(trace.error)] and browser.can_see("#node .problem")


@pytest.mark.parametrize(("operator", "words"), [("Mystery", "Unsupported operators: Mystery"), ("Cast", "'to'")])
def test_a_model_that_cannot_run_opens_on_its_node(browser, operator, words):
    model = tower(30)
    model.graph.node[63].op_type = operator
    browser.open(onnxloom.to_html(model))
    assert browser.can_see(SELECTED, operator) and browser.can_see("#node .problem", words)


def test_a_profile_opens_on_the_slowest_node(browser):
    model = tower(30)
    profile = on_numpy(model).profile({"x": [0]}, runs=1)
    browser.open(onnxloom.to_html(model, profile=profile, trace=on_numpy(model).trace({"x": [0]})))
    assert (open_tab(browser), selected_name(browser)) == ("Profile", profile.nodes[0].node)
    assert browser.can_see(SELECTED, "slowest step")
    share = f"{profile.nodes[0].own_seconds / profile.seconds:.1%}"
    lead = browser.texts(f"{REPORT} p")[0]
    assert all(part in lead for part in (profile.nodes[0].node, f"rank 1 of {len(profile.nodes)}", share))
    assert browser.rows("#node table")[0] == ["rank", f"1 of {len(profile.nodes)}, with {share} of the time"]
    assert "65%" in browser.value(f"document.querySelector('{SELECTED}').style.background")
    browser.click(f"{REPORT} td button", profile.nodes[5].node)
    assert browser.rows("#node table")[0][1].startswith("6 of")
    browser.click(f"{REPORT} p button", "Show")
    assert selected_name(browser) == profile.nodes[0].node


def test_nodes_of_one_name_have_their_own_times(browser, engine):
    text = "g (float[N,64] x) => (float[N,64] y) { a = Neg(x) b = MatMul(a, w) c = Softmax(b) y = MatMul(c, w) }"
    model = parse(text, w=np.eye(64, dtype=np.float32))
    for node in model.graph.node:
        node.name = "same"
    profile = onnxloom.InferenceSession(model, engine=engine).profile({"x": np.ones((500, 64), np.float32)})
    browser.open(onnxloom.to_html(model, profile=profile))
    shares = [float(text.split(", ")[1].rstrip("%")) for text in browser.texts(".overlay")]
    assert len(shares) == 4 and sum(shares) == pytest.approx(100, abs=0.3)
    assert "same (y)" in str(profile)


def test_a_value_links_to_its_producer_and_consumers(browser):
    browser.open(onnxloom.to_html(tower(30))).press("/", *"layer.7/abs")
    browser.click("#node .outputs button", "layer.8/dense/Neg")
    assert selected_name(browser).endswith("layer.8/dense/Neg") and browser.can_see(SELECTED)
    browser.click("#node .inputs button")
    assert selected_name(browser).endswith("layer.7/Abs") and browser.can_see(SELECTED)


def test_back_returns_to_the_node_before(browser):
    browser.open(onnxloom.to_html(tower(30))).find("layer.7/abs")
    browser.click("#node .outputs button", "layer.8/dense/Neg")
    browser.click("#node .outputs button", "Neg_1")
    browser.open("<p>Another page</p>")
    for steps, end in ((1, "layer.8/dense/Neg_1"), (1, "layer.8/dense/Neg"), (1, "layer.7/Abs"), (-1, "8/dense/Neg")):
        browser.back(steps)
        assert selected_name(browser).endswith(end) and browser.can_see(SELECTED)
    # All the letters of the search were one step.
    browser.back(2)
    assert not browser.texts(SELECTED)


def test_the_exact_name_comes_first_and_a_constant_leads_to_its_reader(browser):
    model = parse("""g (float[1] x) => (float[1] y) {
        a = Cast<to = 1>(x) k = Constant<value_float = 2.0>() b = Cast<to = 1>(a) y = Mul(b, k) }""")
    for node, name in zip(model.graph.node, ("Cast_2", "Constant_7", "Cast", "Mul"), strict=True):
        node.name = f"/model/{name}"
    browser.open(onnxloom.to_html(model))
    assert (browser.find("/model/Cast"), selected_name(browser)) == ("1 of 2", "/model/Cast")
    browser.press("Enter")
    assert selected_name(browser) == "/model/Cast_2"
    assert (browser.find("/model/Constant_7"), selected_name(browser)) == ("1 of 1", "/model/Mul")
    assert browser.can_see("#node .inputs .text", "/model/Constant_7")


def test_stored_values_have_all_their_digits_and_names_their_own_spaces(browser):
    names = ["年齢\u3000区分", "net\xa0pay", "می\u200cرود"]
    model = parse(
        """g (float[1,3] x) => (float[1,3] y, double[1] z) { z = Neg(w) s = Log(x)
        y = ai.onnx.ml.Scaler<offset = [0.0, 0.5, 16777216.0], scale = [1.0000001, 1.0, 0.1]>(s) }""",
        w=np.float64([np.float32(0.1)]),
    )
    for node, name in zip(model.graph.node, names, strict=True):
        node.name = name
    browser.open(onnxloom.to_html(model, trace=on_numpy(model).trace({"x": [[-1, 1, 1]]})))
    assert f"Log node '{names[1]}'" in browser.texts(f"{REPORT} p")[0]
    for typed, name in zip([*names, "net pay", "میرود"], [*names, *names[1:]], strict=True):
        assert (browser.find(typed), selected_name(browser)) == ("1 of 1", name)
    assert browser.rows("#node .attributes") == [["offset", "[0, 0.5, 16777216]"], ["scale", "[1.0000001, 1, 0.1]"]]
    browser.click(".head", "Neg")
    assert "{0.10000000149011612}" in browser.rows("#node .inputs")[0][1]


def decoder(layers, width):
    """Each layer reads a cache of its own, and is `width` nodes wide."""
    nodes, x = [helper.make_node("Neg", ["x"], ["m"], "/model/mask/Neg")], "h"
    nodes.append(helper.make_node("Abs", ["m"], ["h"], "/model/mask/Abs"))
    for layer in range(layers):
        parts = [f"/model/layers.{layer}/Add_{at}" for at in range(width)]
        nodes += [helper.make_node("Add", [x, f"past.{layer}"], [part], part) for part in parts]
        nodes.append(helper.make_node("Sum", parts, [x := f"h{layer}"], f"/model/layers.{layer}/Sum"))
    names = ["x", *(f"past.{layer}" for layer in range(layers)), x]
    *inputs, output = (helper.make_tensor_value_info(name, 1, [1]) for name in names)
    return helper.make_model(
        helper.make_graph(nodes, "g", inputs, [output]), opset_imports=[helper.make_opsetid("", 21)]
    )


def test_a_decoder_opens_on_its_layers_and_a_wide_module_keeps_its_title_in_view(browser):
    browser.open(onnxloom.to_html(decoder(30, 12)))
    assert all(browser.can_see(".module > .head", f"layers.{layer}") for layer in range(4))
    layer = ".module .module.open > .head"
    browser.click(".module .module > .head", "layers.1")
    browser.press("Enter")
    for dx, dy in ((0, 0), (380, -60), (-700, -60)):
        browser.drag({"x": 400 - dx / 2, "y": 700}, dx, dy)
        assert browser.can_see(f"{layer} b", "layers.1") and browser.can_see(f"{layer} button", "fold")
        assert browser.can_see(".open > .head b", "model")
    browser.click(f"{layer} button")
    assert not browser.texts(layer) and browser.can_see(".module > .head", "layers.1")


def growing(last):
    """The state passes float32 in turn 24. `last` gives the else branch's result, which odd turns take."""
    text = """g (float[1] x, int64 n) => (float[1] y, float[?,1] stack) {
        y, stack = Loop(n, "", x) <body = b (int64 i, bool c, float[1] s) => (bool c, float[1] t, float[1] r) {
            t = Mul(s, factor)
            rest = Mod(i, two)
            even = Equal(rest, zero)
            r = If(even) <then_branch = yes () => (float[1] a) { a = Neg(t) },
                else_branch = no () => (float[1] d) { LAST }>
            late = Abs(r)
        }>
    }"""
    stored = {"factor": np.float32(36), "two": np.int64(2), "zero": np.int64(0), "table": np.ones((25, 1), np.float32)}
    return parse(text.replace("LAST", last), **stored)


@pytest.mark.parametrize(
    ("last", "filters", "labels"),
    [
        ("d = Sub(t, t)", {}, ["turn 24: first infinity", "turn 25: first NaN"]),
        ("d = Gather(table, i)", {"iterations": 3}, ["turn 25: fails here"]),
    ],
)
def test_a_loop_shows_one_named_turn_throughout(browser, last, filters, labels):
    model, feeds = growing(last), {"x": [1 if "Sub" in last else 1e-9], "n": np.array(30)}
    browser.open(onnxloom.to_html(model, trace=on_numpy(model).trace(feeds, partial=True, **filters)))
    browser.click("#fold")
    assert browser.texts("#turns button") == labels and browser.texts('#turns [aria-pressed="true"]') == labels[:1]
    for label in labels:
        browser.click("#turns button", label)
        turn, what = label.removeprefix("turn ").split(": ")
        assert {text.split()[0] for text in browser.texts(".body .overlay")} == {f"[{turn}]"}
        assert browser.can_see(SELECTED, f"{what}, turn {turn}")
        idle = [text for text in browser.texts(".node > .head") if "not computed" in text]
        assert any(text.startswith("Neg") for text in idle) == (turn == "25")
        assert any(text.startswith("Gather") for text in idle) == (what == "fails here")


def test_loops_in_a_loop_stay_within_its_turn():
    outer, inner, other = (("a", "body"),), (("a", "body"), ("b", "body")), (("a", "body"), ("c", "body"))
    ran = [(outer, (1,)), (outer, (2,)), (inner, (1, 0)), (inner, (1, 4)), (inner, (2, 7)), (other, (2, 3))]
    records = [SimpleNamespace(path=path, iteration=iteration) for path, iteration in ran]
    (turns,) = turns_to_show([Moment("first NaN", Place("x", outer), (1,))], records)
    assert [turns.at(path) for path in ((), outer, inner, other)] == [(), (1,), (1, 4), None]
    assert turns_to_show([], records)[0].of_loop == {outer: (2,), inner: (2, 7), other: (2, 3)}


def test_precision_findings_show_their_predictions_and_name_their_columns(browser):
    model, x, _ = scaled_tree()
    names = [f"measure_of_the_patient_{letter}" for letter in "abcdefghij"]
    frame = pd.DataFrame(x, columns=names).assign(**{">50K": [f"patient-{row}" for row in range(len(x))]})
    report = onnxloom.check_precision(model, frame, keep=">50K", columns=names)
    browser.open(onnxloom.to_html(model, precision=report))
    assert all(browser.can_see(f"{REPORT} th", header) for header in (">50K", "gives", "other side", "feature"))
    assert [row[5] for row in browser.rows(REPORT)] == [names[finding.feature] for finding in report.findings]
    last = report.findings[-1]
    assert browser.find(f"patient-{last.row}") == "1 of 1" and browser.can_see("tr.chosen td", f"patient-{last.row}")
    browser.wait_for(".rules .chosen", f"# split {last.split}")


def test_a_verification_finds_an_id_names_classes_and_marks_the_step(browser):
    x = np.random.default_rng(0).normal(size=(1200, 4)).astype(np.float32)
    branches = make_column_transformer((MinMaxScaler(), [0, 1]), (StandardScaler(), [2, 3]))
    pipeline = make_pipeline(branches, LogisticRegression()).fit(x, np.array(list("pqrs"))[x.argmax(1)])
    model = to_onnx(pipeline, x[:1], target_opset=18)
    branches.named_transformers_["standardscaler"].mean_ += 1
    ids = [1200 - row if row != 1100 else 5000 for row in range(1200)]
    report = onnxloom.verify(model, pipeline, pd.DataFrame(x).assign(id=ids), keep="id")
    browser.open(onnxloom.to_html(model, verification=report))
    assert browser.can_see(SELECTED, "Scaler") and len(browser.texts(".flagged")) == 1
    assert browser.can_see(f"{REPORT} th", "Difference")
    for typed in ("77", "id 77"):
        assert browser.find(typed).startswith("1 of") and browser.can_see("tr.chosen td")
        row, name, label, want, got, difference = browser.texts("tr.chosen td")[:6]
        assert (row, name) == ("1123", "77") and float(difference) == pytest.approx(report.gaps[1123], rel=0.01)
        assert float(want) == pytest.approx(pipeline.predict_proba(x)[1123, "pqrs".index(label)], rel=1e-4)
        assert abs(float(want) - float(got)) == pytest.approx(float(difference), rel=0.01)
    assert browser.find("100").startswith("100 is not here") and not browser.texts("tr.chosen")
    browser.press("Enter")
    assert "100" in browser.texts("tr.chosen td")[1]


def test_modules_fold_and_fit_shows_everything(browser):
    browser.open(onnxloom.to_html(tower(160)))
    assert len(browser.texts(".box")) == 160 + 4 and "Abs" not in browser.texts(".box b")
    before = browser.middle(".head", "layer.2")
    browser.click(".module .module:nth-of-type(4) > .head button")
    assert browser.texts(".module .module.open b") == ["layer.2", "dense", "Add", "Abs"]
    assert browser.middle(".head", "layer.2") == pytest.approx(before, abs=1)
    browser.click("#fold")
    browser.press("0")
    drawing, canvas = browser.rectangle("#drawing"), browser.rectangle("#canvas")
    assert len(browser.texts(".box.node")) == 641
    assert canvas["top"] <= drawing["top"] < drawing["top"] + 600 < drawing["bottom"] <= canvas["bottom"]


def test_zoom_keeps_its_place(browser):
    browser.open(onnxloom.to_html(tower(30))).press("/", *"layer.20/add", "Escape")
    browser.drag({"x": 20, "y": 400}, 60, -150)
    before, width = browser.middle(SELECTED), browser.rectangle(SELECTED)["width"]
    for zoom in (lambda: browser.click("#zoom-in"), lambda: browser.press(*"----"), lambda: browser.press("+")):
        zoom()
        assert browser.middle(SELECTED) == pytest.approx(before, abs=2)
    browser.wheel(before, -100, CONTROL)
    assert browser.middle(SELECTED) == pytest.approx(before, abs=3)
    assert 0.7 * width < browser.rectangle(SELECTED)["width"] < 0.9 * width


def test_a_name_that_does_not_fit_keeps_its_end(browser):
    model = parse("g (float[1] x) => (float[1] y) { y = Neg(x) }")
    model.graph.node[0].name = "a_very_long_name_" * 5 + "end"
    browser.open(onnxloom.to_html(model))
    text, room = browser.rectangle(".node .name bdi"), browser.rectangle(".node .name")
    assert text["left"] < room["left"] and text["right"] == pytest.approx(room["right"], abs=1)


def test_inputs_carry_their_schema_names(browser):
    text = 'g (float[1] x, float top) => (float[2] y) { c = Clip(x, "", top) y = Concat<axis=0>(c, x) '
    browser.open(onnxloom.to_html(parse(text + "q = com.microsoft.QuickGelu(x) }")))
    for operator, roles in (
        ("QuickGelu", ["x"]),
        ("Concat", ["inputs[0]", "inputs[1]"]),
        ("Clip", ["input", "min", "max"]),
    ):
        browser.click(".head", operator)
        assert [row[0] for row in browser.rows("#node .inputs")] == roles
    assert browser.rows("#node .inputs")[1:] == [["min", "omitted"], ["max", "topfloat32[]"]]


def test_the_panel_is_resized_by_pointer_and_by_key(browser):
    browser.open(onnxloom.to_html(looping())).click(".head", "Loop")
    width, height = browser.rectangle("#side")["width"], browser.rectangle("#node")["height"]
    browser.drag(browser.middle("#height-grip"), 0, 100)
    browser.drag(browser.middle("#width-grip"), -300, 0)
    browser.press("ArrowLeft")
    assert browser.rectangle("#side")["width"] == pytest.approx(width + 340, abs=1)
    assert browser.rectangle("#node")["height"] == pytest.approx(height - 100, abs=1)


def test_a_comparison_opens_on_the_worst_layer(browser):
    plain, quantized, feeds = quantized_network("qdq")
    browser.open(onnxloom.to_html(plain, comparison=onnxloom.compare(plain, feeds, quantized, ["numpy"])))
    assert open_tab(browser) == "Comparison" and browser.can_see(SELECTED, "adds the most error")
    assert browser.rows(REPORT)[0][:2] == ["second", "MatMul+Relu"]


class Verdict(Report):
    def to_dict(self):
        return {}

    def _blocks(self, rows):
        yield "Some rows differ."
        yield Table((">row", "node"), [(str(row), "sqrt") for row in range(100)][:rows])


def test_any_report_is_a_tab_that_the_page_opens_on(browser):
    trace = on_numpy(looping()).trace(loop_feeds(1))
    browser.open(onnxloom.to_html(looping(), trace=trace, verification=Verdict()))
    assert open_tab(browser) == "Verification" and len(browser.rows(REPORT)) == 100
    browser.click(f"{REPORT} td button", "7")
    assert browser.can_see(SELECTED, "Sqrt")
    with pytest.raises(onnxloom.OnnxLoomError, match="verification must be a Report, not a str"):
        onnxloom.to_html(looping(), verification="fine")


def test_hostile_names_stay_text(browser):
    model, feeds = hostile_model()
    browser.open(onnxloom.to_html(model, trace=on_numpy(model).trace(feeds), profile=on_numpy(model).profile(feeds)))
    for tab in ("Model", "Profile", "Trace"):
        browser.click("#tabs button", tab)
    browser.click(".head", "Add")
    assert selected_name(browser).startswith(HOSTILE[:40])
    assert len(browser.texts(".box")) == 5 and not browser.texts("img")


def test_modules_never_make_an_edge_run_backwards():
    random = np.random.default_rng(0)

    def check(items):
        parts = [item.members() if isinstance(item, Module) else [item] for item in items]
        rank = {member.box: at for at, part in enumerate(parts) for member in part}
        assert all(rank.get(read, -1) <= at for at, part in enumerate(parts) for m in part for read in m.reads)
        return [box for item in items for box in (check(item.items) if isinstance(item, Module) else [item.box])]

    for _ in range(200):
        names = ["/".join(random.choice(list("abc"), random.integers(1, 4))) for _ in range(25)]
        members = [ModuleMember(at, name, random.integers(-1, at, 2).tolist()) for at, name in enumerate(names)]
        assert sorted(check(by_module(members))) == list(range(25))


def test_findings_go_by_a_pandas_index(browser):
    model, x, _ = scaled_tree()
    frame = pd.DataFrame(x, index=pd.Index(range(len(x), 0, -1), name="client"))
    precision = onnxloom.check_precision(model, frame, columns=list(frame))
    scaler = StandardScaler().fit(x)
    exported = to_onnx(scaler, x[:1].astype(np.float32), target_opset=18)
    scaler.mean_ += 1
    pages = (
        onnxloom.to_html(model, precision=precision),
        onnxloom.to_html(exported, verification=onnxloom.verify(exported, scaler, frame)),
    )
    row = precision.rows[-1]
    for page in pages:
        assert browser.open(page).find(f"{len(x) - row}").startswith("1 of")
        assert browser.texts("tr.chosen td")[:2] == [str(row), str(len(x) - row)]
    assert browser.can_see(".flagged", f"differs in {len(x)} rows")

"""The HTML page in Chromium, under real key presses and clicks."""

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxloom
from onnxloom.inspection.page.modules import Module, ModuleMember, by_module
from onnxloom.reports import Report, Table
from support.browser import CHROMIUM, CONTROL, SHIFT, Browser
from support.cases import CASES
from support.inspection import HOSTILE, hostile_model, loop_feeds, looping, quantized_network, scaled_tree
from support.models import parse

SELECTED, REPORT = ".selected > .head", "#reports section:not([hidden])"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    started = Browser(tmp_path_factory.mktemp("browser"))
    yield started
    started.close()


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
    assert browser.value("search.value") == "sqrt" and browser.texts("#found") == ["1 of 1"]
    assert browser.can_see(SELECTED, "Sqrt")
    browser.press("a", modifiers=CONTROL)
    browser.press(*"output")
    browser.press("Enter", "Enter")
    browser.press("Enter", modifiers=SHIFT)
    assert browser.texts("#found") == ["2 of 7"]
    browser.press(*"/-0")
    assert browser.value("search.value") == "output/-0" and browser.texts("#found") == ["no match"]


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
        values = [sign * float(row[4]) for row in browser.rows(REPORT)]
        assert values == sorted(values) and len(set(values)) > 2
    split = browser.rows(REPORT)[-1][2].split()[-1]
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
    assert browser.can_see(SELECTED)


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

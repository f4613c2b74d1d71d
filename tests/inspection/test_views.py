"""The summary, text, DOT and HTML of a model."""

import json
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

import onnxloom
from onnxloom.inspection.views.dot import draw
from support.cases import CASES, case_folders
from support.inspection import hostile_model, looping, scaled_tree
from support.models import parse, single_node

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz's dot is not installed")


def chain_of_splits(depth):
    """One tree whose true branch is always a leaf."""
    ids = np.arange(2 * depth + 1)
    splits, zeros = (ids % 2 == 0) & (ids < 2 * depth), [0] * ids.size
    leaves = ids[~splits].tolist()
    nodes = {"treeids": zeros, "nodeids": ids.tolist(), "featureids": zeros, "values": (ids / 4).tolist()}
    nodes |= {"truenodeids": (splits * (ids + 1)).tolist(), "falsenodeids": (splits * (ids + 2)).tolist()}
    nodes["modes"] = np.where(splits, "BRANCH_LEQ", "LEAF").tolist()
    votes = {
        "treeids": zeros[: depth + 1],
        "ids": zeros[: depth + 1],
        "nodeids": leaves,
        "weights": [*map(float, leaves)],
    }
    attributes = {f"nodes_{k}": v for k, v in nodes.items()} | {f"target_{k}": v for k, v in votes.items()}
    return single_node("TreeEnsembleRegressor", [np.ones((1, 1), "f")], 3, "ai.onnx.ml", n_targets=1, **attributes)[0]


def test_the_summary_counts_at_every_depth():
    overview = onnxloom.show(looping())
    assert overview.inputs == {"x": "float32[N]", "n": "int64[]"}
    assert (overview.nodes, overview.subgraphs, overview.parameters, overview.stored_bytes) == (7, 3, 2, 12)
    assert overview.operators["Sqrt"] == 1
    assert json.loads(overview.to_json())["opsets"]["ai.onnx"] == 21


def test_the_summary_of_a_forest():
    (forest,) = onnxloom.show(chain_of_splits(3)).forests
    assert (forest.trees, forest.depth, forest.splits, forest.leaves) == (1, 3, 3, 4)


def test_text_has_inferred_shapes_indented_subgraphs_and_short_attributes():
    lines = onnxloom.to_text(looping()).splitlines()
    assert "      t: float32[N] = Sub(s, one)  # step" in lines
    assert "          root: float32[N] = Sqrt(t)  # sqrt" in lines
    text = onnxloom.to_text(scaled_tree()[0])
    assert "... 10 in all]" in text and "nodes_values" not in text and "1 tree of depth 10" in text


def test_a_tree_prints_as_rules():
    assert onnxloom.to_text(chain_of_splits(2), tree=0).splitlines() == [
        "if x0[0] <= 0.0:  # split 0",
        "  1",
        "else:",
        "  if x0[0] <= 0.5:  # split 1",
        "    3",
        "  else:",
        "    4",
    ]
    assert "class 'amber'" in onnxloom.to_text(CASES / "exports/tree_strings_zipmap/model.onnx", tree=0)
    with pytest.raises(onnxloom.OnnxLoomError, match="no tree 1: the model has 1 tree"):
        onnxloom.to_text(chain_of_splits(2), tree=1)


def test_a_very_deep_tree_prints_in_linear_space():
    text = onnxloom.to_text(chain_of_splits(3000), tree=0)
    assert text.count("# split") == 3000 and len(text) < 2_000_000


@pytest.mark.parametrize("folder", case_folders("broken"), ids=lambda folder: folder.name)
def test_a_broken_model_is_shown_or_refused(folder):
    try:
        overview = onnxloom.show(folder / "model.onnx")
    except onnxloom.ModelError:
        with pytest.raises(onnxloom.ModelError):
            onnxloom.InferenceSession(folder / "model.onnx", engine="numpy")
        return
    for view in (onnxloom.to_text, onnxloom.to_dot, onnxloom.to_html):
        assert next(iter(overview.operators)) in view(folder / "model.onnx")


def test_an_invalid_model_shows_with_its_fault():
    model = parse("g (float[2] x) => (float[2] y) { y = Cast(x) }")
    assert "lacks its required attribute 'to'" in str(onnxloom.show(model))
    assert "y: float32[2] = Cast(x)" in onnxloom.to_text(model)


def hostile_reports():
    model, feeds = hostile_model()
    session = onnxloom.InferenceSession(model, engine="numpy")
    reports = {"trace": session.trace(feeds), "profile": session.profile(feeds)}
    return model, feeds, reports | {"precision": onnxloom.check_precision(model, feeds)}


def tags_in(page):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    return tags


def test_names_stay_text_in_the_terminal_and_in_jupyter():
    model, feeds, reports = hostile_reports()
    comparison = onnxloom.compare(model, feeds, engines=("numpy", "numpy"))
    assert "\x1b" not in onnxloom.to_text(model)
    for report in (onnxloom.show(model), comparison, *reports.values()):
        assert "\x1b" not in str(report) + report.to_json()
        assert {tag for tag, _ in tags_in(report._repr_html_())} <= {"p", "table", "tr", "th", "td"}


def test_the_page_is_self_contained_and_names_stay_text():
    model, _, reports = hostile_reports()
    tags = tags_in(onnxloom.to_html(model, **reports))
    assert [tag for tag, _ in tags if tag in ("script", "img", "link")] == ["script", "script"]
    assert not any({"src", "href", "onerror"} & attributes.keys() for _, attributes in tags)


@needs_dot
def test_graphviz_draws_names_as_text():
    texts = {node.text for node in ElementTree.fromstring(draw(hostile_model()[0], "svg")).iter()}
    assert {"Add", "Relu"} <= texts
    name = '"\\N &amp; <b>'
    model = looping()
    model.graph.node[0].name = name
    assert name in {node.text for node in ElementTree.fromstring(draw(model, "svg")).iter()}
    assert onnxloom.to_dot(model).count("subgraph cluster") == 3
    assert draw(model, "png").startswith(b"\x89PNG")


def test_a_missing_graphviz_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(onnxloom.OnnxLoomError, match="Graphviz"):
        draw(looping(), "svg")

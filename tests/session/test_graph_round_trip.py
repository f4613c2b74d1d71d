"""Loading and saving lose nothing, and external data comes only from the model's folder."""

import contextlib
import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnxloom
from onnxloom.graph import save
from onnxloom.graph.load import load_model
from support.cases import case_folders
from support.models import assert_same, parse, run

with_links = pytest.mark.skipif(os.name == "nt", reason="on Windows it takes a privilege to make a link")
WEIGHTS = np.arange(600, dtype=np.float32)


def rich_model():
    model = parse("""g (float[N,?,3] x, seq(int64[]) s, map(string, double) m, optional(bool) o,
        sparse_tensor(float[4]) p) => (y) <float[N] v> {
            [first] v = local.F:one <a = 2.0> (x)
            y = If (o) <then_branch = t () => (v) { }, else_branch = e () => (w) { w = Neg(v) }>
        }
        <domain: "local", overload: "one", opset_import: ["": 21], doc_string: "leaks">
        F <a, b: int = 3> (i) => (j) { j = LeakyRelu <alpha: float = @a> (i) }""")
    model.producer_name, model.doc_string, model.model_version, model.graph.doc_string = "me", "about", 7, "graph"
    for part in (model, model.graph, model.graph.node[0], model.graph.input[0]):
        part.metadata_props.add(key="key", value="välue")
    model.graph.input[0].type.denotation = model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "IMAGE"
    values, indices = numpy_helper.from_array(np.float32([5]), "k"), numpy_helper.from_array(np.int64([[1, 0]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    return model


def test_every_kind_of_field_survives():
    model = rich_model()
    assert onnx.printer.to_text(saved := save.to_proto(load_model(model))) == onnx.printer.to_text(model)
    for field in ("input", "sparse_initializer", "metadata_props", "doc_string"):
        assert getattr(saved.graph, field) == getattr(model.graph, field)
    assert saved.graph.node[0].metadata_props == model.graph.node[0].metadata_props


def test_text_that_is_not_utf8_is_refused_or_survives():
    data, loaded = rich_model().SerializeToString(), 0
    for position in (position for position, byte in enumerate(data) if chr(byte).isalpha()):
        with contextlib.suppress(onnxloom.ModelError):
            save.to_proto(load_model(data[:position] + b"\xff" + data[position + 1 :]))
            loaded += 1
    assert loaded > 20


@pytest.mark.parametrize("code", sorted(helper.get_all_tensor_dtypes()))
def test_every_element_type_survives(code):
    dtype = helper.tensor_dtype_to_np_dtype(code)
    array = np.array(["é", "", "c"], object) if code == TensorProto.STRING else np.float32([1, 0.5, 1]).astype(dtype)
    model = parse("g () => (a, b) { }", a=array, b=array[:0])
    assert save.to_proto(load_model(model)).graph.initializer == model.graph.initializer
    assert_same(run(model, {}), [array, array[:0]], 0, 0)


def test_real_exports_survive():
    for folder in case_folders("exports")[::5]:
        model = onnx.load(folder / "model.onnx")
        saved = save.to_proto(load_model(model))
        assert (saved.graph.input, saved.graph.output) == (model.graph.input, model.graph.output)
        assert sorted(node.op_type for node in saved.graph.node) == sorted(node.op_type for node in model.graph.node)
        for got, want in zip(saved.graph.initializer, model.graph.initializer, strict=True):
            np.testing.assert_array_equal(numpy_helper.to_array(got), numpy_helper.to_array(want), strict=True)


def test_a_long_graph_in_reverse_order_runs():
    nodes = " ".join(f"v{index + 1} = Add(v{index}, v0)" for index in reversed(range(2000)))
    model = parse(f"g (float[N] v0) => (v2000) {{ {nodes} }}")
    assert_same(run(model, {"v0": np.float32([1])}), [np.float32([2001])])
    assert str(onnxloom.infer_shapes(model)["v2000"].shape[0]) == "N"


@pytest.fixture
def external(tmp_path, monkeypatch):
    """A model saved as one past protobuf's limit is, and its data file."""
    monkeypatch.setattr(save, "LARGEST_INLINE_BYTES", 0)
    (folder := tmp_path / "model").mkdir()
    save.save_model(load_model(parse("g () => (y) { y = Neg(w) }", w=WEIGHTS)), folder / "m.onnx")
    return folder / "m.onnx", next(folder.glob("*.data"))


def test_external_data_is_read_only(external, engine):
    assert not load_model(external[0]).graph.initializers["w"].flags.writeable
    assert_same(run(external[0], {}, engine), [-WEIGHTS])
    assert_same(numpy_helper.to_array(onnx.load(external[0]).graph.initializer[0]), WEIGHTS)
    with pytest.raises(onnxloom.ModelError, match="load the model from its path"):
        load_model(external[0].read_bytes())


@with_links
def test_a_download_cache_links_both_files_to_one_store(external, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for path in external:
        (snapshot / path.name).symlink_to(path)
    assert_same(run(snapshot / "m.onnx", {}), [-WEIGHTS])


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("../w", "outside"),
        ("{}/w", "outside"),
        pytest.param("link", "outside", marks=with_links),
        ("absent", "missing"),
        (".", "not a file"),
        pytest.param("loop", "cannot be read", marks=with_links),
        ("n" * 300, "missing" if os.name == "nt" else "cannot be read"),
    ],
    ids=lambda text: text[:10],
)
def test_other_locations_are_refused(external, tmp_path, location, cause):
    path, data = external
    data.rename(tmp_path / "w")
    if location in ("link", "loop"):
        path.with_name(location).symlink_to(tmp_path / "w" if location == "link" else "loop")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(tmp_path)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(onnxloom.ModelError, match=cause):
        load_model(path)

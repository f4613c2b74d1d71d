"""Protobuf messages as Python data, arrays as bytes, and the summary of a value."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from scipy import sparse

import onnxloom
from support.inspection import looping

DTYPES = [helper.tensor_dtype_to_np_dtype(code) for code in sorted(helper.get_all_tensor_dtypes())]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (3, 3)], ids=str)
def test_bytes_round_trip(dtype, shape):
    numbers = np.random.default_rng(0).integers(0, 2, shape)
    array = np.array(np.array(["é", ""], object)[numbers] if dtype.hasobject else numbers, dtype).T
    data = onnxloom.to_bytes(array)
    for back in (onnxloom.from_bytes(data), numpy_helper.to_array(TensorProto.FromString(data))):
        assert (back.dtype, back.shape) == (array.dtype, array.shape)
        np.testing.assert_equal(back.tolist(), array.tolist())
    assert onnxloom.from_bytes(data).flags.writeable


def test_bytes_of_other_layouts_and_of_plain_values():
    for value in (np.arange(3, dtype=">i4"), np.array(["a", "bc"]), 1.5, "text", [[1, 2]]):
        assert onnxloom.from_bytes(onnxloom.to_bytes(value)).tolist() == np.asarray(value).tolist()


def test_what_is_no_tensor_is_refused():
    for value in (np.array([{}]), np.array(["2020"], "M8[Y]"), [[1], [1, 2]]):
        with pytest.raises(onnxloom.FeedError, match="cannot be stored"):
            onnxloom.to_bytes(value)
    for data in (b"", b"\xff\xff", onnxloom.to_bytes(np.ones(4))[:-3], TensorProto(dims=[9], data_type=1)):
        with pytest.raises(onnxloom.FeedError):
            onnxloom.from_bytes(data if isinstance(data, bytes) else data.SerializeToString())


def test_types_keep_their_names_and_nesting():
    tensor = helper.make_tensor_type_proto(TensorProto.FLOAT, ["N", 3, None])
    assert onnxloom.describe(helper.make_value_info("X", tensor)) == {
        "name": "X",
        "type": "float32[N,3,?]",
        "kind": "tensor",
        "dtype": "float32",
        "shape": ["N", 3, None],
    }
    scores = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    nested = onnxloom.describe(helper.make_optional_type_proto(helper.make_sequence_type_proto(scores)))
    assert nested["type"] == "optional(seq(map(int64, float32)))"
    assert nested["element"]["element"]["key"] == "int64"


@pytest.mark.parametrize("dtype", [np.float32, np.int64, bool, np.float16, ml_dtypes.bfloat16, ml_dtypes.int4, object])
@pytest.mark.parametrize("indices", [[1, 13], [[0, 0, 1], [1, 0, 1]]])
def test_sparse_tensors_keep_their_declared_shape(dtype, indices):
    values = np.array(["a", "b"] if dtype is object else [1, 1], dtype)
    proto = helper.make_sparse_tensor(*map(numpy_helper.from_array, (values, np.array(indices))), [5, 3, 4])
    array = onnxloom.describe(proto)["value"]
    assert (array.format, array.shape) == ("coo", (5, 3, 4))
    assert np.transpose(array.coords).tolist() == [[0, 0, 1], [1, 0, 1]]
    assert array.data.tolist() == values.tolist()


def test_a_model_is_described_down_to_its_subgraphs(tmp_path):
    model = looping()
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0, location="m.data")
    data = onnxloom.describe(tmp_path / "m.onnx")
    assert data["opsets"][""] == 21
    assert [tensor["value"].item() for tensor in data["graph"]["initializers"]] == [1, 2]
    body = data["graph"]["nodes"][0]["attributes"]["body"]
    assert body["nodes"][2]["attributes"] == {"to": 9}
    assert onnxloom.describe(model.graph.initializer[0])["value"] is None


def test_functions_and_attributes():
    node = helper.make_node("LeakyRelu", ["x"], ["y"])
    node.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT, ref_attr_name="slope"))
    defaults = [helper.make_attribute("modes", ["a", "b"])]
    function = helper.make_function("local", "F", ["x"], ["y"], [node], [], ["slope"], defaults)
    data = onnxloom.describe(function)
    assert data["attributes"] == {"slope": None, "modes": ["a", "b"]}
    assert data["nodes"][0]["attributes"] == {"alpha": {"reference": "slope"}}
    assert onnxloom.describe(helper.make_attribute("a", [1, 2])) == {"name": "a", "type": "ints", "value": [1, 2]}
    with pytest.raises(onnxloom.ModelError, match="not int"):
        onnxloom.describe(3)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.array([1, np.nan, 4, np.inf], np.float32), "float32[4]: min 1, max inf, mean 2.5, 1 NaN, 1 inf"),
        (np.array([np.nan]), "float64[1]: 1 NaN"),
        (np.array([2**62 + 1]), f"int64[1]: min {2**62 + 1}, max {2**62 + 1}, mean 4.61169e+18"),
        (np.array([60000, 60000], np.float16), "float16[2]: min 60000, max 60000, mean 60000"),
        (np.array([1, 2], ml_dtypes.bfloat16), "bfloat16[2]: min 1, max 2, mean 1.5"),
        (np.array(["b", "a"], object), "string[2]: min 'a', max 'b'"),
        (np.zeros((0, 3)), "float64[0,3]: empty"),
        (None, "optional(?): empty"),
        ([np.array([1]), np.array([2, 6])], "seq(int64[1]): min 1, max 6, mean 3"),
        ([{"a": 0.25, "b": 0.75}], "seq(map(string, float64)): min 0.25, max 0.75, mean 0.5"),
        (sparse.csr_array([[0, 0], [2.0, 6]]), "sparse(float64[2,2]): min 0, max 6, mean 2"),
        (
            sparse.coo_array(([5.0], ([1], [1])), (10**6,) * 2),
            "sparse(float64[1000000,1000000]): min 0, max 5, mean 5e-12",
        ),
    ],
)
def test_summaries(value, text):
    assert str(onnxloom.summarize(value)) == text

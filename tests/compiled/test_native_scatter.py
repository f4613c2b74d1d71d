"""ScatterElements and ScatterND in native code."""

import numpy as np
import pytest

import onnxloom
from support.models import parse, single_node
from support.native import check_native, normal


def scattering(axis, kind="float"):
    node = f'Y = ScatterElements<axis = {axis}, reduction = "add">(X, I, U)'
    return parse(f"g ({kind}[A,B] X, int64[C,D] I, {kind}[C,D] U) => ({kind}[A,B] Y) {{ {node} }}")


@pytest.mark.parametrize(("axis", "kind", "dtype"), [(0, "float", np.float32), (-1, "double", np.float64)])
def test_colliding_and_negative_indices_add_up(axis, kind, dtype):
    def feeds(shape, picks):
        indices = np.random.default_rng(0).integers(-shape[axis], shape[axis], picks)
        return {"X": normal(*shape, dtype=dtype), "I": indices, "U": normal(*picks, dtype=dtype)}

    check_native(scattering(axis, kind), feeds((5, 40), (4, 37)), feeds((70, 3), (70, 3)))


def test_every_row_sees_the_updates_of_all_rows():
    nodes = 'sums = ScatterElements<reduction = "add">(zeros, I, U)\n Y = Gather(sums, I)'
    model = parse(f"g (int64[N] I, float[N] U) => (float[N] Y) {{ {nodes} }}", zeros=np.zeros(7, np.float32))
    check_native(model, {"I": np.arange(300_000) % 7, "U": np.ones(300_000, np.float32)}, threads=2)


def test_an_index_out_of_range_is_refused():
    with pytest.raises(onnxloom.RunError, match="ScatterElements"):
        onnxloom.InferenceSession(scattering(0)).run(None, {"X": normal(2, 2), "I": [[0, 2]], "U": normal(1, 2)})


@pytest.mark.parametrize(
    ("reduction", "dtype"),
    [(name, dtype) for name in ("none", "add", "mul", "max", "min") for dtype in (np.float32, np.int32, bool)]
    + [("mean", np.float32)],
)
def test_every_reduction(reduction, dtype):
    rng = np.random.default_rng(0)
    x, updates = (rng.integers(-2, 3, shape).astype(dtype) for shape in ((4, 1, 9), (6, 1, 9)))
    for op_type, indices in (("ScatterElements", updates.shape), ("ScatterND", (6, 1))):
        check_native(*single_node(op_type, [x, rng.integers(-4, 4, indices), updates], reduction=reduction))


@pytest.mark.parametrize("op_type", ["ScatterND", "GatherND"])
def test_an_index_into_an_axis_of_one_element_is_checked(op_type):
    inputs = [normal(3, 1, 5), np.array([[2, 0], [-3, -1]]), normal(2, 5)][: 2 + (op_type == "ScatterND")]
    model, feeds = single_node(op_type, inputs)
    with pytest.raises(onnxloom.RunError, match="out of bounds"):
        check_native(model, feeds).run(None, feeds | {"x1": np.array([[2, 0], [0, 1]])})


def test_gathering_tuples_in_batches():
    indices = np.random.default_rng(0).integers(-4, 4, (3, 19, 2))
    check_native(*single_node("GatherND", [normal(3, 4, 5, 2), indices], batch_dims=1))

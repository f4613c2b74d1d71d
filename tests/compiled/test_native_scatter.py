"""ScatterElements with sums, in native code."""

import numpy as np
import pytest

import onnxloom
from support.models import parse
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

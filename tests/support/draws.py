"""Seeded draws of single nodes, and the oracles that judge them."""

import zlib
from functools import cache

import ml_dtypes
import numpy as np
import onnx

from support.models import assert_same, run, run_onnxruntime, run_reference, single_node

HALF_FLOATS = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))
WORDS = np.array(["", "a", "b", "ab", "é", "Z", "word"], object)


def int64(values):
    return np.array(values, np.int64)


class Draw:
    """One random case of an operator: a version from opset 7 on, and what its schema allows there."""

    def __init__(self, op_type, number):
        self.rng = np.random.default_rng([zlib.crc32(op_type.encode()), number])
        self.op_type, self.opset = op_type, self.choice(_versions(op_type))
        self.schema = onnx.defs.get_schema(op_type, self.opset)

    def choice(self, options):
        return options[self.rng.integers(len(options))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def flag(self):
        return self.between(0, 1)

    def dtype(self, position=0):
        name = self.schema.inputs[position].type_str
        allowed = {c.type_param_str: c.allowed_type_strs for c in self.schema.type_constraints}.get(name, [name])
        code = onnx.TensorProto.DataType.Value(self.choice(allowed).removeprefix("tensor(")[:-1].upper())
        return onnx.helper.tensor_dtype_to_np_dtype(code)

    def shape(self, lowest_rank=0, highest_rank=4, empty=True):
        sizes = [1, 1, 2, 2, 3, 3, 4, 5, 5] + [0] * empty
        return tuple(self.choice(sizes) for _ in range(self.between(lowest_rank, highest_rank)))

    def narrowed(self, shape):
        """A shape that broadcasts to `shape`."""
        return tuple(self.choice([1, size, size]) for size in shape[self.between(0, len(shape)) :])

    def axis(self, rank):
        return self.between(-rank if self.opset >= 11 else 0, rank - 1)

    def axes(self, rank, fewest=1):
        picked = self.rng.permutation(rank)[: self.between(min(fewest, rank), rank)].tolist()
        return [axis - rank * (self.opset >= 11 and self.flag()) for axis in picked]

    def tensor(self, shape, dtype, low=-4, high=4):
        dtype = np.dtype(dtype)
        if dtype.kind == "O":
            return np.asarray(WORDS[self.rng.integers(len(WORDS), size=shape)], object)
        if dtype.kind == "b":
            return np.asarray(self.rng.random(shape) < 0.5)
        if "int" in dtype.name:
            limits = ml_dtypes.iinfo(dtype)
            low, high = max(int(np.ceil(low)), int(limits.min)), min(int(high), int(limits.max))
            return np.asarray(self.rng.integers(low, high + 1, shape)).astype(dtype)
        return np.asarray(self.rng.uniform(low, high, shape)).astype(dtype)

    def node(self, *inputs, n_outputs=1, **settings):
        """Each setting becomes an input or an attribute, whichever this version has, or is left out."""
        inputs = list(inputs)
        for formal in self.schema.inputs[len(inputs) :]:
            value = settings.pop(formal.name, None)
            inputs.append(int64(value) if isinstance(value, int | list | tuple) else value)
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = {name: value for name, value in settings.items() if name in self.schema.attributes}
        return inputs, {"opset": self.opset, "n_outputs": n_outputs, **attributes}


@cache
def _versions(op_type):
    schemas = (s for s in onnx.defs.get_all_schemas_with_history() if (s.domain, s.name) == ("", op_type))
    return sorted({max(schema.since_version, 7) for schema in schemas if not schema.deprecated})


def run_node(op_type, *inputs, **options):
    """The one output of a node, or the list of several."""
    results = run(*single_node(op_type, inputs, **options))
    return results[0] if len(results) == 1 else results


def run_oracle(op_type, inputs, options):
    """onnxruntime's answer, or onnx.reference's where it lacks the opset or the type."""
    model, feeds = single_node(op_type, inputs, **options)
    if all(value.dtype.type.__module__ == "numpy" and value.dtype.kind != "c" for value in feeds.values()):
        try:
            return run_onnxruntime(model, feeds)
        except Exception as error:
            if not any(sign in str(error) for sign in ("NOT_IMPLEMENTED", "opset", "Opset")):
                raise
    with np.errstate(all="ignore"):
        return run_reference(model, feeds)


def check_drawn_nodes(op_type, make, count=20):
    """Compares `count` nodes from `make(draw)` with the oracle, which takes half precision as float32."""
    for number in range(count):
        inputs, options = make(Draw(op_type, number))
        dtype = inputs[0].dtype
        wide = [x.astype(np.float32) if x is not None and x.dtype in HALF_FLOATS else x for x in inputs]
        rtol, atol = (2**-7, 1e-4) if dtype in HALF_FLOATS else (1e-12, 1e-12) if dtype == np.float64 else (2e-5, 2e-5)
        try:
            want = run_oracle(op_type, wide, options)
            if dtype in HALF_FLOATS:
                with np.errstate(over="ignore"):
                    want = [y.astype(dtype) if y.dtype == np.float32 else y for y in want]
            assert_same(run(*single_node(op_type, inputs, **options)), want, rtol, atol)
        except Exception as error:
            error.add_note(f"draw {number}: {options} on {inputs}")
            raise

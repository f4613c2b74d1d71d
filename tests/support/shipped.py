"""Loads what `onnxloom.compile` wrote, as its users would."""

import ctypes
import importlib
import itertools
import sys
import zipfile

import numpy as np
from onnx import helper

import onnxloom

BRANCH_IN_LOOP = """g (int64 count, float[N] x) => (grown, a, b, stack, picked) {
    grown, a, b, stack = Loop <body = turn (int64 i, bool go, s, p, q) => (on, longer, q2, p2, total) {
        on = Identity(go)
        total = ReduceSum <keepdims = 0> (s)
        positive = Greater(total, zero)
        longer = If (positive) <
            then_branch = t () => (less) { n = Neg(x) less = Concat <axis = 0> (s, n, n) },
            else_branch = e () => (more) { m = Abs(x) more = Concat <axis = 0> (s, m) }>
        q2 = Identity(q)
        p2 = Identity(p)
    }> (count, "", x, x, three)
    large = Greater(grown, zero)
    picked = Compress(grown, large)
}"""
_numbers = itertools.count()


def unpacked_wheel(model, folder, **options):
    """The name of the package, which is then importable from `folder / "site"`."""
    name = options.pop("name", f"shipped{next(_numbers)}")
    (wheel,) = onnxloom.compile(model, folder, name=name, **options)
    zipfile.ZipFile(wheel).extractall(folder / "site")
    return name


def shipped_package(model, folder, **options):
    name = unpacked_wheel(model, folder, **options)
    sys.path.insert(0, str(folder / "site"))
    try:
        importlib.invalidate_caches()
        return importlib.import_module(name)
    finally:
        sys.path.remove(str(folder / "site"))


class CTensor(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("shape", ctypes.c_int64 * 16),
        ("data", ctypes.c_void_p),
    )


class CError(Exception):
    """Its arguments are the status and the message."""


class CModel:
    """One context of a C library."""

    def __init__(self, model, folder, **options):
        header, library, *_ = onnxloom.compile(model, folder, to="c", name="m", **options)
        self.header, self.library = header.read_text(), ctypes.CDLL(str(library))
        self.library.m_open.restype, self.library.m_message.restype = ctypes.c_void_p, ctypes.c_char_p
        self.context, self.n_outputs = ctypes.c_void_p(self.library.m_open()), len(model.graph.output)

    def run(self, arrays, wanted=None):
        """With `wanted`, a flag for each output, it gives those alone."""
        held = [_c_data(x) for x in arrays]
        inputs = [
            CTensor(helper.np_dtype_to_tensor_dtype(x.dtype), x.ndim, x.shape, ctypes.addressof(data))
            for x, data in zip(arrays, held, strict=True)
        ]
        outputs = (CTensor * self.n_outputs)()
        given = self.context, (CTensor * len(inputs))(*inputs), outputs
        if wanted is None:
            status, wanted = self.library.m_run(*given), [1] * self.n_outputs
        else:
            status = self.library.m_run_selected(*given, (ctypes.c_int * self.n_outputs)(*wanted))
        if status:
            raise CError(status, self.library.m_message(self.context).decode())
        return [*map(_array, itertools.compress(outputs, wanted))]

    def __del__(self):
        if hasattr(self, "context"):
            self.library.m_close(self.context)


def _c_data(x):
    if x.dtype == object:
        return (ctypes.c_char_p * x.size)(*(text.encode() for text in x.flat))
    return ctypes.create_string_buffer(x.tobytes())


def _array(tensor):
    dtype, shape = helper.tensor_dtype_to_np_dtype(tensor.type), tensor.shape[: tensor.rank]
    if not (count := int(np.prod(shape))):
        return np.empty(shape, dtype)
    if dtype.kind == "O":
        texts = (ctypes.c_char_p * count).from_address(tensor.data)
        return np.array([text.decode() for text in texts], object).reshape(shape)
    return np.frombuffer(ctypes.string_at(tensor.data, count * dtype.itemsize), dtype).reshape(shape)

"""A stand-in for CuPy that computes with NumPy, and refuses what CuPy refuses.

It knows only what is listed here, which was read from CuPy's source. Look there before adding a name or a parameter.
"""

import contextlib
import sys
from types import SimpleNamespace

import numpy as np

_LIKE = "dtype order subok shape"
_TOTAL = "axis dtype out keepdims"
_EXTREME = "axis out keepdims"
# The parameters after the array, in CuPy's order. They are handed on by name, so one that NumPy orders otherwise fails.
_METHODS = {
    **dict.fromkeys(("sum", "prod", "mean"), _TOTAL),
    **dict.fromkeys(("max", "min", "any", "all"), _EXTREME),
    **dict.fromkeys(("argmax", "argmin"), "axis out dtype keepdims"),
    **dict.fromkeys(("cumsum", "cumprod"), "axis dtype out"),
    **dict.fromkeys(("copy", "ravel", "flatten"), "order"),
    **dict.fromkeys(("item", "tolist", "nonzero", "conj"), ""),
    "var": "axis dtype out ddof keepdims",
    "astype": "dtype order copy",
    "squeeze": "axis",
    "take": "indices axis out",
    "view": "dtype",
}
_POSITIONAL_METHODS = ("reshape", "transpose", "swapaxes", "fill")
_ATTRIBUTES = ("shape", "dtype", "ndim", "size", "itemsize", "nbytes", "strides", "T", "real", "imag")
# The names that a function takes after its first argument.
_FUNCTIONS = {
    **dict.fromkeys(("empty_like", "zeros_like", "ones_like"), _LIKE),
    **dict.fromkeys(("argmax", "argmin"), "axis dtype out keepdims"),
    **dict.fromkeys(("cumsum", "cumprod"), "axis dtype out"),
    **dict.fromkeys(("stack", "concatenate"), "axis out dtype"),
    **dict.fromkeys(("expand_dims", "flip"), "axis"),
    **dict.fromkeys(("flatnonzero", "nonzero", "argwhere", "shape", "ndim", "lexsort", "det", "atleast_2d"), ""),
    **dict.fromkeys(("fft", "ifft", "rfft", "irfft"), "n axis norm"),
    "full_like": f"fill_value {_LIKE}",
    "sum": _TOTAL,
    "arange": "stop step dtype",
    "argsort": "axis kind",
    "asarray": "dtype order",
    "ascontiguousarray": "dtype",
    "bincount": "weights minlength",
    "broadcast_to": "shape",
    "clip": "a_min a_max out",
    "einsum": "dtype optimize",
    "moveaxis": "source destination",
    "pad": "pad_width mode constant_values",
    "partition": "kth axis",
    "repeat": "repeats axis",
    "result_type": "",
    "sliding_window_view": "window_shape axis",
    "split": "indices_or_sections axis",
    "take_along_axis": "indices axis",
    "tile": "reps",
    "unique": "return_index return_inverse return_counts axis",
    "where": "x y",
}
_VARIADIC = ("einsum", "result_type")
# These copy host data to the device, or read it as sizes.
_TAKE_HOST_DATA = ("asarray", "pad", "result_type")
_SCATTERED_TYPES = {"add": "efdiIL", "maximum": "fdiIL", "minimum": "fdiIL"}
_COMPARISONS = ("greater", "greater_equal", "less", "less_equal", "equal", "not_equal")


class OnDevice(np.lib.mixins.NDArrayOperatorsMixin):
    """It serves NumPy's dispatch protocols. It never converts to a host array, and no result of it is a scalar."""

    def __init__(self, array):
        self._array = np.asarray(array)
        if self._array.dtype.kind not in "biufc":
            raise ValueError(f"Unsupported dtype {self._array.dtype}")

    def __array__(self, *arguments, **keywords):
        raise TypeError("implicit conversion to a NumPy array")

    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        name = ufunc.__name__
        if any(isinstance(value, list | tuple) for value in inputs):
            return NotImplemented
        if method == "at":
            if inputs[0].dtype.char not in _SCATTERED_TYPES.get(name, ""):
                raise NotImplementedError(f"CuPy has no {name}.at for {inputs[0].dtype}")
            return ufunc.at(_unwrapped(inputs[0]), *_unwrapped(inputs[1:], host=True))
        if method != "__call__" and not (method in ("reduce", "accumulate") and name in ("add", "multiply")):
            raise NotImplementedError(f"CuPy has no {name}.{method}")
        _check_parameters(name, "out dtype casting" if method == "__call__" else _TOTAL, (), keywords)
        if name in _COMPARISONS:
            inputs = [value.item() if isinstance(value, np.ndarray) and not value.ndim else value for value in inputs]
        return _on_device(getattr(ufunc, method), inputs, keywords)

    def __array_function__(self, function, types, arguments, keywords):
        name = function.__name__
        if name not in _FUNCTIONS:
            return NotImplemented
        _check_parameters(name, _FUNCTIONS[name], () if name in _VARIADIC else arguments[1:], keywords)
        if name == "lexsort" and arguments[0].ndim > 2:
            raise NotImplementedError("CuPy's lexsort takes keys of rank 2 at most")
        if name in ("repeat", "tile", "broadcast_to", "split") and isinstance(arguments[1], OnDevice):
            raise TypeError(f"CuPy's {name} takes its sizes from the host")
        if name == "where" and not isinstance(arguments[0], OnDevice):
            raise TypeError("CuPy's where takes its condition from the device")
        return _on_device(function, arguments, keywords, host=name in _TAKE_HOST_DATA)

    def __getattr__(self, name):
        if name in _ATTRIBUTES:
            return _wrapped(getattr(self._array, name))
        if name == "flags":
            flags = self._array.flags
            return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)
        if name in _POSITIONAL_METHODS:
            return lambda *arguments: _wrapped(getattr(self._array, name)(*_on_host(arguments)))
        if name not in _METHODS:
            raise AttributeError(name)

        def method(*arguments, **keywords):
            _check_parameters(name, _METHODS[name], arguments, keywords)
            keywords |= dict(zip(_METHODS[name].split(), arguments, strict=False))
            if name == "take":
                # CuPy checks no index.
                return _on_device(self._array.take, (), keywords | {"mode": "wrap"}, host=True)
            return _on_device(getattr(self._array, name), (), keywords)

        return method

    def __getitem__(self, index):
        return _wrapped(self._array[_unwrapped(index, host=True)])

    def __setitem__(self, index, value):
        self._array[_unwrapped(index, host=True)] = _unwrapped(value)

    def __iter__(self):
        return (self[at] for at in range(len(self)))

    def __len__(self):
        return len(self._array)

    def __bool__(self):
        return bool(self._array)

    def __int__(self):
        return int(self._array)

    def __float__(self):
        return float(self._array)


def _check_parameters(name, parameters, arguments, keywords):
    names = parameters.split()
    if len(arguments) > len(names) or not set(names).issuperset(keywords):
        raise TypeError(f"CuPy's {name} takes only: {parameters}")


def _on_device(function, arguments, keywords, host=False):
    named = {key: _unwrapped(value, host) for key, value in keywords.items()}
    return _wrapped(function(*_unwrapped(arguments, host), **named))


def _unwrapped(value, host=False):
    if isinstance(value, np.ndarray) and not host:
        raise TypeError("a NumPy array meets an array on the device")
    if isinstance(value, list | tuple):
        return type(value)(_unwrapped(item, host) for item in value)
    return value._array if isinstance(value, OnDevice) else value


def _on_host(values):
    if any(isinstance(value, OnDevice) for value in values):
        raise TypeError("a size or an axis is on the device")
    return values


def _wrapped(value):
    if type(value) in (list, tuple):
        return type(value)(map(_wrapped, value))
    return OnDevice(value) if isinstance(value, np.ndarray | np.generic) else value


def stand_in(monkeypatch, count_devices=lambda: 1):
    """Takes CuPy's place. Gives the lists that record the shapes fetched to the host and the devices chosen."""
    fetched, chosen = [], []

    def asnumpy(array):
        if not isinstance(array, OnDevice):
            return np.asarray(array)
        fetched.append(array.shape)
        return array._array.copy()

    def asarray(array):
        return array if isinstance(array, OnDevice) else OnDevice(np.array(array))

    cuda = SimpleNamespace(
        runtime=SimpleNamespace(getDeviceCount=count_devices),
        Device=lambda index: contextlib.nullcontext(chosen.append(index)),
    )
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda, asnumpy=asnumpy, asarray=asarray))
    return fetched, chosen

"""Makes results the caller's own: sharing memory with no feed, constant or other result."""

from collections.abc import Sequence

import numpy as np

from onnxloom.errors import RunError
from onnxloom.values import Tensor, Value, type_of


def owned(results: list[Value], feeds: Sequence[Value]) -> list[Value]:
    taken: set[int] = set()
    _note_owners(feeds, taken)
    return [_own(result, taken) for result in results]


def _copy(array: Tensor) -> Tensor:
    try:
        return array.copy()
    except MemoryError:
        # A broadcast view, such as Expand gives, takes no memory until here.
        size = f"{array.nbytes / 2**30:,.1f} GiB"
        raise RunError(
            f"There is not enough memory for a result of type {type_of(array)}, which takes {size}."
        ) from None


def _owner(array: Tensor) -> Tensor:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _note_owners(values: Sequence[Value], taken: set[int]) -> None:
    for value in values:
        if type(value) is np.ndarray:
            taken.add(id(_owner(value)))
        elif value is not None:
            taken.add(id(value))
            if isinstance(value, list | dict):
                _note_owners(list(value.values()) if isinstance(value, dict) else value, taken)


def _own(value: Value, taken: set[int]) -> Value:
    if isinstance(value, np.ndarray):
        owner = _owner(value)
        flags = value.flags
        # A small view would keep all of a large intermediate alive.
        whole = owner.flags.owndata and owner.nbytes <= 2 * value.nbytes
        if id(owner) in taken or not (whole and flags.writeable and flags.c_contiguous):
            return _copy(value)
        taken.add(id(owner))
    elif isinstance(value, list):
        fresh_maps = value and type(value[0]) is dict and id(value[0]) not in taken
        if not fresh_maps:
            return [_own(item, taken) for item in value]
        taken.add(id(value[0]))
    elif isinstance(value, dict):
        return {key: _own(item, taken) for key, item in value.items()}
    return value

"""Takes the large tensors out of a model's bytes before protobuf sees them, since it would copy each of them twice."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import TypeAlias

from onnxloom.graph.mapped import Bytes, FileBytes, OpenFile, drop_pages

# No file can have this name.
OWN_BYTES = "\0"
_SMALLEST_LIFTED = 16 << 10
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 9, 13, 14
# The fields that lead to tensors: a model's graph, its initializers and nodes, their attributes, and their values.
_WAYS = {
    "model": {7: "graph"},
    "graph": {5: "tensor", 1: "node"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor"},
}
# Past this many fields, an attribute is a list of numbers.
_MOST_ATTRIBUTE_FIELDS = 8
_LONGEST_VARINT = 10

_View: TypeAlias = memoryview | OpenFile


def without_large_tensors(data: Bytes) -> bytes:
    """The same model, whose large tensors are external data in OWN_BYTES. What is damaged is left for protobuf."""
    try:
        with data.opened() if isinstance(data, FileBytes) else nullcontext(data.data) as view:
            return b"".join(_thinned(view, "model", 0, data.size))
    except (IndexError, KeyError):
        return data[:].tobytes()
    finally:
        drop_pages(data)


def _thinned(view: _View, kind: str, start: int, stop: int) -> list[bytes]:
    pieces, kept = list[bytes](), start
    fields = _fields(view, start, stop)
    if kind == "tensor":
        listed = list(zip(range(64), fields, strict=False))
        raw = [field for _, field in listed if field[0] in (_RAW_DATA, _EXTERNAL_DATA)]
        if len(raw) != 1 or raw[0][0] != _RAW_DATA or listed[-1][1][3] != stop:
            return [bytes(view[start:stop])]
        _, head, first, end = raw[0]
        entries = {"location": OWN_BYTES, "offset": str(first), "length": str(end - first)}
        pairs = (_field(1, key.encode()) + _field(2, value.encode()) for key, value in entries.items())
        reference = (*(_field(_EXTERNAL_DATA, pair) for pair in pairs), bytes([_DATA_LOCATION << 3, 1]))
        return [bytes(view[start:head]), bytes(view[end:stop]), *reference]
    for count, (number, head, first, end) in enumerate(fields):
        if kind == "attribute" and count > _MOST_ATTRIBUTE_FIELDS:
            break
        if end - first >= _SMALLEST_LIFTED and number in _WAYS[kind]:
            pieces += [
                bytes(view[kept:head]),
                _field(number, b"".join(_thinned(view, _WAYS[kind][number], first, end))),
            ]
            kept = end
    return [*pieces, bytes(view[kept:stop])]


def _fields(view: _View, at: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, if it is delimited, and where its tag starts, its contents start and it ends."""
    while at < stop:
        head, (tag, at) = at, _varint(view, at)
        size = 0
        if tag & 7 in (_VARINT, _DELIMITED):
            value, at = _varint(view, at)
            size = value if tag & 7 == _DELIMITED else 0
        else:
            at += _FIXED_BYTES[tag & 7]
        if at + size > stop:
            raise IndexError
        yield (tag >> 3 if tag & 7 == _DELIMITED else 0), head, at, (at := at + size)


def _varint(view: _View, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(view[at : at + _LONGEST_VARINT]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise IndexError


def _field(number: int, contents: bytes) -> bytes:
    size, head = len(contents), [number << 3 | _DELIMITED]
    while size > 127:
        head.append(size & 127 | 128)
        size >>= 7
    return bytes([*head, size]) + contents

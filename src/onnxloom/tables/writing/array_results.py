"""Delivers the outputs of one run on whole arrays: as .npy or .npz, as a table, or as text."""

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from onnxloom.errors import OnnxLoomError, listed, printable, quoted
from onnxloom.files import replacing
from onnxloom.tables.writing.labels import Labels
from onnxloom.tables.writing.results import as_rows, check_distinct, has_rows, result_table, widened
from onnxloom.tables.writing.sinks import Destination, open_sink
from onnxloom.values import STRING, Tensor, Value, type_of


def deliver(results: Mapping[str, Value], labels: Mapping[str, Labels], prefix: str, destination: Destination) -> None:
    counts = {len(value) for value in results.values() if isinstance(value, np.ndarray) and value.ndim}
    count = max(counts, default=1)
    aligned = all(has_rows(value, count) for value in results.values())
    if destination.path is None and not (aligned and all(value.ndim <= 2 for value in results.values())):
        for name, value in results.items():
            print(f"{printable(name)}: {type_of(value)}\n{value!r}")
    elif not aligned:
        kinds = ", ".join(f"{quoted(name)} is {type_of(value)}" for name, value in results.items())
        raise OnnxLoomError(f"The outputs do not make a table: {kinds}. Write them to a .npz file.")
    else:
        table = result_table({name: as_rows(name, value, count) for name, value in results.items()}, labels, prefix)
        check_distinct((), table.column_names)
        with open_sink(destination) as sink:
            sink.write(sink.encode(table))


def save_arrays(results: Mapping[str, Value], path: Path) -> None:
    """Nothing is pickled. The items of a sequence or map are saved as `name_<key>`."""
    arrays = [pair for name, value in results.items() for pair in _flattened(name, value)]
    check_distinct((), [name for name, _ in arrays])
    single = path.suffix.lower() == ".npy"
    if single and len(arrays) != 1:
        names = listed(name for name, _ in arrays)
        raise OnnxLoomError(f"A .npy file holds one array, not {names}. Write a .npz file, or choose with --outputs.")
    with replacing(path) as temporary, temporary.open("wb") as file:
        if single:
            np.save(file, arrays[0][1], allow_pickle=False)
            return
        # Not np.savez, which cannot take an output named "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)


def _flattened(name: str, value: Value) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(f"{name}_{key}", item)
    elif value is not None:
        array = np.asarray(value)
        yield name, array.astype(str) if array.dtype == STRING else widened(array)

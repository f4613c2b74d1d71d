"""The source library's saved answers, read from a file."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from onnxloom.errors import FeedError, listed, quoted
from onnxloom.graph.model import Graph, ValueInfo
from onnxloom.inspection.views.protos import from_bytes
from onnxloom.tables.arrays import ARRAY_SUFFIXES, read_arrays
from onnxloom.tables.read import read_feeds
from onnxloom.values import TensorType, Value

_OUTPUT_FILE = re.compile(r"output_(\d+)\.(pb|json)")


def read_answers(graph: Graph, path: Path, names: Sequence[str] | None = None) -> dict[str, Value]:
    """A test_data_set folder or a .npz file may answer several outputs, and a .npy file or a table the first.

    `names` stands in for the graph's outputs.
    """
    names = names or graph.output_names
    outputs = [ValueInfo(name, graph.declared_types.get(name)) for name in names]
    if path.is_dir() and (files := {int(m[1]): f for f in path.iterdir() if (m := _OUTPUT_FILE.fullmatch(f.name))}):
        if max(files) >= len(names):
            raise FeedError(f"{quoted(path)} has an output_{max(files)}, and the model's outputs are {listed(names)}.")
        return {names[number]: _read_file(file) for number, file in files.items()}
    if path.suffix.lower() in ARRAY_SUFFIXES:
        by_position = {f"arr_{number}": name for number, name in enumerate(names)}
        found = read_arrays([], path, [*by_position, *names])
        return {by_position.get(key, key): array for key, array in found.items()} or read_arrays(outputs[:1], path)
    if not isinstance(first := outputs[0].type, TensorType):
        raise FeedError(f"The output {quoted(names[0])} is of type {first}, so save its answers in a .npy file.")
    return read_feeds(outputs[:1], path)


def _read_file(path: Path) -> Value:
    try:
        return json.loads(path.read_bytes()) if path.suffix == ".json" else from_bytes(path.read_bytes())
    except (OSError, ValueError, FeedError) as error:
        raise FeedError(f"Cannot read {quoted(path)}: {str(error).rstrip('.')}.") from None

"""Writes a Loop whose body is made of the same arithmetic as the rest."""

from collections.abc import Callable, Sequence
from typing import Any

from onnx import helper

from onnxloom.converting.writer import BOOL, INT64, Matrix
from onnxloom.graph.element_types import code_of


def any_of(marks: Matrix) -> Matrix:
    """One truth value for the whole batch, as an If or a Loop takes."""
    return marks.astype(INT64).op("ReduceSum", keepdims=0) > 0


def while_any(first: Matrix, start: Sequence[Matrix], turn: Callable[..., tuple[Matrix, list[Matrix]]]) -> list[Matrix]:
    """A Loop over the state that begins as `start`. `first`, and then each `turn`, marks the rows that go on."""
    writer = first.writer

    def like_start(word: str) -> list[Matrix]:
        return [Matrix(writer, writer.fresh(word), x.dtype, x.width) for x in start]

    def declared(flag: str, state: Sequence[Matrix]) -> list[Any]:
        matrices = (helper.make_tensor_value_info(x.name, code_of(x.dtype), [None, x.width]) for x in state)
        return [helper.make_tensor_value_info(flag, code_of(BOOL), []), *matrices]

    begins, outside, before, after = any_of(first).name, len(writer.nodes), like_start("before"), like_start("after")
    goes_on, state = turn(*before)
    outputs = declared(any_of(goes_on).name, state)
    number = helper.make_tensor_value_info(writer.fresh("turn"), code_of(INT64), [])
    body = helper.make_graph(
        writer.nodes[outside:], "turn", [number, *declared(writer.fresh("going"), before)], outputs
    )
    writer.nodes[outside:] = [
        helper.make_node("Loop", ["", begins, *(x.name for x in start)], [x.name for x in after], body=body)
    ]
    return after

"""Writes nodes by arithmetic on matrices, with NumPy's rules for types."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxloom.graph.element_types import code_of
from onnxloom.values import DType

BOOL, INT64, FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, (bool, np.int64, np.float16, np.float32, np.float64))
OPSET, ML_OPSET = 21, 4
_TESTS = ("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "IsNaN")
# Libraries round the results of these differently.
_INEXACT = ("Exp", "Log", "Pow", "Sin", "Cos", "Tanh", "Sigmoid", "Softmax", "MatMul", "ReduceSum")


class Writer:
    """Its names avoid those `taken`. The values in `inexact` may differ from the estimator's in their last bits."""

    def __init__(self, stem: str, taken: Collection[str]) -> None:
        while any(name.startswith(stem) for name in taken):
            stem = f"_{stem}"
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.inexact: set[str] = set()
        self._stem, self._count = stem, 0

    def fresh(self, word: str) -> str:
        self._count += 1
        return f"{self._stem}{word}_{self._count}"

    def constant(self, value: Any, dtype: Any = None) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name := self.fresh("constant")))
        return name

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = self.fresh(operator)
        attributes.setdefault("name", output)
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        if operator in _INEXACT or not self.inexact.isdisjoint(inputs):
            self.inexact.add(output)
        return output


@dataclass(frozen=True, eq=False)
class Matrix:
    """A value of the graph with a row for each row of data, and `width` columns."""

    writer: Writer
    name: str
    dtype: DType
    width: int
    # NumPy then leaves `array + matrix` to this class.
    __array_ufunc__ = None

    def op(self, operator: str, *others: str, dtype: Any = None, width: int = 0, **attributes: Any) -> "Matrix":
        name = self.writer.node(operator, self.name, *others, **attributes)
        dtype = BOOL if operator in _TESTS else self.dtype if dtype is None else np.dtype(dtype)
        return Matrix(self.writer, name, dtype, width or self.width)

    def inexact(self) -> "Matrix":
        """Marks a value that the estimator computes in another way."""
        self.writer.inexact.add(self.name)
        return self

    def astype(self, dtype: Any) -> "Matrix":
        return self if self.dtype == dtype else self.op("Cast", dtype=dtype, to=code_of(np.dtype(dtype)))

    def take(self, columns: Any) -> "Matrix":
        columns = np.asarray(columns, INT64)
        if np.array_equal(columns, np.arange(self.width)):
            return self
        return self.op("Gather", self.writer.constant(columns), width=len(columns), axis=1)

    def reshaped(self, width: int) -> "Matrix":
        return self.op("Reshape", self.writer.constant([-1, width], INT64), width=width)

    def row_sums(self) -> "Matrix":
        return self.op("ReduceSum", self.writer.constant([1], INT64), width=1)

    def argmax(self) -> "Matrix":
        return self.op("ArgMax", dtype=INT64, width=1, axis=1)

    def __matmul__(self, weights: Any) -> "Matrix":
        return self.op("MatMul", self.writer.constant(weights, self.dtype), width=np.shape(weights)[1])

    def __add__(self, other: Any) -> "Matrix":
        return elementwise("Add", self, other)

    def __sub__(self, other: Any) -> "Matrix":
        return elementwise("Sub", self, other)

    def __rsub__(self, other: Any) -> "Matrix":
        return elementwise("Sub", other, self)

    def __mul__(self, other: Any) -> "Matrix":
        return elementwise("Mul", self, other)

    def __truediv__(self, other: Any) -> "Matrix":
        return elementwise("Div", self, other)

    def __pow__(self, other: Any) -> "Matrix":
        return elementwise("Pow", self, other)

    def __neg__(self) -> "Matrix":
        return self.op("Neg")

    def __abs__(self) -> "Matrix":
        return self.op("Abs")

    def __lt__(self, other: Any) -> "Matrix":
        return elementwise("Less", self, other)

    def __gt__(self, other: Any) -> "Matrix":
        return elementwise("Greater", self, other)

    def __ge__(self, other: Any) -> "Matrix":
        return elementwise("GreaterOrEqual", self, other)

    def equals(self, other: Any) -> "Matrix":
        return elementwise("Equal", self, other)


def elementwise(operator: str, *operands: Any, **attributes: Any) -> Matrix:
    writer = next(operand.writer for operand in operands if isinstance(operand, Matrix))
    names, dtype, width = _promoted(writer, operands)
    return Matrix(writer, writer.node(operator, *names, **attributes), BOOL if operator in _TESTS else dtype, width)


def where(condition: Matrix, chosen: Any, otherwise: Any) -> Matrix:
    writer = condition.writer
    names, dtype, width = _promoted(writer, (chosen, otherwise))
    return Matrix(writer, writer.node("Where", condition.name, *names), dtype, max(width, condition.width))


def side_by_side(parts: Sequence[Matrix]) -> Matrix:
    if len(parts) == 1:
        return parts[0]
    writer = parts[0].writer
    names, dtype, _ = _promoted(writer, parts)
    return Matrix(writer, writer.node("Concat", *names, axis=1), dtype, sum(part.width for part in parts))


def _promoted(writer: Writer, operands: Sequence[Any]) -> tuple[list[str], DType, int]:
    """The operands' names in their common type, that type, and the widest's width."""
    kinds = [x.dtype if isinstance(x, Matrix) else object if isinstance(x, str) else x for x in operands]
    dtype = np.result_type(*kinds)
    names = [x.astype(dtype).name if isinstance(x, Matrix) else writer.constant(x, dtype) for x in operands]
    return names, dtype, max(x.width if isinstance(x, Matrix) else np.size(x) for x in operands)

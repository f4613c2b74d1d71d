"""The inputs and the stored weights of an ai.onnx.ml node, as values."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from onnxloom.composites.values import UnknownShapeError, Var, concat
from onnxloom.graph.builder import make_node
from onnxloom.graph.model import Node
from onnxloom.opset.ml_attributes import stored_name, working_dtype
from onnxloom.values import STRING, DType, Tensor

# The values that stand for list attributes while those are trained, by the attributes' names.
Trained: TypeAlias = Mapping[str, Var] | None


def element_type(x: Var) -> DType:
    if x.dtype is None:
        raise UnknownShapeError("the element type of its input is unknown; declare it in the model")
    return x.dtype


def features(x: Var, dtype: DType) -> Var:
    if element_type(x) == STRING:
        raise ValueError("it takes numbers, not text")
    return x.cast(dtype)


def working(x: Var, node: Node) -> Var:
    """`x` in the type that the node computes in."""
    return features(x, working_dtype(node, element_type(x)))


def as_rows(x: Var) -> Var:
    if x.rank not in (1, 2):
        raise ValueError("it takes a matrix of numbers, or one row of them")
    return x if x.rank == 2 else x.unsqueeze(0)


def numbers(values: ArrayLike, like: Var) -> Var:
    array = np.asarray(values, element_type(like), order="C")
    return like.tape.constant(array, array.dtype)


def weight(node: Node, name: str, like: Var, trained: Trained, positions: Tensor | None = None) -> Var:
    """A list attribute, laid out by `positions`. The position past its end holds zero."""
    stored = node.attributes[stored_name(node, name)].value.reshape(-1)
    if not trained or name not in trained:
        return numbers(stored if positions is None else np.append(stored, 0)[positions], like)
    flat = trained[name].cast_like(like)
    if positions is None or np.array_equal(positions, np.arange(stored.size)):
        return flat
    if np.array_equal(positions.T.reshape(-1), np.arange(stored.size)):
        return flat.op("Reshape", positions.T.shape).op("Transpose")
    return concat([flat, numbers([0], like)]).op("Gather", like.tape.constant(positions, np.int64))


def foreign_op(x: Var, op_type: str, domain: str, version: int = 1, **attributes: Any) -> Var:
    """For what no standard operator can say."""
    output = x.tape.names.fresh(op_type.lower())
    x.tape.add(make_node(op_type, [x.name], [output], version, domain, **attributes))
    return x.tape.var(output)

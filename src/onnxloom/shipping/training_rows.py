"""Finds the models whose weights are rows of their training data, which go wherever the model does."""

from collections.abc import Iterator

import onnx

from onnxloom.graph.model import ML, Graph, Model, Node
from onnxloom.kernels.ml.svm import decode_svm


def training_rows_notice(model: Model) -> str | None:
    from_sklearn = onnx.ModelProto.FromString(model.annotations).producer_name in ("skl2onnx", "onnxloom")
    holders = [holder for graph in model.graph.walk() for holder in _holders(graph, from_sklearn)]
    if not holders:
        return None
    return (
        f"The compiled files hold rows of the training data: {holders[0]}. "
        "Anyone who has the files can read those rows, so share them only as you would share the data."
    )


def _holders(graph: Graph, from_sklearn: bool) -> Iterator[str]:
    matrices = {name for name, tensor in graph.initializers.items() if len(tensor.shape) == 2 and min(tensor.shape) > 0}
    constants = set(graph.initializers)
    for node in graph.nodes:
        if node.is_op("SVMClassifier", "SVMRegressor", domain=ML):
            # Those of a linear kernel are summed into one weight for each column.
            table = decode_svm(node)
            if table.vectors is not None and table.kernel != "LINEAR":
                yield f"the {len(table.vectors):,} support vectors of the {node}"
        elif matrices.intersection(node.inputs) and (_is_distance(node) or (from_sklearn and _is_kernel(node))):
            yield f"those with which the {node} compares each input, as nearest neighbours and Gaussian processes do"
        elif from_sklearn and node.is_op("TopK"):
            yield f"those among which the {node} picks the nearest"
        if constants.issuperset(node.reads):
            constants.update(node.outputs)
            if matrices.intersection(node.inputs) or node.is_op("Constant"):
                matrices.update(node.outputs)


def _is_distance(node: Node) -> bool:
    """CDist, or the Scan over the rows that stands for it in standard operators."""
    steps = {inner.op_type for body in node.subgraphs for inner in body.nodes}
    is_scan = node.is_op("Scan") and "Sub" in steps and not steps.isdisjoint(("ReduceSum", "ReduceSumSquare"))
    return is_scan or node.op_type == "CDist"


def _is_kernel(node: Node) -> bool:
    """A product with the rows looks like any other. skl2onnx stores other weights ready to multiply, and gives a
    Gaussian process's kernel a name. Only an imputer of neighbours has gaps in a constant."""
    return node.is_op("Transpose", "IsNaN") or (node.is_op("MatMul") and "kgpd_" in node.name)

"""TreeEnsembleRegressor, TreeEnsembleClassifier and TreeEnsemble."""

from onnxloom.forests.table import TREE_OPERATORS, count_features, count_targets, tree_labels
from onnxloom.graph.model import ML, Node
from onnxloom.opset.ml_attributes import score_dtype
from onnxloom.shapes.context import Context
from onnxloom.shapes.ml.scores import predictions, rows_and_columns
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


@rule(*TREE_OPERATORS, domain=ML)
def tree_ensemble(x: ShapeResult, *, node: Node, context: Context) -> tuple[ShapeResult, ...]:
    rows, columns = rows_and_columns(x)
    width = count_features(node)
    if isinstance(columns, int) and columns < width:
        raise ValueError(f"a tree splits on feature {width - 1}, and the input has {columns} columns")
    context.at_most(width, columns)
    labels = tree_labels(node) if node.op_type == "TreeEnsembleClassifier" else None
    dtype = x.dtype if node.op_type == "TreeEnsemble" else score_dtype(node)
    return predictions(rows, count_targets(node) if labels is None else labels.size, dtype, labels)

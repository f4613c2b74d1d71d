"""Rewrites ai.onnx.ml nodes as standard operators, which can be fused, differentiated and widened."""

from collections.abc import Callable, Sequence

from onnxloom.forests.table import TREE_OPERATORS
from onnxloom.graph.builder import GraphBuilder
from onnxloom.graph.model import MICROSOFT, ML, Node
from onnxloom.kernels.registry import invalid_node
from onnxloom.passes import expand_distances, expand_features, expand_predictors
from onnxloom.passes.expansion import Expansion, NoExpansionError, TreeScores, Weight
from onnxloom.values import TensorType

EXPANSIONS: dict[tuple[str, str], Callable[[Expansion], tuple[str, ...]]] = {
    (ML, "ArrayFeatureExtractor"): expand_features.array_feature_extractor,
    (ML, "Binarizer"): expand_features.binarizer,
    (ML, "FeatureVectorizer"): expand_features.feature_vectorizer,
    (ML, "Imputer"): expand_features.imputer,
    (ML, "Normalizer"): expand_features.normalizer,
    (ML, "OneHotEncoder"): expand_features.one_hot_encoder,
    (ML, "Scaler"): expand_features.scaler,
    (ML, "LinearClassifier"): expand_predictors.linear_model,
    (ML, "LinearRegressor"): expand_predictors.linear_model,
    (ML, "SVMClassifier"): expand_predictors.support_vector_machine,
    (ML, "SVMRegressor"): expand_predictors.support_vector_machine,
    **{(ML, op_type): expand_predictors.tree_ensemble for op_type in TREE_OPERATORS},
    (MICROSOFT, "CDist"): expand_distances.pairwise_distances,
}


def expand_ml_node(
    node: Node,
    builder: GraphBuilder,
    input_types: Sequence[TensorType],
    *,
    tree_scores: TreeScores,
    weight: Weight | None = None,
) -> tuple[str, ...] | None:
    """Adds nodes of opset 21 that compute `node` to `builder`, and returns the names of their results.

    Returns None, with the builder as it was, if the node has no expansion for these types. Raises ModelError if it is
    invalid. `tree_scores(builder, node, x)` supplies a tree ensemble's raw float64 scores of the matrix `x`.
    `weight(attribute_name, flat_array)` supplies the value of each attribute that could be trained.

    Strings are still looked up by a LabelEncoder. What standard operators cannot say becomes a node of the private
    domain: PairwiseCoupling for the probabilities of an SVMClassifier, and Probit for that transform.
    """
    expand = EXPANSIONS.get((node.domain, node.op_type))
    if expand is None:
        return None
    n_nodes, n_constants = len(builder.nodes), len(builder.initializers)
    try:
        return expand(Expansion(node, builder, input_types, tree_scores, weight))
    except ValueError as error:
        raise invalid_node(node, error) from None
    except NoExpansionError:
        del builder.nodes[n_nodes:]
        while len(builder.initializers) > n_constants:
            builder.initializers.popitem()
        return None

"""What the operators of ONNX's two domains are like, for the code that reads a graph without running it."""

from collections.abc import Sequence
from enum import Enum

from onnxloom.graph.model import ML, Graph, Node
from onnxloom.opset.schemas import attribute_value


def _operators(names: str) -> frozenset[str]:
    return frozenset(names.split())


class Trait(Enum):
    """Each has the names of the operators that have it. A trait speaks of the inputs at `data_positions`."""

    # The result holds the same values, perhaps in another type.
    COPIES = _operators("Identity Cast CastLike")
    # The result holds the same elements in the same order, in another shape.
    RESHAPES = _operators("Reshape Flatten Squeeze Unsqueeze")
    # Each element of a result is an element of the data, and the other inputs alone say which.
    MOVES = RESHAPES | _operators("""
        ArrayFeatureExtractor Compress Concat DepthToSpace Expand Gather GatherElements GatherND Scatter ScatterElements
        ScatterND Slice SpaceToDepth Split Tile Transpose Where
    """)
    COMPARES = _operators("Equal Greater GreaterOrEqual Less LessOrEqual IsInf IsNaN")
    # The answer is a decision, which a small change of the inputs leaves as it is.
    DECIDES = COMPARES | _operators("""
        ArgMax ArgMin Binarizer Hardmax LabelEncoder NonMaxSuppression NonZero OneHotEncoder
    """)
    # Each element of the result depends on the inputs' elements at its own position alone, after broadcasting.
    ELEMENTWISE = (COPIES | COMPARES) | _operators("""
        Abs Add And Binarizer CategoryMapper Ceil Clip Cos Div Erf Exp Floor Imputer LabelEncoder Log Max Mean Min Mod
        Mul Neg Not Or Pow Reciprocal RegexFullMatch Relu Round Scaler Sigmoid Sign Sin Softplus Sqrt StringConcat Sub
        Sum Tanh Where Xor
    """)
    # Each column of the result stands for the same thing, such as a class, as that column of the first input.
    KEEPS_COLUMNS = COPIES | RESHAPES | _operators("Div Exp LogSoftmax Mul Normalizer Sigmoid Softmax Sub")
    # No element of the result falls when an element of the data rises.
    RISES = (COPIES | RESHAPES) | _operators("""
        Add Clip Concat Exp Max Mean Min ReduceMean ReduceSum Relu Sigmoid Slice Softplus Sum Tanh Transpose
    """)
    # No value of an input can make it fail or grow, so it may run where the model would have skipped it.
    SPECULATABLE = _operators("""
        Abs Add And Concat Cos Equal Erf Exp Flatten Gemm Greater Identity Less Log MatMul Max Min Mul Neg Not Or Pow
        Reciprocal ReduceMean ReduceSum ReduceSumSquare Relu Shape Sigmoid Sin Softmax Sqrt Sub Tanh Transpose Unsqueeze
        Where
    """)
    # It gives a label, and a score for each class.
    CLASSIFIES = _operators("LinearClassifier SVMClassifier TreeEnsembleClassifier")


# Of these, the first input is the data. The others give a shape, a type or positions.
_DATA_FIRST = (Trait.COPIES.value | Trait.MOVES.value | {"ReduceMean", "ReduceSum"}) - {"Concat"}
_SCATTERS = ("Scatter", "ScatterElements", "ScatterND")


def has_trait(node: Node, *traits: Trait) -> bool:
    """Whether `node` has one of `traits`."""
    if node.domain not in ("", ML) or not any(node.op_type in trait.value for trait in traits):
        return False
    return node.op_type not in _SCATTERS or attribute_value(node, "reduction", "none") == "none"


def data_positions(node: Node) -> Sequence[int]:
    """The inputs whose elements go into the results."""
    if node.is_op(*_SCATTERS):
        return 0, 2
    if node.is_op("Where"):
        return 1, 2
    is_first = node.domain in ("", ML) and node.op_type in _DATA_FIRST
    return (0,) if is_first else range(len(node.inputs))


def data_inputs(node: Node) -> list[str]:
    return [node.inputs[position] for position in data_positions(node)]


def source_of(graph: Graph, name: str, *traits: Trait) -> str:
    """The value from which `name` comes through the first inputs of nodes that have one of `traits`."""
    while (node := graph.producers.get(name)) is not None and has_trait(node, *traits):
        name = node.inputs[0]
    return name

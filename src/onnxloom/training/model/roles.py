"""Tells weights from the other floats that a model stores, by how the graph uses them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from enum import Enum

import numpy as np

from onnxloom.gradients import paths
from onnxloom.gradients.quantized import INTEGER_PRODUCTS, QUANTIZERS
from onnxloom.graph.model import Graph, Node
from onnxloom.graph.rewrite import with_unique_names
from onnxloom.opset.schemas import attribute_value
from onnxloom.opset.traits import Trait, has_trait
from onnxloom.training.model.flow import STATE, downstream, flat_nodes, reaching, upstream
from onnxloom.training.model.positions import frequencies, is_sinusoid_table
from onnxloom.training.model.quantized import passes_no_gradient, scale_values
from onnxloom.training.model.storage import TRAINABLE_ATTRIBUTES, lifted_attributes
from onnxloom.values import Tensor


class Role(Enum):
    """A float with several uses has the first of their roles."""

    WEIGHT = "weight"
    BIAS = "bias"
    STATISTIC = "running statistic"
    PREPROCESSING = "preprocessing"
    LITERAL = "literal"
    MASK = "mask"
    OTHER = "setting or stored data"
    UNREACHED = "does not reach the loss"
    SCALE = "quantization scale"
    BLOCKED = "ahead of a quantized operator with no gradient"

    @property
    def is_trained(self) -> bool:
        return self in (Role.WEIGHT, Role.BIAS)

    @property
    def has_gradient(self) -> bool:
        return self not in (Role.UNREACHED, Role.SCALE, Role.BLOCKED)


_W, _B, _S, _O = Role.WEIGHT, Role.BIAS, Role.STATISTIC, Role.OTHER
# The role of a constant at each input of the operators that make layers.
_LAYERS: dict[str, tuple[Role, ...]] = {
    **dict.fromkeys(("MatMul", "FusedMatMul", "Gemm", "FusedGemm"), (_W, _W, _B)),
    **dict.fromkeys(("Conv", "ConvTranspose", "FusedConv", "PRelu"), (_O, _W, _B)),
    **dict.fromkeys(("LayerNormalization", "InstanceNormalization", "GroupNormalization"), (_O, _W, _B)),
    **dict.fromkeys(("RMSNormalization", "SimplifiedLayerNormalization"), (_O, _W)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), (_O, _W, _W, _B, _O, _O, _O, _W)),
    **dict.fromkeys(("Gather", "GatherND", "GatherElements"), (_W,)),
    "BatchNormalization": (_O, _W, _B, _S, _S),
    "SkipLayerNormalization": (_O, _O, _W, _B, _B),
    "SkipSimplifiedLayerNormalization": (_O, _O, _W, _B),
    "EmbedLayerNormalization": (_O, _O, _W, _W, _W, _W, _B),
    **dict.fromkeys(("BiasGelu", "FastGelu"), (_O, _B)),
    "Attention": (_O, _W, _B),
    "MultiHeadAttention": (_O, _O, _O, _B),
    "DeformConv": (_O, _W, _O, _B),
    "Einsum": (_W,) * 8,
}
_PRODUCTS = ("MatMul", "FusedMatMul", "Gemm", "Einsum", "Conv", "ConvTranspose")
_NORMS = ("BatchNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization")
_SHIFTS = ("Add", "Sub", "Sum")
_COMBINING = (*_SHIFTS, "Mul", "Div", "Concat")
_BIAS_ATTRIBUTES = ("intercepts", "rho", "base_values")
# Where the graph alone cannot tell, exporters' names can: PyTorch's parameters, and skl2onnx's projections.
_PARAMETER_NAME = re.compile(r"(^|[._])(weight|bias|gamma|beta|pos_embed\w*|cls_token)$")
_PROJECTION_NAME = re.compile(r"transform_matrix\d*$")
_UNNAMED = re.compile(r"Constant|^val_\d+$")
# Swin's masks hold the first, and those of other models no more than the second.
_MASKED_OUT, _FAR_OUT = -100, -1e4


def roles_of(graph: Graph, homes: Mapping[str, str], output: str) -> dict[str, Role]:
    """The role of each weight in `homes`, which names the initializers of `graph` that they were lifted to."""
    graph = with_unique_names(graph)
    nodes = list(flat_nodes(graph))
    reach = reaching(nodes, output)
    needed = upstream(nodes, [output])
    blocking = (node for node in nodes if passes_no_gradient(node) and node.outputs[0] in needed)
    blocked = paths.upstream(nodes, (name for node in blocking for name in node.inputs))
    # A scale may be the product of a stored one and the one that DynamicQuantizeLinear finds.
    scales = upstream([node for node in nodes if node.op_type not in QUANTIZERS], scale_values(nodes))
    nodes = [node for node in nodes if not reach.isdisjoint(node.outputs)]
    fixed = _fixed_values(graph)
    projections = {home for name, home in homes.items() if _PROJECTION_NAME.search(name)}
    uses = _Uses(nodes, fixed, projections)
    of_formula, learned = frequencies(graph, nodes, fixed)
    shifts = {name for node in nodes if node.is_op(*_SHIFTS) for name in node.inputs}

    def role(name: str, home: str) -> Role:
        if home in scales or home in blocked:
            return Role.SCALE if home in scales else Role.BLOCKED
        if home not in reach:
            return Role.UNREACHED
        value = graph.constant(home)
        if home in of_formula and not _PARAMETER_NAME.search(name):
            return Role.OTHER
        found = uses.role(name, home, value)
        if found is Role.PREPROCESSING and home in learned and not _UNNAMED.search(name):
            return Role.BIAS if home in shifts else Role.WEIGHT
        return Role.OTHER if found.is_trained and is_sinusoid_table(value) else found

    return {name: role(name, home) for name, home in homes.items()}


def _is_layout(node: Node) -> bool:
    return node.is_op("Transpose") or has_trait(node, Trait.COPIES, Trait.RESHAPES)


def _fixed_values(root: Graph) -> set[str]:
    """What does not depend on the values of the data, though it may depend on its sizes."""
    fixed = {name for graph in root.walk() for name in graph.initializers}
    for node in flat_nodes(root):
        inputs = node.inputs[:1] if node.is_op("CastLike") else filter(None, node.inputs)
        if node.op_type != STATE and (node.is_op("Shape", "Size") or fixed.issuperset(inputs)):
            fixed.update(node.outputs)
    return fixed


class _Uses:
    """For each fixed value, the roles that it takes where it, or what is made from it, meets the data."""

    def __init__(self, nodes: list[Node], fixed: set[str], projections: set[str]) -> None:
        self._fixed = fixed
        self._projections = projections | {n.outputs[0] for n in nodes if projections.intersection(n.inputs[:1])}
        layers = [node for node in nodes if self._is_layer(node)]
        self._after_layer = downstream(nodes, (name for node in layers for name in node.outputs))
        self._before_layer = upstream(nodes, (name for node in layers for name in node.inputs))
        self._bare_products = self._find_bare_products(nodes)
        # Where a norm has no scale or no bias, PyTorch makes up ones or zeros. Its group norm is such an instance norm.
        norms = (name for node in nodes if node.is_op(*_NORMS) for name in node.inputs[1:3])
        self._normalising = upstream(nodes, filter(None, norms))
        # T5 looks its biases up by distance, and they may meet the data in a Where, or as an attention's mask.
        tables = (node.inputs[0] for node in nodes if node.is_op("Gather") and attribute_value(node, "axis") == 0)
        self._looked_up = upstream([node for node in nodes if has_trait(node, Trait.COPIES)], tables)
        # One number is a weight only in a place made for one, and only if it gets there unchanged.
        self._as_tensor: dict[str, set[Role]] = defaultdict(set)
        self._as_number: dict[str, set[Role]] = defaultdict(set)
        for node in reversed(nodes):
            self._visit(node)

    def role(self, name: str, home: str, value: Tensor) -> Role:
        roles = self._as_number[home] if value.size == 1 else self._as_tensor[home]
        role = next((role for role in Role if role in roles), Role.LITERAL if value.size == 1 else Role.OTHER)
        if _is_mask(value):
            return Role.MASK
        if role is Role.OTHER and home in self._looked_up and value.ndim == 2:
            return Role.WEIGHT
        if home in self._normalising and _UNNAMED.search(name) and value.min() == value.max() in (0, 1):
            return Role.LITERAL
        if (role is Role.PREPROCESSING or (role is Role.LITERAL and "." in name)) and _PARAMETER_NAME.search(name):
            return Role.BIAS if name.endswith(("bias", "beta")) else Role.WEIGHT
        return role

    def _is_layer(self, node: Node) -> bool:
        if node.op_type in TRAINABLE_ATTRIBUTES:
            return node.op_type != "Scaler"
        if node.op_type in (*INTEGER_PRODUCTS, "MatMulNBits"):
            return node.outputs[0] not in self._fixed
        slots = zip(node.inputs, _LAYERS.get(node.op_type, ()), strict=False)
        weighted = any(name in self._fixed and name not in self._projections for name, role in slots if role is _W)
        return weighted and node.outputs[0] not in self._fixed

    def _find_bare_products(self, nodes: list[Node]) -> set[str]:
        """The results of layers that have no bias of their own."""
        found = set()
        for node in nodes:
            bare = node.op_type in _PRODUCTS and self._is_layer(node) and not any(node.inputs[2:])
            if bare or (_is_layout(node) and node.inputs[0] in found):
                found.add(node.outputs[0])
        return found

    def _visit(self, node: Node) -> None:
        for key, home in lifted_attributes(node).items():
            role = Role.BIAS if key in _BIAS_ATTRIBUTES else Role.WEIGHT
            self._note(home, *[Role.PREPROCESSING if node.op_type == "Scaler" else role] * 2)
        for position, name in enumerate(node.inputs):
            if name not in self._fixed:
                continue
            if node.outputs[0] not in self._fixed:
                self._note(name, *self._roles_at(node, position))
                continue
            for output in node.outputs:
                self._as_tensor[name] |= self._as_tensor[output]
                if _is_layout(node):
                    self._as_number[name] |= self._as_number[output]

    def _note(self, name: str, as_tensor: Role, as_number: Role) -> None:
        self._as_tensor[name].add(as_tensor)
        self._as_number[name].add(as_number)

    def _roles_at(self, node: Node, position: int) -> tuple[Role, Role]:
        """The role of a tensor at this input, and that of a single number."""
        result = node.outputs[0]
        in_front = result not in self._after_layer and result in self._before_layer
        if node.op_type in _LAYERS:
            slots = _LAYERS[node.op_type]
            role = Role.PREPROCESSING if in_front else slots[position] if position < len(slots) else Role.OTHER
            return role, role
        if node.op_type not in _COMBINING:
            return Role.OTHER, Role.OTHER
        is_bias = node.op_type == "Add" and not self._bare_products.isdisjoint(node.inputs)
        role = Role.PREPROCESSING if in_front else Role.BIAS if node.op_type in _SHIFTS else Role.WEIGHT
        return role, Role.BIAS if is_bias else Role.LITERAL


def _is_mask(value: Tensor) -> bool:
    """Zeros, and the huge negative numbers that shut positions out of a softmax."""
    if value.itemsize >= 4 and _MASKED_OUT < value.min() <= value.max() < np.inf:
        return False
    value = value.astype(np.float64) if value.itemsize < 4 else value
    shut, is_open = value <= _MASKED_OUT, value == 0
    # A forest's leaves may be zeros and large losses too, but those differ.
    is_shut = shut.any() and (value[shut].max() <= _FAR_OUT or value[shut].min() == value[shut].max())
    return value.size > 1 and bool(np.isinf(value).any() or (is_shut and is_open.any() and (shut | is_open).all()))

"""Seeded random forests as ONNX models, rows that probe them, and a plain walk that shares no code with the product."""

import math
import operator
from dataclasses import dataclass, field

import numpy as np
from onnx import helper, numpy_helper

from support.models import IR_VERSION

OPERATORS = ("TreeEnsembleRegressor", "TreeEnsembleClassifier", "TreeEnsemble")
COMPARISONS = {
    "LEQ": operator.le,
    "LT": operator.lt,
    "GTE": operator.ge,
    "GT": operator.gt,
    "EQ": operator.eq,
    "NEQ": operator.ne,
    "MEMBER": lambda value, members: value in members,
}
AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
SPECIAL_VALUES = (math.nan, math.inf, -math.inf, 0.0, -0.0)


@dataclass(eq=False)
class Leaf:
    votes: list  # of (target, weight)


@dataclass(eq=False)
class Branch:
    feature: int
    mode: str
    operand: object  # a threshold, or a tuple of members
    missing_true: bool
    true: object
    false: object


@dataclass
class Forest:
    """Weights are multiples of 1/64, so every order of summation gives the same score."""

    op_type: str
    dtype: type
    n_features: int
    n_targets: int
    aggregate: str
    seed: int
    trees: list = field(default_factory=list)
    base: list = field(default_factory=list)

    def model(self):
        """Its input is X. Its outputs are Y, or label and Y."""
        attributes = _by_position(self) if self.op_type == "TreeEnsemble" else _by_id(self)
        element = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        outputs = [helper.make_tensor_value_info("Y", element, [None, self.n_targets])]
        if self.op_type == "TreeEnsembleClassifier":
            outputs.insert(0, helper.make_tensor_value_info("label", helper.TensorProto.INT64, [None]))
        node = helper.make_node(self.op_type, ["X"], [o.name for o in outputs], domain="ai.onnx.ml", **attributes)
        inputs = [helper.make_tensor_value_info("X", element, [None, self.n_features])]
        opsets = {"": 21, "ai.onnx.ml": 5 if self.op_type == "TreeEnsemble" else 3}
        imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
        graph = helper.make_graph([node], "forest", inputs, outputs)
        return helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION)

    def rows(self, count, special=SPECIAL_VALUES):
        """Ordinary values, `special` ones, thresholds and members, and their neighbours on either side."""
        rng = np.random.default_rng([self.seed, count])
        operands = [[0.0] for _ in range(self.n_features)]
        for node in (node for tree in self.trees for node in nodes_of(tree) if isinstance(node, Branch)):
            operands[node.feature].extend(node.operand if node.mode == "MEMBER" else [node.operand])
        exact = np.stack([rng.choice(values, count) for values in operands], axis=1).astype(self.dtype)
        kinds = [
            exact,
            np.nextafter(exact, rng.choice([-np.inf, np.inf], exact.shape).astype(self.dtype)),
            rng.normal(size=exact.shape),
            rng.choice(special or [0.0], exact.shape),
        ]
        return np.choose(rng.choice(4, exact.shape, p=[0.4, 0.2, 0.28, 0.12]), kinds).astype(self.dtype)

    def expected(self, x):
        """The model's outputs."""
        scores = np.array([self._score(row) for row in x.tolist()], self.dtype).reshape(len(x), self.n_targets)
        return [100 + scores.argmax(axis=1), scores] if self.op_type == "TreeEnsembleClassifier" else [scores]

    def _score(self, row):
        votes = [[] for _ in range(self.n_targets)]
        for tree in self.trees:
            for target, weight in walk(tree, row).votes:
                votes[target].append(weight)
        combine = {"SUM": sum, "AVERAGE": lambda w: sum(w) / len(self.trees), "MIN": min, "MAX": max}[self.aggregate]
        return [combine(w or [0.0]) + (self.base[target] if self.base else 0) for target, w in enumerate(votes)]


def walk(node, row):
    while isinstance(node, Branch):
        value = row[node.feature]
        holds = node.missing_true if math.isnan(value) else COMPARISONS[node.mode](value, node.operand)
        node = node.true if holds else node.false
    return node


def nodes_of(root):
    """Each node once, the root first."""
    found, pending = {}, [root]
    while pending:
        node = pending.pop()
        if node not in found:
            found[node] = None
            pending += [node.false, node.true] if isinstance(node, Branch) else []
    return list(found)


def random_forest(seed, **fixed):
    """Any of the settings drawn below can be fixed by keyword."""
    rng = np.random.default_rng(seed)

    def setting(name, *choices):
        drawn = choices[rng.integers(len(choices))]
        return fixed.pop(name, drawn)

    op_type = setting("op_type", *OPERATORS)
    is_classifier, is_new = op_type == "TreeEnsembleClassifier", op_type == "TreeEnsemble"
    forest = Forest(
        op_type,
        setting("dtype", np.float32, np.float32, np.float64),
        setting("n_features", 1, 2, 5, 19),
        setting("n_targets", *((3, 4, 17) if is_classifier else (1, 1, 2, 3, 17))),
        setting("aggregate", *(["SUM"] if is_classifier else ["SUM", "SUM", *AGGREGATES])),
        seed,
    )
    all_modes = tuple(mode for mode in COMPARISONS if is_new or mode != "MEMBER")
    depth, n_trees, stop = setting(
        "size", (1, 9, 0.1), (3, 33, 0.1), (6, 20, 0.02), (9, 7, 0.2), (40, 5, 0.3), (5, 1, 0)
    )
    grower = _Grower(
        rng,
        forest,
        modes=setting("modes", ("LEQ",), ("LT",), ("LEQ", "EQ"), all_modes, all_modes),
        missing=setting("missing", 0, 0.5, 0.5, 1),
        coarse=setting("coarse", 0, 0.3, 1),
        votes=setting("votes", "one", "tree", *(() if is_new else ("all", "any"))),
        stop=stop,
    )
    if setting("base", False, True) and not is_new:
        forest.base = [grower.weight() for _ in range(forest.n_targets)]
    assert not fixed, f"unknown settings: {fixed}"
    forest.trees = [grower.tree(index, depth) for index in range(n_trees)]
    return forest


@dataclass
class _Grower:
    rng: np.random.Generator
    forest: Forest
    modes: tuple
    missing: float  # the share of branches that send NaN to the true side
    coarse: float  # the share of thresholds that come from a few round values
    votes: str
    stop: float
    _budget: int = 0

    def tree(self, index, depth):
        self._budget = 300
        return self._grow(index, depth, self.stop / 3)

    def weight(self):
        return int(self.rng.integers(-256, 257)) / 64

    def _grow(self, index, depth, stop):
        if depth == 0 or self._budget <= 0 or self.rng.random() < stop:
            return self._leaf(index)
        self._budget -= 1
        feature, mode = int(self.rng.integers(self.forest.n_features)), self.modes[self.rng.integers(len(self.modes))]
        true, false = self._grow(index, depth - 1, self.stop), self._grow(index, depth - 1, self.stop)
        if self.rng.random() < 0.5:
            true, false = false, true
        # A chain of equality tests shares its true child, as LightGBM's categories do.
        for _ in range(self.rng.integers(1, 5) if mode == "EQ" else 1):
            false = Branch(feature, mode, self._operand(mode), bool(self.rng.random() < self.missing), true, false)
        return false

    def _operand(self, mode):
        if mode == "MEMBER":
            return tuple(self._operand("EQ") for _ in range(self.rng.integers(1, 7)))
        if self.rng.random() < 0.03:
            return SPECIAL_VALUES[self.rng.integers(1, len(SPECIAL_VALUES))]
        if mode in ("EQ", "NEQ") or self.rng.random() < self.coarse:
            return int(self.rng.integers(-4, 5)) / 2
        return float(self.forest.dtype(self.rng.normal()))

    def _leaf(self, index):
        count = self.forest.n_targets
        sizes = {"one": 1, "any": self.rng.integers(4)}
        fixed = {"tree": [index % count], "all": range(count)}
        targets = fixed[self.votes] if self.votes in fixed else self.rng.integers(count, size=sizes[self.votes])
        return Leaf([(int(target), self.weight()) for target in targets])


def _tensor(values, dtype):
    return numpy_helper.from_array(np.array(values, dtype))


def _columns(names, rows):
    """Lists that would be empty are left out."""
    return {name: list(column) for name, column in zip(names, zip(*rows, strict=True), strict=bool(rows))}


def _by_id(forest):
    nodes, votes = [], []
    for index, tree in enumerate(forest.trees):
        ids = {node: number for number, node in enumerate(nodes_of(tree))}
        for node, number in ids.items():
            if isinstance(node, Leaf):
                nodes.append((index, number, 0, "LEAF", 0.0, 0, 0, 0))
                votes += [(index, number, target, weight) for target, weight in node.votes]
            else:
                test = (node.feature, f"BRANCH_{node.mode}", node.operand)
                nodes.append((index, number, *test, ids[node.true], ids[node.false], int(node.missing_true)))
    if forest.seed % 4 == 3:
        nodes = [nodes[at] for at in np.random.default_rng(forest.seed).permutation(len(nodes))]
    is_classifier = forest.op_type == "TreeEnsembleClassifier"
    prefix = "class" if is_classifier else "target"
    names = ("treeids", "nodeids", "featureids", "modes", "values", "truenodeids", "falsenodeids")
    attributes = _columns([f"nodes_{name}" for name in (*names, "missing_value_tracks_true")], nodes)
    attributes |= _columns([f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")], votes)
    attributes |= {"base_values": forest.base} if forest.base else {}
    if forest.dtype == np.float64:
        for name in {"nodes_values", f"{prefix}_weights", "base_values"} & attributes.keys():
            attributes[f"{name}_as_tensor"] = _tensor(attributes.pop(name), np.float64)
    if is_classifier:
        return attributes | {"classlabels_int64s": list(range(100, 100 + forest.n_targets))}
    return attributes | {"n_targets": forest.n_targets, "aggregate_function": forest.aggregate}


def _by_position(forest):
    # This operator writes a tree of one leaf as a branch that leads there both ways.
    roots = [Branch(0, "LEQ", 0.0, False, tree, tree) if isinstance(tree, Leaf) else tree for tree in forest.trees]
    nodes = [node for root in roots for node in nodes_of(root)]
    if forest.seed % 4 == 3:
        nodes = [nodes[at] for at in np.random.default_rng(forest.seed).permutation(len(nodes))]
    branches, leaves = ([node for node in nodes if isinstance(node, kind)] for kind in (Branch, Leaf))
    place = {node: at for group in (branches, leaves) for at, node in enumerate(group)}
    attributes = {
        "n_targets": forest.n_targets,
        "aggregate_function": AGGREGATES.index(forest.aggregate),
        "tree_roots": [place[root] for root in roots],
        "nodes_featureids": [node.feature for node in branches],
        "nodes_modes": _tensor([list(COMPARISONS).index(node.mode) for node in branches], np.uint8),
        "nodes_splits": _tensor([0 if node.mode == "MEMBER" else node.operand for node in branches], forest.dtype),
        "nodes_missing_value_tracks_true": [int(node.missing_true) for node in branches],
        "leaf_targetids": [leaf.votes[0][0] for leaf in leaves],
        "leaf_weights": _tensor([leaf.votes[0][1] for leaf in leaves], forest.dtype),
    }
    for side in ("true", "false"):
        attributes[f"nodes_{side}nodeids"] = [place[getattr(node, side)] for node in branches]
        attributes[f"nodes_{side}leafs"] = [int(isinstance(getattr(node, side), Leaf)) for node in branches]
    members = [value for node in branches if node.mode == "MEMBER" for value in (*node.operand, math.nan)]
    return attributes | ({"membership_values": _tensor(members, forest.dtype)} if members else {})

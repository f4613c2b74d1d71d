"""Random operators as arithmetic on a key, so that a fit draws the same numbers on every engine, device and thread.

Each number is a hash of the key, the node, the turn of each loop around it, and its own position. A node's `seed` plays
no part: it would give one mask to every step.
"""

import itertools
import math
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from onnxloom.graph.builder import GraphBuilder, Names, make_attribute
from onnxloom.graph.element_types import code_of
from onnxloom.graph.model import Graph, Model, Node, ValueInfo
from onnxloom.graph.rewrite import map_subgraphs
from onnxloom.opset.randomness import HASH_LAST_SHIFT, HASH_ROUNDS, HASH_STEP, RANDOM_OPERATORS
from onnxloom.opset.schemas import attribute_value
from onnxloom.training.loss.arithmetic import OPSETS, Arithmetic
from onnxloom.training.model.modes import is_dropping
from onnxloom.values import Tensor, TensorType

_BITS, _SINGLE, _DOUBLE = np.dtype(np.uint64), np.dtype(np.float32), np.dtype(np.float64)
KEY_TYPE = TensorType(_BITS, ())


def step_keys(seed: int, steps: Tensor) -> Tensor:
    """They follow from the seed and the step alone, so a resumed fit needs no generator's state."""
    return np.random.SeedSequence((seed, 0, 3)).generate_state(1, np.uint64) + steps.astype(_BITS)


def draws(node: Node, graph: Graph) -> bool:
    """Whether a node of `graph` draws random numbers, itself or in its bodies."""
    is_random = node.is_op(*RANDOM_OPERATORS) or is_dropping(node, graph)
    return is_random or any(has_draws(body) for body in node.subgraphs)


def has_draws(graph: Graph) -> bool:
    return any(draws(node, graph) for node in graph.nodes)


def with_keyed_draws(graph: Graph, key: str) -> Graph:
    """`key` names a value of `KEY_TYPE`."""
    return _Rewriter(Names(graph)).rewritten(graph, key)


def with_fixed_draws(model: Model) -> Model:
    """It draws the same numbers in every run, so that two runs can be compared."""
    graph = model.graph
    if not has_draws(graph):
        return model
    key = Names(graph).fresh("key")
    graph = replace(graph, initializers={**graph.initializers, key: np.zeros((), _BITS)})
    return replace(model, graph=with_keyed_draws(graph, key))


class _Rewriter:
    def __init__(self, names: Names) -> None:
        self._names, self._numbers = names, itertools.count(1)

    def rewritten(self, graph: Graph, key: str, turn: str | None = None) -> Graph:
        """`turn` names the number of the turn, if `graph` is the body of a loop."""
        builder = GraphBuilder(OPSETS, self._names)
        bits = Arithmetic(builder, _BITS)
        key = _hashed(bits, key)
        if turn is not None:
            key = _bits_at(bits, key, bits("Cast", turn, to=TensorProto.UINT64))
        for node in graph.nodes:
            if not draws(node, graph):
                builder.nodes.append(node)
                continue
            own = _bits_at(bits, key, builder.constant(next(self._numbers), _BITS))
            if any(node.subgraphs):
                builder.nodes.append(self._with_bodies(node, bits, own))
                continue
            results = _OPERATORS[node.op_type.removesuffix("Like")](node, bits, own)
            for result, name in zip(results, node.outputs, strict=False):
                if name:
                    builder.alias(result, name)
        return replace(graph, nodes=tuple(builder.nodes), initializers={**graph.initializers, **builder.initializers})

    def _with_bodies(self, node: Node, bits: Arithmetic, key: str) -> Node:
        if node.is_op("If"):
            return map_subgraphs(node, lambda branch: self.rewritten(branch, key))
        if node.is_op("Loop"):
            return map_subgraphs(node, lambda body: self.rewritten(body, key, body.input_names[0]))
        # Scan and SequenceMap do not count their turns, so they get one more input to go through.
        attributes = dict(node.attributes)
        if node.is_op("Scan"):
            n_scanned = attribute_value(node, "num_scan_inputs")
            lists = {name: attribute_value(node, name, None) for name in ("scan_input_axes", "scan_input_directions")}
            axis = 0 if lists["scan_input_axes"] is None else lists["scan_input_axes"][-1]
            turns = _count_to(bits, bits("Gather", bits("Shape", node.inputs[-1]), _integer(bits, axis)))
            attributes |= {name: make_attribute([*old, 0]) for name, old in lists.items() if old is not None}
            attributes["num_scan_inputs"] = make_attribute(n_scanned + 1)
        else:
            turns = bits("SplitToSequence", _count_to(bits, bits("SequenceLength", node.inputs[0])), keepdims=0)
        turn = ValueInfo(self._names.fresh("turn"), TensorType(np.dtype(np.int64), ()))
        return map_subgraphs(
            replace(node, inputs=(*node.inputs, turns), attributes=attributes),
            lambda body: self.rewritten(replace(body, inputs=(*body.inputs, turn)), key, turn.name),
        )


def _integer(calc: Arithmetic, value: int) -> str:
    return calc.builder.constant(value, np.int64)


def _count_to(calc: Arithmetic, count: str) -> str:
    return calc("Range", _integer(calc, 0), count, _integer(calc, 1))


def _shifted(bits: Arithmetic, state: str, places: int) -> str:
    return bits("BitShift", state, places, direction="RIGHT")


def _hashed(bits: Arithmetic, state: str) -> str:
    for shift, factor in HASH_ROUNDS:
        state = bits("Mul", bits("BitwiseXor", state, _shifted(bits, state, shift)), factor)
    return bits("BitwiseXor", state, _shifted(bits, state, HASH_LAST_SHIFT))


def _bits_at(bits: Arithmetic, key: str, positions: str) -> str:
    return _hashed(bits, bits("Add", bits("Mul", positions, HASH_STEP), key))


def _fractions(calc: Arithmetic, key: str, shape: str) -> str:
    """Numbers of the type of `calc`, from 0 up to 1."""
    bits, n_bits = Arithmetic(calc.builder, _BITS), np.finfo(calc.dtype).nmant + 1
    positions = calc("Reshape", _count_to(calc, calc("ReduceProd", shape, keepdims=0)), shape, allowzero=1)
    highest = _shifted(bits, _bits_at(bits, key, calc("Cast", positions, to=TensorProto.UINT64)), 64 - n_bits)
    # Processors convert signed integers faster.
    signed = calc("Cast", highest, to=TensorProto.INT32 if n_bits < 32 else TensorProto.INT64)
    return calc("Mul", calc("Cast", signed, to=code_of(calc.dtype)), 2.0**-n_bits)


def _shape_of(node: Node, calc: Arithmetic) -> str:
    return calc("Shape", node.inputs[0]) if node.inputs else calc.integers(attribute_value(node, "shape"))


def _typed(node: Node, calc: Arithmetic, values: str) -> str:
    code = attribute_value(node, "dtype", None)
    return calc("CastLike", values, node.inputs[0]) if code is None else calc("Cast", values, to=code)


def _uniform(node: Node, bits: Arithmetic, key: str) -> list[str]:
    calc, low, high = Arithmetic(bits.builder, _SINGLE), attribute_value(node, "low"), attribute_value(node, "high")
    values = calc("Add", calc("Mul", _fractions(calc, key, _shape_of(node, calc)), high - low), low)
    # Rounding must not reach the open end of the interval.
    last = max(low, float(np.nextafter(np.float32(high), np.float32(low))))
    return [_typed(node, calc, calc("Min", values, last))]


def _normal(node: Node, bits: Arithmetic, key: str) -> list[str]:
    """By the method of Box and Muller."""
    calc = Arithmetic(bits.builder, _SINGLE)
    first, second = (_fractions(calc, own, _shape_of(node, calc)) for own in (key, _hashed(bits, key)))
    radius = calc("Sqrt", calc("Abs", calc("Mul", calc("Log", calc("Sub", 1, first)), 2)))
    standard = calc("Mul", radius, calc("Cos", calc("Mul", second, 2 * math.pi)))
    values = calc("Add", calc("Mul", standard, attribute_value(node, "scale")), attribute_value(node, "mean"))
    return [_typed(node, calc, values)]


def _bernoulli(node: Node, bits: Arithmetic, key: str) -> list[str]:
    calc = Arithmetic(bits.builder, _DOUBLE)
    chances = calc("Cast", node.inputs[0], to=TensorProto.DOUBLE)
    return [_typed(node, calc, calc("Less", _fractions(calc, key, _shape_of(node, calc)), chances))]


def _multinomial(node: Node, bits: Arithmetic, key: str) -> list[str]:
    """A draw's class is the number of running totals of the chances that it has passed."""
    calc, logits = Arithmetic(bits.builder, _DOUBLE), node.inputs[0]
    chances = calc("Softmax", calc("Cast", logits, to=TensorProto.DOUBLE), axis=1)
    ends = calc("Unsqueeze", calc("CumSum", chances, _integer(calc, 1)), calc.integers([1]))
    shape = calc(
        "Concat", calc("Shape", logits, end=1), calc.integers([attribute_value(node, "sample_size"), 1]), axis=0
    )
    sought = calc("Mul", _fractions(calc, key, shape), calc("ReduceMax", ends, calc.integers([2])))
    passed = calc("Cast", calc("LessOrEqual", ends, sought), to=attribute_value(node, "dtype"))
    return [calc("ReduceSum", passed, calc.integers([2]), keepdims=0)]


def _dropout(node: Node, bits: Arithmetic, key: str) -> list[str]:
    calc, (x, ratio, training) = Arithmetic(bits.builder, _SINGLE), node.inputs
    rate = calc("Where", training, calc("Cast", ratio, to=TensorProto.FLOAT) if ratio else 0.5, 0)
    rate = calc("Reshape", rate, calc.integers([]))
    kept = calc("GreaterOrEqual", _fractions(calc, key, calc("Shape", x)), rate)
    gain = calc("CastLike", calc("Div", 1, calc("Sub", 1, rate)), x)
    return [calc("Where", kept, calc("Mul", x, gain), calc("CastLike", 0, x)), kept]


_OPERATORS = {
    "RandomUniform": _uniform,
    "RandomNormal": _normal,
    "Bernoulli": _bernoulli,
    "Multinomial": _multinomial,
    "Dropout": _dropout,
}

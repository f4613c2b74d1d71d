"""Seeded random graphs whose inputs have symbolic sizes.

    graph = random_graph(seed)
    feeds = graph.feeds(graph.random_sizes(rng), rng)

Every graph runs at `graph.sizes`. At other sizes it may not: nodes are chosen by looking at example values, so some
fit only because two symbols were equal or 1 there. With `portable=True` the nodes must also fit two other sets of
sizes, so the graph runs at nearly any. Every node is needed by some output. The example values are of moderate size.
"""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnxloom
from support.models import IR_VERSION

OPSET = 21
SYMBOLS = ("N", "M", "K")
FLOAT, INT, BOOL = np.dtype(np.float32), np.dtype(np.int64), np.dtype(bool)
_END = np.iinfo(np.int64).max
_MOST_ELEMENTS, _LARGEST_VALUE, _HIGHEST_RANK = 2000, 1000, 5
# A portable graph must also run at these, where no two symbols agree, and where each is 1.
_OTHER_SIZES = ({"N": 5, "M": 2, "K": 7}, {"N": 1, "M": 1, "K": 1})


@dataclass(frozen=True)
class RandomGraph:
    """`names` are the values that its nodes write, and `inputs` maps each input to its dtype and declared shape."""

    model: onnx.ModelProto
    inputs: dict
    names: list
    sizes: dict

    def random_sizes(self, rng, choices=(0, 1, 1, 2, 3, 4, 5)):
        return {name: int(rng.choice(choices)) for name in self.sizes}

    def feeds(self, sizes, rng):
        return {name: _data(rng, dtype, shape, sizes) for name, (dtype, shape) in self.inputs.items()}


def random_graph(seed, steps=10, portable=False):
    """A graph of `steps` operations, some of which take several nodes."""
    builder = _Builder(np.random.default_rng(seed), portable)
    done = 0
    while done < steps:
        done += builder.attempt(builder.one_of(_STEPS))
    return builder.finish()


def _data(rng, dtype, shape, sizes):
    shape = [sizes.get(size, size) for size in shape]
    return np.asarray(rng.normal(size=shape) if dtype == FLOAT else rng.integers(-4, 5, shape)).astype(dtype)


class _UnsuitableError(Exception):
    """The step does not suit the values that it drew."""


class _Builder:
    def __init__(self, rng, portable):
        self.rng, self.portable = rng, portable
        self.nodes, self.constants, self.inputs, self.pool = [], {}, {}, []
        sizes = dict(zip(SYMBOLS, (3, 4, 6) if portable else map(int, rng.integers(1, 5, 3)), strict=True))
        self.size_sets = [sizes, *_OTHER_SIZES * portable]
        self.examples = [{} for _ in self.size_sets]
        for index, dtype in enumerate((FLOAT, FLOAT, self.one_of([FLOAT, INT]), INT)):
            shape = [self.one_of([*SYMBOLS, *SYMBOLS, 1, 2, 4]) for _ in range(self.number(1, 3))]
            self.inputs[f"x{index}"] = dtype, shape
            self.pool.append(f"x{index}")
            for example, sizes in zip(self.examples, self.size_sets, strict=True):
                example[f"x{index}"] = _data(rng, dtype, shape, sizes)

    def __getitem__(self, name):
        return self.examples[0][name]

    def one_of(self, options):
        return options[self.rng.integers(len(options))]

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def pick(self, *dtypes, rank=0, fits=lambda example: True):
        """A value of at least this rank. Recent ones are preferred, so that the graph grows deep."""
        allowed = dtypes or (FLOAT, INT)
        found = [n for n in self.pool if self[n].dtype in allowed and self[n].ndim >= rank and fits(self[n])]
        if not found:
            raise _UnsuitableError
        return self.one_of(found + found[-2:] * 2)

    def partner(self, x, *dtypes):
        """A value that broadcasts with `x`."""
        if self.rng.random() < 0.3 and not dtypes:
            return self.weights(self[x].dtype, self[x].shape[-1:] * self.number(0, 1))

        def fits(other):
            return all(a == b or 1 in (a, b) for a, b in zip(other.shape[::-1], self[x].shape[::-1], strict=False))

        return self.pick(*(dtypes or [self[x].dtype]), fits=fits)

    def axis(self, x):
        return self.number(-self[x].ndim, self[x].ndim - 1)

    def constant(self, value, dtype=INT):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(value, dtype)
        for example in self.examples:
            example[name] = self.constants[name]
        return name

    def weights(self, dtype, shape):
        return self.constant(_data(self.rng, dtype, shape, {}), dtype)

    def size(self, x=None, axis=None):
        """One size of a value, as a vector of one element."""
        x = x or self.pick(rank=1)
        return self.op("Gather", self.op("Shape", x), self.constant([self.axis(x) if axis is None else axis]))

    def position(self):
        """A vector of one small integer, which may be negative or depend on a size."""
        if self.rng.random() < 0.6:
            return self.constant([self.number(-3, 3)])
        operator = self.one_of(["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max"])
        operands = [
            self.size(),
            self.size() if self.rng.random() < 0.3 else self.constant([self.one_of([-2, 1, 2, 3])]),
        ]
        return self.op(operator, *operands[:: self.one_of([1, 1, -1])])

    def op(self, op_type, *inputs, outputs=1, **attributes):
        names = [f"v{len(self.nodes)}_{index}" for index in range(outputs)]
        node = helper.make_node(op_type, inputs, names, f"{op_type}{len(self.nodes)}", **attributes)
        read = {name: (self[name].dtype, None) for name in inputs if name}
        session = onnxloom.InferenceSession(_model([node], read, names, {}), engine="numpy")
        for example in self.examples:
            try:
                values = session.run(None, {name: example[name] for name in read})
            except onnxloom.RunError:
                raise _UnsuitableError from None
            if not all(self._is_moderate(value) for value in values):
                raise _UnsuitableError
            example.update(zip(names, values, strict=True))
        self.nodes.append(node)
        return names[self.number(0, outputs - 1)]

    def _is_moderate(self, value):
        small = 0 < value.size <= _MOST_ELEMENTS and value.ndim <= _HIGHEST_RANK
        return small and bool((np.abs(value) <= _LARGEST_VALUE).all())

    def attempt(self, step):
        count = len(self.nodes)
        try:
            self.pool.append(step(self))
        except _UnsuitableError:
            del self.nodes[count:]
            return False
        return True

    def finish(self):
        read = {name for node in self.nodes for name in node.input}
        names = [name for node in self.nodes for name in node.output]
        constants = {name: value for name, value in self.constants.items() if name in read}
        inputs = {name: declared for name, declared in self.inputs.items() if name in read}
        model = _model(self.nodes, inputs, [name for name in names if name not in read], constants)
        used = {size for _, shape in inputs.values() for size in shape}
        return RandomGraph(model, inputs, names, {name: n for name, n in self.size_sets[0].items() if name in used})


def _model(nodes, inputs, outputs, constants):
    graph = helper.make_graph(
        nodes,
        "random",
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(t), s) for n, (t, s) in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)


def _unary(b):
    x = b.pick()
    floats = ["Relu", "Tanh", "Sigmoid", "Erf", "Sin", "Softplus", "LeakyRelu"] if b[x].dtype == FLOAT else []
    return b.op(b.one_of(["Abs", "Neg", *floats]), x)


def _binary(b):
    x = b.pick()
    return b.op(b.one_of(["Add", "Add", "Sub", "Mul", "Max", "Min"]), x, b.partner(x))


def _divide(b):
    x = b.pick()
    divisor = b.op("Add", b.op("Abs", b.partner(x)), b.constant(1, b[x].dtype))
    return b.op(b.one_of(["Div", "Mod"]) if b[x].dtype == INT else "Div", x, divisor)


def _where(b):
    # Integers are compared, so that rounding cannot tip a choice.
    a, x = b.pick(INT), b.pick()
    condition = b.op(b.one_of(["Less", "Equal", "GreaterOrEqual"]), a, b.partner(a))
    return b.op("Where", condition, x, b.partner(x))


def _cast(b):
    return b.op("Cast", b.pick(INT), to=onnx.TensorProto.FLOAT)


def _reduce(b):
    x = b.pick(rank=1)
    operator = b.one_of(["ReduceSum", "ReduceMax", "ReduceMin", *["ReduceMean"] * (b[x].dtype == FLOAT)])
    axes = b.one_of([[b.axis(x)], [b.axis(x)], sorted({0, b[x].ndim - 1})])
    return b.op(operator, x, b.constant(axes), keepdims=b.number(0, 1))


def _along_axis(b):
    x = b.pick(rank=1)
    if b[x].dtype == FLOAT:
        return b.op(b.one_of(["Softmax", "Softmax", "LogSoftmax"]), x, axis=b.axis(x))
    return b.op("ArgMax", x, axis=b.axis(x)) if b.number(0, 1) else b.op("CumSum", x, b.constant(b.axis(x)))


def _matmul(b):
    x = b.pick(FLOAT, rank=1)
    rank, inner = b[x].ndim, b[x].shape[-1]
    if rank > 1 and b.rng.random() < 0.3:
        return b.op("MatMul", x, b.op("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2]))
    if b.number(0, 1):
        return b.op("MatMul", x, b.weights(FLOAT, (inner, b.number(1, 5))))
    return b.op("MatMul", x, b.pick(FLOAT, rank=1, fits=lambda y: y.shape[max(y.ndim - 2, 0)] == inner))


def _transpose(b):
    x = b.pick(rank=2)
    return b.op("Transpose", x, perm=b.rng.permutation(b[x].ndim).tolist())


def _reshape(b):
    """Shuffles and merges the sizes of a value, by way of its Shape."""
    x = b.pick(rank=1)
    axes = b.rng.permutation(b[x].ndim).tolist() if b.rng.random() < 0.4 else range(b[x].ndim)
    sizes = [b.size(x, axis) for axis in axes]
    if len(sizes) > 1 and b.number(0, 1):
        first = b.number(0, len(sizes) - 2)
        sizes[first : first + 2] = [b.op("Mul", *sizes[first : first + 2])]
    if b.rng.random() < 0.3:
        sizes.insert(b.number(0, len(sizes)), b.constant([b.number(1, 2)]))
    if b.number(0, 1):
        sizes[b.number(0, len(sizes) - 1)] = b.constant([b.one_of([-1, -1, 0])])
    return b.op("Reshape", x, b.op("Concat", *sizes, axis=0), allowzero=int(b.rng.random() < 0.2))


def _change_rank(b):
    x = b.pick(rank=1)
    operator = b.one_of(["Flatten", "Squeeze", "Unsqueeze"])
    return b.op(operator, x, axis=b.axis(x)) if operator == "Flatten" else b.op(operator, x, b.constant([b.axis(x)]))


def _concat(b):
    x = b.pick(rank=1)
    axis = b.axis(x)

    def fits(y):
        return y.ndim == b[x].ndim and np.array_equal(np.delete(y.shape, axis), np.delete(b[x].shape, axis))

    return b.op("Concat", x, b.pick(b[x].dtype, fits=fits), axis=axis)


def _split(b):
    x = b.pick(rank=1)
    count = b.number(2, 3)
    return b.op("Split", x, outputs=count, axis=b.axis(x), num_outputs=count)


def _slice(b):
    x, step = b.pick(rank=1), b.one_of([1, 1, 1, 2, 3, -1, -2])
    end = b.constant([_END if step > 0 else -_END]) if b.rng.random() < 0.4 else b.position()
    return b.op("Slice", x, b.position(), end, b.constant([b.axis(x)]), b.constant([step]))


def _gather(b):
    x = b.pick(rank=1)
    indices = b.rng.integers(-2, 2, b.one_of([(), (2,), (1, 3)]))
    return b.op("Gather", x, b.constant(indices), axis=b.axis(x))


def _grow(b):
    x = b.pick(rank=1)
    operator = b.one_of(["Expand", "Tile", "Pad"])
    if operator == "Expand":
        return b.op("Expand", x, b.op("Shape", b.partner(x, FLOAT, INT)))
    if operator == "Tile":
        return b.op("Tile", x, b.constant(b.rng.integers(1, 3, b[x].ndim)))
    return b.op("Pad", x, b.op("Concat", b.position(), b.position(), axis=0), "", b.constant([b.axis(x)]))


def _generate(b):
    if b.number(0, 1):
        return b.op("ConstantOfShape", b.op("Concat", b.size(), b.position(), axis=0))
    start, limit = (b.op("Squeeze", vector, b.constant([0])) for vector in (b.position(), b.size()))
    return b.op("Range", start, limit, b.constant(b.one_of([1, 1, 2, -1])))


def _select(b):
    if b.portable:
        raise _UnsuitableError
    return b.op(b.one_of(["NonZero", "Unique"]), b.pick(INT, rank=1))


_STEPS = (
    *(_unary, _unary, _binary, _binary, _binary, _binary, _divide, _where, _cast, _reduce, _reduce, _along_axis),
    *(_matmul, _matmul, _transpose, _reshape, _reshape, _change_rank, _concat, _split, _slice, _slice, _gather),
    *(_grow, _generate, _select),
)

"""Random stacks of the layers that image and attention networks are made of."""

import random

import numpy as np

from support.models import parse
from support.native import normal


class Network:
    """A value is a name and a number of channels. `value` is the latest, and `peers` are those of its size."""

    def __init__(self, seed):
        self.rng, self.lines, self.constants = random.Random(seed), [], {}
        self.value = "x", self.rng.choice([3, 8, 17])
        self.peers = [self.value]

    def op(self, op_type, *inputs, **attributes):
        names = [given if isinstance(given, str) else self.constant(given) for given in inputs]
        listed = ", ".join(f"{key} = {value}" for key, value in attributes.items())
        self.lines.append(f"v{len(self.lines)} = {op_type} {f'<{listed}>' * bool(listed)} ({', '.join(names)})")
        return f"v{len(self.lines) - 1}"

    def constant(self, array):
        self.constants[name := f"c{len(self.constants)}"] = np.asarray(array)
        return name

    def weights(self, *shape):
        return normal(*shape, seed=len(self.lines)) / np.float32(np.sqrt(np.prod(shape[1:])))

    def conv(self, filters, kernel, group=1, stride=1, dilation=1):
        (x, channels), pads = self.value, [kernel // 2 * dilation] * 4
        w, bias = self.weights(filters, channels // group, kernel, kernel), self.weights(filters)
        self.peers = self.peers * (stride == 1)
        return self.op(
            "Conv", x, w, bias, group=group, pads=pads, strides=[stride] * 2, dilations=[dilation] * 2
        ), filters

    def pointwise(self):
        return self.conv(self.rng.choice([4, 12, 24, 35]), 1)

    def dense(self):
        return self.conv(self.rng.choice([5, 16, 32]), 3, stride=self.rng.choice([1, 1, 2]))

    def depthwise(self):
        channels, (stride, dilation) = self.value[1], self.rng.choice([(1, 1), (1, 1), (2, 1), (1, 2)])
        return self.conv(channels * self.rng.choice([1, 1, 1, 2]), self.rng.choice([3, 5]), channels, stride, dilation)

    def activation(self):
        x, channels = self.value
        if self.rng.random() < 0.3:
            return self.op("Mul", x, self.op("Sigmoid", x)), channels
        return self.op(self.rng.choice(["Relu", "Gelu", "HardSwish"]), x), channels

    def residual(self):
        x, channels = self.value
        return self.op("Add", x, self.rng.choice([name for name, own in self.peers if own == channels])), channels

    def joined(self):
        parts = [self.value, *self.rng.choices(self.peers, k=self.rng.choice([1, 2]))]
        return self.op("Concat", *(name for name, _ in parts), axis=1), sum(channels for _, channels in parts)

    def pooled(self):
        op_type = self.rng.choice(["MaxPool", "AveragePool"])
        return self.op(op_type, self.value[0], kernel_shape=[3, 3], pads=[1] * 4), self.value[1]

    def gated(self):
        x, channels = self.value
        return self.op("Mul", x, self.op("Sigmoid", self.op("GlobalAveragePool", x))), channels

    def attended(self):
        """The pixels are the tokens, and two heads of queries may share one of keys."""
        (x, _), share = self.value, self.rng.choice([1, 2])
        q, k = (self.op("Reshape", self.conv(heads * 8, 1)[0], [0, heads, 8, -1]) for heads in (4, 4 // share))
        q, k = (self.op("Transpose", own, perm=[0, 1, 3, 2]) for own in (q, k))
        y = self.op("Transpose", self.op("Attention", q, k, k, is_causal=self.rng.choice([0, 1])), perm=[0, 1, 3, 2])
        return self.op("Reshape", y, self.op("Concat", [0, 32], self.op("Shape", x, start=2), axis=0)), 32


def random_network(seed, steps=7):
    """The model, and feeds of sizes that it takes."""
    net = Network(seed)
    rng, channels = net.rng, net.value[1]
    layers = [*[net.pointwise, net.depthwise, net.activation] * 2, net.dense, net.residual, net.joined]
    for layer in rng.choices([*layers, net.pooled, net.gated, net.attended], k=steps):
        net.value = layer()
        net.peers = [*net.peers, net.value]
    shapes = [(rng.choice([1, 2]), channels, rng.randint(1, 14), rng.randint(1, 20)) for _ in range(3)]
    sizes, shapes = (f"N, {channels}, H, W", shapes) if seed % 3 else (str(shapes[0])[1:-1], shapes[:1])
    outputs = dict.fromkeys([net.value[0], *[rng.choice(net.peers)[0]] * (seed % 4 == 0)]).keys() - {"x"}
    text = f"g (float[{sizes}] x) => ({', '.join(sorted(outputs))}) {{ {' '.join(net.lines)} }}"
    return parse(text, opset=23, **net.constants), [{"x": normal(*shape)} for shape in shapes]

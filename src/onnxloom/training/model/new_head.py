"""A new head: pooling over tokens or pixels, and a linear layer, in the model's own opset."""

from dataclasses import dataclass, replace

import numpy as np

from onnxloom.errors import listed, quoted
from onnxloom.graph.builder import GraphBuilder, Names
from onnxloom.graph.element_types import code_of
from onnxloom.graph.model import Model, ValueInfo
from onnxloom.opset.prepare import prepare_model
from onnxloom.passes.prune import prune
from onnxloom.training.data.rows import mask_name
from onnxloom.training.errors import TrainingError
from onnxloom.training.loss.sizes import Sizes, inferred_sizes
from onnxloom.training.model.outputs import check_value, default_output
from onnxloom.values import Tensor, TensorType

_LEAST_OPSET, _OWN_OPSET = 8, 17
# From this version on, an initializer need not be an input too.
_LEAST_IR_VERSION = 4


@dataclass(frozen=True, eq=False)
class Head:
    """`link` is the operator that follows the layer, if any. With a Softmax, the label is one of `classes`."""

    weight: Tensor
    bias: Tensor
    link: str | None
    classes: Tensor | None


class Encoder:
    """A model up to the value `output_name`, which is pooled to `width` features for each sample."""

    def __init__(self, model: Model, output_name: str | None, pooling: str) -> None:
        graph = prepare_model(model).graph
        check_value(graph, output_name)
        self._value = name = output_name or default_output(graph) or ""
        if name not in model.graph.local_names:
            raise TrainingError(f"Name the value to put a head on: the outputs are {listed(graph.output_names)}.")
        if model.opsets.get("", _OWN_OPSET) < _LEAST_OPSET:
            raise TrainingError(f"A new head needs opset {_LEAST_OPSET} or later. Convert the model with onnx.")
        mask = mask_name(graph.input_names)
        found = inferred_sizes(graph, filter(None, [name, mask]))
        declared = graph.declared_types.get(name)
        sizes = _completed(found.get(name, ()), declared.shape if isinstance(declared, TensorType) else None)
        self._mask = mask if len(sizes) == 3 and len(found.get(mask or "", ())) == 2 else None
        self._axis = _feature_axis(sizes)
        if len(sizes) < 2 or not (width := sizes[self._axis]):
            raise TrainingError(
                f"A head needs a value with a row for each sample and a fixed number of features, and {quoted(name)} "
                f"has the shape {list(sizes) or 'of no known rank'}. Name another with output_name (--output-name)."
            )
        lengths = (found[self._mask][1], sizes[3 - self._axis]) if self._mask else ()
        if None not in lengths and len(set(lengths)) > 1:
            self._mask = None
        self.width, self._rank, self._pooling = width, len(sizes), pooling
        self._model = replace(
            model,
            graph=prune(replace(model.graph, outputs=(ValueInfo(name),))),
            opsets={"": _OWN_OPSET, **model.opsets},
            ir_version=max(model.ir_version, _LEAST_IR_VERSION),
        )
        names = Names(self._model.graph)
        self.weight_names = names.fresh("new_head.weight"), names.fresh("new_head.bias")

    def layout(self, link: str | None) -> dict[str, str | None]:
        """What gives a head's weights their meaning."""
        return {"pooling": self._pooling, "value": self._value, "link": link}

    def pooled(self) -> Model:
        """Gives the features."""
        builder = self._builder()
        return self._finished(builder, [ValueInfo(self._pool(builder))])

    def with_head(self, head: Head, *, classifier: bool) -> Model:
        """A classifier gives `label` and `probabilities`, and a regressor `prediction`."""
        builder, (weight, bias) = self._builder(), self.weight_names
        builder.initializers |= {builder.names.fresh(weight): head.weight, builder.names.fresh(bias): head.bias}
        scores = builder.op("Add", builder.op("MatMul", self._pool(builder), weight), bias)
        scores = builder.op(head.link, scores) if head.link else scores
        declared = self._model.graph.inputs[0].type
        batch = declared.shape[0] if isinstance(declared, TensorType) and declared.shape else None

        def output(value: str, name: str, dtype: np.dtype, *sizes: int) -> ValueInfo:
            builder.alias(value, name := builder.names.fresh(name))
            return ValueInfo(name, TensorType(dtype, (batch, *sizes)))

        if not classifier:
            return self._finished(builder, [output(scores, "prediction", head.bias.dtype, len(head.bias))])
        if head.classes is None:
            chosen = builder.op("Greater", scores, builder.constant(0.5, np.float32))
            label = output(
                builder.op("Cast", chosen, to=code_of(np.int64)), "label", np.dtype(np.int64), len(head.bias)
            )
        else:
            best = builder.op("ArgMax", scores, axis=1, keepdims=0)
            label = output(builder.op("Gather", builder.constant(head.classes), best), "label", head.classes.dtype)
        return self._finished(builder, [label, output(scores, "probabilities", head.bias.dtype, len(head.bias))])

    def _builder(self) -> GraphBuilder:
        return GraphBuilder(self._model.opsets, Names(self._model.graph))

    def _finished(self, builder: GraphBuilder, outputs: list[ValueInfo]) -> Model:
        graph = self._model.graph
        nodes, initializers = (*graph.nodes, *builder.nodes), {**graph.initializers, **builder.initializers}
        return replace(
            self._model, graph=replace(graph, nodes=nodes, outputs=tuple(outputs), initializers=initializers)
        )

    def _pool(self, builder: GraphBuilder) -> str:
        """Written with operators that mean the same in every opset."""

        def reshaped(value: str, *sizes: int) -> str:
            return builder.op("Reshape", value, builder.constant(sizes, np.int64))

        value = builder.op("Cast", self._value, to=code_of(np.float32))
        if self._rank == 2:
            return value
        is_last = self._axis == self._rank - 1
        if self._rank > 3:
            value = reshaped(value, 0, -1, self.width) if is_last else reshaped(value, 0, self.width, -1)
        if self._mask:
            tokens = value if is_last else builder.op("Transpose", value, perm=[0, 2, 1])
            counted = builder.op("Cast", self._mask, to=code_of(np.float32))
            # Hardmax marks the first token that is not padding, on whichever side that is.
            counted = builder.op("Hardmax", counted) if self._pooling == "first" else counted
            line = reshaped(counted, 0, 1, -1)
            count = builder.op("MatMul", line, reshaped(counted, 0, -1, 1))
            count = builder.op("Max", count, builder.constant(1, np.float32))
            return builder.op("Flatten", builder.op("Div", builder.op("MatMul", line, tokens), count))
        if self._pooling == "first":
            return builder.op("Gather", value, builder.constant(0, np.int64), axis=1 if is_last else 2)
        channels = builder.op("Transpose", value, perm=[0, 2, 1]) if is_last else value
        return builder.op("Flatten", builder.op("GlobalAveragePool", channels))


def _completed(sizes: Sizes, declared: tuple[int | str | None, ...] | None) -> Sizes:
    """With what the model declares, where inference knows less."""
    stated = tuple(size if isinstance(size, int) and size > 0 else None for size in declared or ())
    return (
        tuple(size or other for size, other in zip(sizes, stated, strict=True))
        if len(sizes) == len(stated)
        else sizes or stated
    )


def _feature_axis(sizes: Sizes) -> int:
    """Tokens have their features last, and images first, unless the sizes show otherwise."""
    last = len(sizes) - 1
    if len(sizes) < 3 or (sizes[1] is None) != (sizes[last] is None):
        return 1 if len(sizes) > 2 and sizes[1] else last
    if len(sizes) == 3:
        return last
    return last if sizes[1] == sizes[2] != sizes[last] and sizes[last] != 1 else 1

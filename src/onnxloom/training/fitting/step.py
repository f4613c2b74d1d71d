"""One step of training as one graph: forward, loss, penalty, gradient and update."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxloom.gradients.sweep import differentiate
from onnxloom.graph.builder import GraphBuilder, Names
from onnxloom.graph.element_types import code_of
from onnxloom.graph.model import Model, ValueInfo
from onnxloom.training.data.rows import Rows
from onnxloom.training.fitting.optimizers import SLOTS, update
from onnxloom.training.loss.arithmetic import OPSETS, Arithmetic, builder_beside
from onnxloom.training.loss.objective import Objective
from onnxloom.training.settings import Settings
from onnxloom.values import DType, Tensor, TensorType


def step_model(
    objective: Objective, settings: Settings, examples: Rows, batch: int, n_scalars: int, scales: Mapping[str, Tensor]
) -> Model:
    """Takes the state, a batch of `examples` and the optimizer's scalars; gives the new state and the step's figures.

    The state is each weight followed by its slots. The figures are the loss alone, or with an automatic rate the loss
    and the gradient's norm; the last scalar is then the limit on that norm.
    """
    forward = objective.training_model(examples, batch)
    parameters, figures = list(objective.parameters.values()), forward.graph.outputs[0]
    trained = [parameter.info for parameter in parameters if not parameter.is_statistic]
    backward = differentiate(forward, [info.name for info in trained], [figures.name])
    graph, n_forward = backward.graph, len(forward.graph.outputs)
    statistics, gradients = iter(graph.output_names[1:n_forward]), list(graph.output_names[n_forward:])
    builder = builder_beside(graph)
    builder.initializers[graph.inputs[-1].name] = np.ones((), objective.dtype)
    scalars = [ValueInfo(builder.names.fresh("scalar"), TensorType(objective.dtype, ())) for _ in range(n_scalars)]
    if settings.has_automatic_rate:
        calc = Arithmetic(builder, objective.dtype)
        gradients, norm = _clipped(calc, gradients, [_dtype_of(info) for info in trained], scalars[-1].name)
        pair = (calc("Reshape", name, calc.integers([1])) for name in (figures.name, norm))
        figures = ValueInfo(calc("Concat", *pair, axis=0), TensorType(objective.dtype, (2,)))
    old: list[ValueInfo] = []
    new: list[ValueInfo] = []
    for name, parameter in objective.parameters.items():
        info = parameter.info
        calc = Arithmetic(builder, _dtype_of(info))
        slots = [replace(info, name=builder.names.fresh(slot)) for slot in SLOTS[settings.optimizer]]
        if parameter.is_statistic:
            results = [
                calc("Cast", next(statistics), to=code_of(calc.dtype)),
                *(calc("Identity", s.name) for s in slots),
            ]
        else:
            factors = [calc.cast(scalar.name, objective.dtype) for scalar in scalars]
            if name in scales:
                # Adam divides by the gradient's size, which already undoes one factor of the column's.
                factors[0] = calc(
                    "Mul", factors[0], scales[name] ** (1 if settings.optimizer.startswith("adam") else 2)
                )
            gradient = gradients.pop(0)
            results = update(calc, settings, info.name, gradient, [s.name for s in slots], factors, parameter.is_bias)
        for projection in parameter.projections:
            results[0] = projection(calc, results[0])
        old += [info, *slots]
        new += [replace(info, name=name) for name in results]
    step = replace(
        graph,
        nodes=(*graph.nodes, *builder.nodes),
        inputs=(*old, *forward.graph.inputs[len(parameters) :], *scalars),
        outputs=(*new, figures),
        initializers={**graph.initializers, **builder.initializers},
        name="training step",
    )
    return replace(backward, graph=step)


def _clipped(calc: Arithmetic, gradients: Sequence[str], dtypes: Sequence[DType], limit: str) -> tuple[list[str], str]:
    """The gradients, scaled down together to a norm of at most `limit`, and the norm that they had."""
    pairs = list(zip(gradients, dtypes, strict=True))
    squares = (calc.cast(calc("ReduceSumSquare", gradient, keepdims=0), dtype) for gradient, dtype in pairs)
    norm = calc("Sqrt", calc("Sum", *squares))
    share = calc("Div", limit, calc("Max", norm, limit))
    return [calc("Mul", g, Arithmetic(calc.builder, dtype).cast(share, calc.dtype)) for g, dtype in pairs], norm


def _dtype_of(info: ValueInfo) -> DType:
    assert isinstance(info.type, TensorType) and info.type.dtype is not None
    return info.type.dtype


def scanned(step: Model) -> Model:
    """`step` in a Scan, so that many steps are one call. What is not state gains a first axis that counts them."""
    body, n_states = step.graph, len(step.graph.outputs) - 1
    builder = GraphBuilder(OPSETS, Names(body))

    def outer(info: ValueInfo, position: int, name: str) -> ValueInfo:
        assert isinstance(info.type, TensorType) and info.type.shape is not None
        return ValueInfo(
            name, info.type if position < n_states else replace(info.type, shape=("steps", *info.type.shape))
        )

    inputs = [outer(info, position, builder.names.fresh(info.name)) for position, info in enumerate(body.inputs)]
    names = (info.name for info in inputs)
    results = builder.multi_op("Scan", n_states + 1, *names, body=body, num_scan_inputs=len(inputs) - n_states)
    outputs = [outer(info, position, results[position]) for position, info in enumerate(body.outputs)]
    return replace(step, graph=builder.graph(inputs, outputs, "training steps"))

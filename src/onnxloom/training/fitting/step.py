"""One step of training as one graph: forward, loss, penalty, gradient and update."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxloom.gradients.sweep import differentiate
from onnxloom.graph.builder import GraphBuilder, Names
from onnxloom.graph.element_types import code_of
from onnxloom.graph.model import Graph, Model, ValueInfo
from onnxloom.graph.order import ordered
from onnxloom.passes.prune import prune
from onnxloom.training.fitting.optimizers import SLOTS, Controls, update
from onnxloom.training.fitting.sparse import Gradient, by_rows, in_order
from onnxloom.training.fitting.tiles import with_checked_tiles
from onnxloom.training.loss.arithmetic import OPSETS, Arithmetic, builder_beside
from onnxloom.training.loss.objective import Objective, Parameter
from onnxloom.training.loss.sizes import Signature
from onnxloom.training.settings import Settings
from onnxloom.values import DType, Tensor, TensorType


def step_model(
    objective: Objective,
    settings: Settings,
    signature: Signature,
    n_scalars: int,
    scales: Mapping[str, Tensor],
    *,
    in_place: bool,
    has_tiles: bool,
) -> Model:
    """Takes the state, a batch of examples and the optimizer's scalars; gives the new state and the step's figures.

    The state is each weight followed by its slots. The figures are the loss and, with an automatic rate or
    `in_place`, the gradient's norm. With an automatic rate, the last scalar is the limit on that norm.
    A step `in_place` has no old state to go back to, so it changes nothing unless its figures are finite.
    """
    forward = objective.training_model(signature)
    trained = [parameter for parameter in objective.parameters.values() if not parameter.is_statistic]
    wrt = [parameter.info.name for parameter in trained]
    backward = differentiate(forward, wrt, forward.graph.output_names[:1], for_compiler=settings.device == "cpu")
    graph = (with_checked_tiles(backward) if has_tiles else backward).graph
    figures, n_forward = graph.outputs[0], len(forward.graph.outputs)
    statistics = iter(graph.output_names[1:n_forward])
    builder = builder_beside(graph)
    builder.initializers[graph.inputs[-1].name] = np.ones((), objective.dtype)
    scalars = [ValueInfo(builder.names.fresh("scalar"), TensorType(objective.dtype, ())) for _ in range(n_scalars)]
    calcs = [Arithmetic(builder, _dtype_of(parameter.info)) for parameter in trained]
    gradients = [
        _gradient(calc, graph, name, parameter, in_place=in_place)
        for calc, name, parameter in zip(calcs, graph.output_names[n_forward:], trained, strict=True)
    ]
    calc = Arithmetic(builder, objective.dtype)
    share = is_sound = None
    if settings.has_automatic_rate or in_place:
        norm = _norm(calc, gradients, calcs)
        if settings.has_automatic_rate:
            # The gradients are scaled down together, to a norm of at most the limit.
            share = calc("Div", scalars[-1].name, calc("Max", norm, scalars[-1].name))
        if in_place:
            largest = calc("Add", calc("Abs", figures.name), calc("Mul", norm, scalars[0].name))
            is_sound = calc("Less", largest, np.inf)
            norm = calc("Where", is_sound, norm, np.nan)
        pair = (calc("Reshape", name, calc.integers([1])) for name in (figures.name, norm))
        figures = ValueInfo(calc("Concat", *pair, axis=0), TensorType(objective.dtype, (2,)))

    old: list[ValueInfo] = []
    new: list[ValueInfo] = []
    for name, parameter in objective.parameters.items():
        info = parameter.info
        calc = Arithmetic(builder, _dtype_of(info))
        slots = [builder.names.fresh(slot) for slot in SLOTS[settings.optimizer]]
        if parameter.is_statistic:
            results = [calc("Cast", next(statistics), to=code_of(calc.dtype)), *(calc("Identity", s) for s in slots)]
        else:
            keep = scalars[1].name if settings.optimizer == "adamw" and not parameter.is_bias else None
            size = calc.cast(scalars[0].name, objective.dtype)
            if name in scales:
                # Adam divides by the gradient's size, which already undoes one factor of the column's.
                size = calc("Mul", size, scales[name] ** (1 if settings.optimizer.startswith("adam") else 2))
            keep, own_share = (own and calc.cast(own, objective.dtype) for own in (keep, share))
            controls = Controls(size, keep, own_share, is_sound)
            results = update(calc, settings, info.name, gradients.pop(0), slots, controls)
        for projection in parameter.projections:
            results[0] = projection(calc, results[0])
        if is_sound and (parameter.is_statistic or parameter.projections):
            results[0] = calc("Where", is_sound, results[0], info.name)
        old += [info, *(replace(info, name=slot) for slot in slots)]
        new += [replace(info, name=name) for name in results]
    step = replace(
        graph,
        # In place, updates wait for the norm. Each of its terms then comes at once, while its gradient is in cache.
        nodes=(*builder.nodes, *graph.nodes) if in_place else (*graph.nodes, *builder.nodes),
        inputs=(*old, *signature, *scalars),
        outputs=(*new, figures),
        initializers={**graph.initializers, **builder.initializers},
        name="training step",
    )
    return replace(backward, graph=prune(ordered(step)))


def _gradient(calc: Arithmetic, graph: Graph, name: str, parameter: Parameter, *, in_place: bool) -> Gradient:
    shape, row = parameter.original.shape, parameter.padding_row
    gradient = by_rows(calc, graph, name, shape) if in_place else in_order(calc, name, shape)
    return gradient if row is None else gradient.without_row(calc, row, shape[1])


def _norm(calc: Arithmetic, gradients: Sequence[Gradient], calcs: Sequence[Arithmetic]) -> str:
    pairs = zip(gradients, calcs, strict=True)
    squares = (calc.cast(calc("ReduceSumSquare", gradient.values, keepdims=0), own.dtype) for gradient, own in pairs)
    return calc("Sqrt", calc("Sum", *squares))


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

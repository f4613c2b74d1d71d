"""One step of training as one graph: forward, loss, penalty, gradient and update."""

from dataclasses import replace

import numpy as np

from onnxloom.gradients.sweep import differentiate
from onnxloom.graph.builder import GraphBuilder, Names
from onnxloom.graph.model import Model, ValueInfo
from onnxloom.training.data.rows import Rows
from onnxloom.training.fitting.optimizers import SLOTS, update
from onnxloom.training.loss.arithmetic import OPSETS, Arithmetic, builder_beside
from onnxloom.training.loss.objective import Objective
from onnxloom.training.settings import Settings
from onnxloom.values import DType, TensorType


def step_model(objective: Objective, settings: Settings, examples: Rows, batch: int, n_scalars: int) -> Model:
    """Takes the state, a batch of `examples` and the optimizer's scalars; gives the new state and the loss.

    The state is each weight followed by its slots.
    """
    forward = objective.model(examples, batch, penalised=True)
    parameters, loss = list(objective.parameters.values()), forward.graph.outputs[0]
    backward = differentiate(forward, [parameter.info.name for parameter in parameters], [loss.name])
    graph = backward.graph
    builder = builder_beside(graph)
    builder.initializers[graph.inputs[-1].name] = np.ones((), objective.dtype)
    scalars = [ValueInfo(builder.names.fresh("scalar"), TensorType(objective.dtype, ())) for _ in range(n_scalars)]
    old: list[ValueInfo] = []
    new: list[ValueInfo] = []
    for parameter, gradient in zip(parameters, graph.output_names[1:], strict=True):
        info = parameter.info
        calc = Arithmetic(builder, _dtype_of(info))
        slots = [replace(info, name=builder.names.fresh(slot)) for slot in SLOTS[settings.optimizer]]
        factors = [calc.cast(scalar.name, objective.dtype) for scalar in scalars]
        results = update(calc, settings, info.name, gradient, [s.name for s in slots], factors, parameter.is_bias)
        for projection in parameter.projections:
            results[0] = projection(calc, results[0])
        old += [info, *slots]
        new += [replace(info, name=name) for name in results]
    step = replace(
        graph,
        nodes=(*graph.nodes, *builder.nodes),
        inputs=(*old, *forward.graph.inputs[len(parameters) :], *scalars),
        outputs=(*new, loss),
        initializers={**graph.initializers, **builder.initializers},
        name="training step",
    )
    return replace(backward, graph=step)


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

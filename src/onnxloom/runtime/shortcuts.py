"""The least that must run for feeds with the shapes, strides and dtypes of some that have run before.

One row takes microseconds, so each check that such feeds make needless is left out. A shortcut gives up by raising
OnnxLoomError, and the full path then gives the answer or words the error.
"""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from onnxloom.compiler.launch import Launch
from onnxloom.compiler.native.strings import are_all_text
from onnxloom.compiler.region import Region
from onnxloom.errors import OnnxLoomError
from onnxloom.graph.model import ML
from onnxloom.kernels.registry import as_results
from onnxloom.runtime.blas import WITHOUT_ARITHMETIC, available_cores, blas_limit
from onnxloom.runtime.compiler import LOOK_UP, CompiledPlan
from onnxloom.runtime.plan import DISCARD, Step
from onnxloom.runtime.results import owned
from onnxloom.values import STRING, Tensor, Value

Shortcut: TypeAlias = Callable[..., list[Value]]


def make_shortcut(compiled: CompiledPlan, inputs: Sequence[Value], threads: int) -> Shortcut:
    if not any(x.dtype == STRING for x in inputs) and (launch := _single_launch(compiled, inputs)):
        return launch
    run = _all_steps(compiled, inputs)
    on_host = [node for node, region in zip(compiled.built_in, compiled.regions, strict=True) if region is None]
    if all(node and node.op_type in WITHOUT_ARITHMETIC for node in on_host):
        return run
    run = np.errstate(all="ignore")(run)
    return blas_limit(threads)(run) if threads < available_cores() else run


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Value]], Sequence[Value]]:
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _single_launch(compiled: CompiledPlan, inputs: Sequence[Value]) -> Shortcut | None:
    plan, (region, *others) = compiled.plan, compiled.regions or [None]
    if region is None or others or not _are_fresh(compiled):
        return None
    taken = [plan.input_names.index(name) for name in region.input_names]
    given = [plan.steps[0].outputs.index(slot) for slot in plan.outputs]
    take, give = _picker(taken), _picker(given)
    launch = region.launch_for(take(inputs))
    if taken == list(range(len(inputs))) and given == list(range(len(region.output_names))):
        return launch
    return lambda *arrays: list(give(launch(*take(arrays))))


def _are_fresh(compiled: CompiledPlan) -> bool:
    """Whether the outputs are sure to share memory with nothing."""
    plan, memory = compiled.plan, dict[int, int]()
    for step, region, node in zip(plan.steps, compiled.regions, compiled.built_in, strict=True):
        if region or step.label == LOOK_UP or (node and node.is_op("ZipMap", domain=ML)):
            memory.update((slot, slot) for slot in step.outputs)
        elif node and node.is_op("Flatten", "Reshape", "Squeeze", "Unsqueeze") and step.inputs[0] in memory:
            memory[step.outputs[0]] = memory[step.inputs[0]]
    return len({memory[slot] for slot in plan.outputs if slot in memory}) == len(plan.outputs)


def _all_steps(compiled: CompiledPlan, inputs: Sequence[Value]) -> Shortcut:
    plan, fed = compiled.plan, dict(enumerate(inputs, DISCARD + 1))
    texts = [position for position, x in enumerate(inputs) if x.dtype == STRING]
    singles, batches = ([p for p in texts if (inputs[p].size == 1) == single] for single in (True, False))
    steps = [
        (
            step.kernel if region is None else _launcher(region, step, fed),
            _picker(step.inputs),
            step.outputs,
            region is not None,
            step.released,
        )
        for step, region in zip(plan.steps, compiled.regions, strict=True)
    ]
    slots, outputs, fresh, ndarray = plan.slots, _picker(plan.outputs), _are_fresh(compiled), np.ndarray

    def run(*given: Value) -> list[Value]:
        for position in singles:
            if type(given[position].item()) is not str:
                raise OnnxLoomError("An element is not text.")
        for position in batches:
            if not are_all_text(given[position]):
                raise OnnxLoomError("An element is not text.")
        values = [None, None, *given, *slots]
        try:
            for kernel, arguments, targets, is_region, released in steps:
                result = kernel(*arguments(values))
                if not is_region and type(result) in (ndarray, list) and len(targets) == 1:
                    values[targets[0]] = result
                else:
                    results = result if is_region else as_results(result)
                    for position, slot in enumerate(targets):
                        values[slot] = results[position]
                for slot in released:
                    values[slot] = None
        except Exception as error:
            raise OnnxLoomError("A step failed.") from error
        return list(outputs(values)) if fresh else owned(list(outputs(values)), given)

    return run


def _launcher(region: Region, step: Step, fed: Mapping[int, Value]) -> Launch:
    """The region's launch, found by looking only at the inputs that other steps made."""
    if all(slot in fed for slot in step.inputs):
        return region.launch_for([fed[slot] for slot in step.inputs])
    made = _picker([position for position, slot in enumerate(step.inputs) if slot not in fed])
    seen: list[Any] = [(None, None)]

    def run(*arrays: Value) -> list[Tensor]:
        key = [(x.shape, x.strides, x.dtype) for x in made(arrays)]
        last_key, launch = seen[0]
        if key != last_key:
            seen[0] = key, (launch := region.launch_for(arrays))
        return launch(*arrays)

    return run

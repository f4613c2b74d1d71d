"""From a model to the model of its gradients."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import onnx

from onnxloom.composites.facts import Facts
from onnxloom.composites.tape import Tape
from onnxloom.composites.values import Var, zeros_like
from onnxloom.errors import GradientError, listed, quoted
from onnxloom.gradients.backward import no_gradient, pull_back
from onnxloom.gradients.paths import carriers, is_mask, numbers_read, upstream
from onnxloom.gradients.upgrade import raised_model
from onnxloom.graph.builder import Names
from onnxloom.graph.load import ModelSource
from onnxloom.graph.model import Graph, Model, Node, ValueInfo
from onnxloom.graph.rewrite import rename, with_unique_names
from onnxloom.graph.save import to_proto
from onnxloom.opset.prepare import prepare_model
from onnxloom.values import TensorType, dtype_name


def gradient(model: ModelSource, wrt: Sequence[str] | str, of: Sequence[str] | str | None = None) -> onnx.ModelProto:
    """A standard ONNX model that computes `model`, and the gradients of `of` with respect to `wrt`.

    `wrt` names inputs or initializers. `of` names any values of the main graph, by default its float outputs.
    The result takes the model's inputs, then `<name>_grad` for each name in `of`. It gives the model's outputs,
    then `<name>_grad` for each name in `wrt`. A name that an input or output has already gets a number appended.
    """
    # The expansion of Gradient nodes is built on this module.
    from onnxloom.gradients.operator import expand_gradient_nodes

    prepared = expand_gradient_nodes(prepare_model(model))
    return to_proto(differentiate(prepared, _as_names(wrt, "wrt"), None if of is None else _as_names(of, "of")))


def _as_names(names: Sequence[str] | str, role: str) -> list[str]:
    items = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not items or not all(isinstance(item, str) for item in items):
        raise GradientError(f"{role} must be a list of one or more names, not {quoted(names)}.")
    return items


def differentiate(model: Model, wrt: Sequence[str], of: Sequence[str] | None, *, for_compiler: bool = False) -> Model:
    """`gradient` for a prepared model. The result `for_compiler` may hold private operators."""
    model = raised_model(model)
    wanted_names = {f"{name}_grad" for name in (*wrt, *(of or model.graph.output_names))}
    graph = _without_names(with_unique_names(model.graph), wanted_names.difference(wrt, of or ()))
    tape = tape_of(graph, model.opsets[""], wrt, for_compiler=for_compiler)
    if of is None:
        of = [output.name for output in tape.vars(dict.fromkeys(graph.output_names)) if _can_vary(output)]
    _check_names(graph, tape, wrt, of)
    inputs = [_gradient_info(graph, tape, name) for name in of]
    outputs = [_gradient_info(graph, tape, name) for name in wrt]
    for name, info in zip(of, inputs, strict=True):
        tape.facts.share_shape(info.name, name)
    seeds = list(zip(tape.vars(of), tape.vars(info.name for info in inputs), strict=True))
    piecewise = not upstream(graph.nodes, of).isdisjoint((*graph.input_names, *wrt))
    for value, info in zip(gradients_on(tape, seeds, tape.vars(wrt), allow_masks=piecewise), outputs, strict=True):
        tape.alias(value, info.name)
    result = tape.finish(replace(graph, inputs=(*graph.inputs, *inputs), outputs=(*graph.outputs, *outputs)))
    return replace(model, graph=replace(result, initializers={**graph.initializers, **result.initializers}))


def tape_of(graph: Graph, opset: int, variables: Iterable[str] = (), *, for_compiler: bool = False) -> Tape:
    """A tape that holds the nodes of `graph`, in which no name is used twice."""
    tape = Tape(opset, Names(graph), Facts(graph, variables), is_for_compiler=for_compiler)
    tape.nodes += graph.nodes
    return tape


def gradients_on(
    tape: Tape, seeds: Sequence[tuple[Var, Var]], wrt: Sequence[Var], *, allow_masks: bool = True
) -> list[Var]:
    """`pull_back`, with zeros for the variables that do not matter and an error for those cut off by a decision.

    A mask only picks among the pieces of a function, as in the gradient of Relu, whose own slope is truly zero.
    """
    barriers = _barriers(tape, [value.name for value, _ in seeds])
    gradients = pull_back(tape, seeds, wrt)
    for value, found in zip(wrt, gradients, strict=True):
        if found is None and (node := barriers.get(value.name)) and not (allow_masks and is_mask(node)):
            raise no_gradient(node, f"its result is discrete, and {quoted(value.name)} has an effect in no other way")
    return [found or zeros_like(value) for value, found in zip(wrt, gradients, strict=True)]


def _barriers(tape: Tape, of: Sequence[str]) -> dict[str, Node | None]:
    """The values that affect `of`, each with the first node on its way there that passes no gradient."""
    barriers: dict[str, Node | None] = dict.fromkeys(of)
    for node in reversed(tape.nodes):
        if used := [name for name in node.outputs if name in barriers]:
            passing = set(carriers(node)) if any(value.is_real for value in tape.vars(used)) else set()
            later = next(filter(None, map(barriers.get, used)), None)
            for name in numbers_read(node):
                barriers[name] = (later if name in passing else node) or barriers.get(name)
    return barriers


def _without_names(graph: Graph, reserved: set[str]) -> Graph:
    """`graph` with its inner values out of the way of `reserved`."""
    clashing = {name for inner in graph.walk() for name in inner.local_names & reserved}
    clashing -= {*graph.input_names, *graph.output_names, *graph.initializers}
    names = Names(graph)
    return rename(graph, lambda name: names.fresh(f"{name}_inner") if name in clashing else name) if clashing else graph


def _can_vary(value: Var) -> bool:
    return value.is_real and value.tape.facts.holds_tensors(value.name)


def _check_names(graph: Graph, tape: Tape, wrt: Sequence[str], of: Sequence[str]) -> None:
    sources = dict.fromkeys((*graph.input_names, *graph.initializers))
    if unknown := [name for name in wrt if name not in sources]:
        raise GradientError(f"The model has no input or initializer {listed(unknown)}. It has {listed(sources)}.")
    if unknown := [name for name in of if name not in graph.local_names]:
        raise GradientError(f"The model has no value {listed(unknown)}. Its outputs are {listed(graph.output_names)}.")
    if not of:
        raise GradientError("The model has no output of floats. Name the values to differentiate with `of`.")
    if repeated := [name for names in (wrt, of) for name, count in Counter(names).items() if count > 1]:
        raise GradientError(f"{listed(repeated)} is named more than once.")
    for value in tape.vars((*wrt, *of)):
        if not _can_vary(value):
            held = dtype_name(value.dtype) if tape.facts.holds_tensors(value.name) else "maps or an optional"
            node = graph.producers.get(value.name)
            source = f" It comes from the {node}, which reads {listed(node.reads) or 'nothing'}." if node else ""
            raise GradientError(f"{quoted(value.name)} holds {held}, and only float tensors have gradients.{source}")


def _gradient_info(graph: Graph, tape: Tape, name: str) -> ValueInfo:
    """An input or output for the gradient of `name`. Only sizes that the model's inputs name keep a name."""
    value_type = graph.declared_types.get(name) if name in graph.input_names else tape.facts.loose_type(name)
    if name not in graph.input_names and isinstance(value_type, TensorType) and value_type.shape:
        named = {size for info in graph.inputs if isinstance(info.type, TensorType) for size in info.type.shape or ()}
        pairs = zip(map(str, tape.var(name).shape), value_type.shape, strict=True)
        value_type = replace(value_type, shape=tuple(text if text in named else size for text, size in pairs))
    return ValueInfo(tape.names.fresh(f"{name}_grad"), value_type)

"""The types that a file declares for outputs and intermediates: checked against inference, and written from it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from onnxloom.dims import Dim, ShapeConstraint, Size, substitute, symbols_of
from onnxloom.errors import quoted
from onnxloom.graph.model import Graph, Node, ValueInfo
from onnxloom.shapes.inference import GraphShapes
from onnxloom.shapes.result import OnnxKind, ShapeResult
from onnxloom.shapes.scope import ShapeNote
from onnxloom.values import TensorType

# Past the corners where a window does not fit. One is a prime, and others have many factors.
_TRIAL_SIZES = (1024, 4099, 6720, 16000)


def conflicts(shapes: GraphShapes) -> Iterator[ShapeNote]:
    """A note for each declared type that is shown to be wrong for some input that the model accepts."""
    for graph in shapes.graph.walk():
        results = shapes if graph is shapes.graph else shapes.of(graph)
        for info in (*graph.outputs, *graph.value_info):
            declared, inferred = ShapeResult.from_type(info.type), results.get(info.name)
            if inferred and not _agree(declared, inferred, shapes):
                yield ShapeNote(
                    "conflict", f"The file declares {quoted(info.name)} as {declared}, but it is {inferred}."
                )


def _agree(declared: ShapeResult, inferred: ShapeResult, shapes: GraphShapes) -> bool:
    if declared.kind is OnnxKind.OPTIONAL and inferred.kind is not OnnxKind.OPTIONAL:
        declared = declared.element or ShapeResult()
    if not declared.without_shape().is_compatible(inferred.without_shape()):
        return False
    if declared.shape is None or inferred.shape is None:
        return True
    chosen = set(shapes.input_symbols)

    def same(claimed: Size, size: Size) -> bool:
        if not symbols_of(claimed, size) <= chosen:
            return True
        equal = ShapeConstraint("equal", (claimed, size))
        if isinstance(claimed, int) and isinstance(size, Dim):
            # A formula with a division or a maximum may well have one value on all the sizes that the model accepts.
            is_polynomial = all(atom.name for atoms, _ in size.terms for atom in atoms)
            return not is_polynomial and not any(equal.holds(sizes) is False for sizes in _accepted_sizes(shapes))
        return equal.holds(shapes.solver.bindings) is not False

    return declared.rank == inferred.rank and all(map(same, declared.shape, inferred.shape))


def _accepted_sizes(shapes: GraphShapes) -> Iterator[dict[str, Size]]:
    """Some values of the inputs' symbols that break no known constraint."""
    solver = shapes.solver
    free = [name for name in shapes.input_symbols if name not in solver.bindings]
    allowed = {name: sorted(solver.allowed(name) or _TRIAL_SIZES) for name in free}
    for turn in range(len(_TRIAL_SIZES)):
        sizes: dict[str, Size] = {name: values[turn % len(values)] for name, values in allowed.items()}
        with suppress(ValueError, ArithmeticError):
            sizes |= {name: substitute(size, sizes) for name, size in solver.bindings.items()}
        if all(constraint.holds(sizes) is not False for constraint in solver.constraints):
            yield sizes


def annotated(original: Graph, shapes: GraphShapes) -> Graph:
    """`original`, the graph of `shapes` before its functions were inlined, declaring what was inferred."""

    def annotate(graph: Graph, inferred: Graph, results: Mapping[str, ShapeResult]) -> Graph:
        infos = {info.name: info for info in graph.value_info}
        for name in graph.producers.keys() - {*graph.output_names, *infos}:
            infos[name] = ValueInfo(name)
        order = {name: index for index, name in enumerate(graph.producers)}
        typed = (_typed(infos[name], results) for name in sorted(infos, key=lambda name: order.get(name, -1)))
        nodes = tuple(annotate_bodies(node, inferred) for node in graph.nodes)
        return replace(graph, nodes=nodes, value_info=tuple(info for info in typed if info.type))

    def annotate_bodies(node: Node, inferred: Graph) -> Node:
        twin = inferred.producers.get(next(filter(None, node.outputs), ""))
        if twin is None or twin.op_type != node.op_type or twin.attributes.keys() != node.attributes.keys():
            return node
        bodies = {
            name: replace(attribute, value=annotate(attribute.value, body, shapes.of(body)))
            for name, attribute in node.attributes.items()
            if isinstance(body := twin.attributes[name].value, Graph)
        }
        return replace(node, attributes={**node.attributes, **bodies}) if bodies else node

    return replace(
        annotate(original, shapes.graph, shapes),
        inputs=tuple(_typed(info, shapes) if isinstance(info.type, TensorType) else info for info in original.inputs),
        outputs=tuple(_typed(info, shapes) for info in original.outputs),
    )


def _typed(info: ValueInfo, results: Mapping[str, ShapeResult]) -> ValueInfo:
    """What inference does not know stays as it was declared."""
    result = results.get(info.name)
    new, old = result.to_type() if result and result.dtype is not None else None, info.type
    if new is None or (old is not None and type(old) is not type(new)):
        return info
    if isinstance(new, TensorType) and isinstance(old, TensorType):
        new = replace(old, dtype=new.dtype, shape=old.shape if new.shape is None else new.shape)
    return replace(info, type=new)

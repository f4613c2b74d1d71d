"""How many values the bodies of control-flow operators take and give."""

from dataclasses import replace

from onnxloom.graph.model import Graph, Node
from onnxloom.graph.rewrite import map_subgraphs
from onnxloom.opset.schemas import attribute_value


def without_listed_constants(graph: Graph) -> Graph:
    """Up to IR version 3 a body had to list its initializers among its inputs, although its node feeds it none."""

    def unlisted(body: Graph) -> Graph:
        inputs = tuple(info for info in body.inputs if info.name not in body.initializers)
        return without_listed_constants(replace(body, inputs=inputs))

    return replace(graph, nodes=tuple(map_subgraphs(node, unlisted) for node in graph.nodes))


def check_subgraphs(node: Node) -> None:
    """Raises ValueError if a body does not fit the node that holds it."""
    takes, gives = len(node.inputs), len(node.outputs)
    if node.is_op("If"):
        takes = 0
    elif node.is_op("Loop"):
        takes, gives = max(takes, 2), gives + 1
        if len(node.outputs) < takes - 2:
            raise ValueError(f"it carries {takes - 2} values and has {len(node.outputs)} outputs")
    elif node.is_op("Scan"):
        takes -= node.version < 9
        scanned = attribute_value(node, "num_scan_inputs")
        if not 1 <= scanned <= takes or gives < takes - scanned:
            raise ValueError(f"num_scan_inputs is {scanned}, with {takes} inputs and {gives} outputs")
    elif not node.is_op("SequenceMap"):
        return
    for body in node.subgraphs:
        if (len(body.inputs), len(body.outputs)) != (takes, gives):
            raise ValueError(
                f"its subgraph must take {takes} values and give {gives}, "
                f"but takes {len(body.inputs)} and gives {len(body.outputs)}"
            )

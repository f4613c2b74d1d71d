"""Makes a Tokenizer hand numbers to its TfIdfVectorizer, which native code can count."""

from dataclasses import replace

from onnxloom.graph.builder import Names, make_attribute
from onnxloom.graph.model import MICROSOFT, PRIVATE, Graph, Node
from onnxloom.opset.schemas import attribute_value
from onnxloom.passes.purity import OwnOperators


def number_tokens(graph: Graph, own_operators: OwnOperators) -> Graph:
    """Tokenizers that nothing reads any more are left for pruning."""
    if not any(node.is_op("TfIdfVectorizer") for node in graph.nodes):
        return graph
    built_in = (node for node in graph.nodes if (node.domain, node.op_type) not in own_operators)
    makers, names, nodes = {name: node for node in built_in for name in node.outputs}, Names(graph), list[Node]()
    for node in graph.nodes:
        tokenizer = _tokenizer_behind(node, makers)
        nodes += [node] if tokenizer is None else _numbered(tokenizer, node, names.fresh("token_numbers"))
    return replace(graph, nodes=tuple(nodes))


def _tokenizer_behind(node: Node, makers: dict[str, Node]) -> Node | None:
    if not (node.is_op("TfIdfVectorizer") and node.outputs[0] in makers and attribute_value(node, "pool_strings")):
        return None
    flatten = makers.get(node.inputs[0])
    if flatten is None or not flatten.is_op("Flatten") or attribute_value(flatten, "axis") != 1:
        return None
    tokenizer = makers.get(flatten.inputs[0])
    return tokenizer if tokenizer and tokenizer.is_op("Tokenizer", domain=MICROSOFT) else None


def _numbered(tokenizer: Node, counter: Node, numbers: str) -> list[Node]:
    kept = dict(counter.attributes)
    pool, words = kept.pop("pool_strings").value, dict[str, int]()
    kept["pool_int64s"] = make_attribute([words.setdefault(word, len(words)) for word in pool])
    options = {**tokenizer.attributes, "words": make_attribute(list(words))}
    return [
        replace(tokenizer, op_type="TokenNumbers", domain=PRIVATE, version=1, outputs=(numbers,), attributes=options),
        replace(counter, inputs=(numbers,), attributes=kept),
    ]

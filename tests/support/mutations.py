"""Random damage to a model: to its bytes, or to one of its fields."""

import onnx
from onnx import AttributeProto

EXTREMES = (0, 1, -1, 2, -2, 3, 7, 64, -64, 2**31, 2**40, -(2**40), 2**63 - 1, -(2**63))
_ODD_FLOATS = (0.0, -1.0, 1e30, float("nan"), float("inf"))


def damaged(data, rng):
    """`data` cut short, or with a few bits flipped."""
    if rng.random() < 0.15:
        return data[: rng.randrange(len(data))]
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return bytes(data)


def mutated(model, rng):
    """A copy of `model` with one field changed."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    graphs = [model.graph]
    for graph in graphs:
        graphs += [a.g for node in graph.node for a in node.attribute if a.type == AttributeProto.GRAPH]
    nodes = [node for graph in (*graphs, *model.functions) for node in graph.node]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    tensors = [t for graph in graphs for t in graph.initializer] + [a.t for a in attributes if a.HasField("t")]
    infos = [info for graph in graphs for info in (*graph.input, *graph.output)]
    kinds = [(_node, nodes), (_attribute, attributes), (_attribute, attributes), (_tensor, tensors), (_info, infos)]
    change, parts = rng.choice([kind for kind in (*kinds, (_opset, model.opset_import)) if kind[1]])
    change(rng.choice(parts), rng, [name for node in nodes for name in (*node.input, *node.output)])
    return model


def _change_list(items, rng, values):
    way = rng.randrange(5) if items else 0
    if way == 0:
        items.append(rng.choice(values))
    elif way == 1:
        del items[rng.randrange(len(items))]
    elif way == 2:
        del items[:]
    else:
        items[rng.randrange(len(items))] = rng.choice(values)


def _node(node, rng, names):
    if node.attribute and rng.random() < 0.2:
        del node.attribute[rng.randrange(len(node.attribute))]
    else:
        _change_list(rng.choice([node.input, node.input, node.output]), rng, ["", *names])


def _attribute(attribute, rng, names):
    lists = {
        AttributeProto.INTS: (attribute.ints, EXTREMES),
        AttributeProto.FLOATS: (attribute.floats, _ODD_FLOATS),
        AttributeProto.STRINGS: (attribute.strings, (b"", b"(", b"\xff", b"LEAF")),
    }
    if rng.random() < 0.1:
        attribute.type = rng.choice(AttributeProto.AttributeType.values())
    elif attribute.type in lists:
        _change_list(lists[attribute.type][0], rng, lists[attribute.type][1])
    else:
        attribute.i, attribute.f, attribute.s = rng.choice(EXTREMES), rng.choice(_ODD_FLOATS), rng.choice((b"", b"("))


def _tensor(tensor, rng, names):
    way = rng.randrange(4)
    if way == 0:
        tensor.data_type = rng.randrange(30)
    elif way == 1:
        _change_list(tensor.dims, rng, (1, 1, *EXTREMES))
    elif tensor.data_type == onnx.TensorProto.INT64:
        values = onnx.numpy_helper.to_array(tensor).ravel().tolist()
        _change_list(values, rng, EXTREMES)
        tensor.CopyFrom(onnx.helper.make_tensor(tensor.name, tensor.data_type, [len(values)], values))
    else:
        tensor.dims.reverse()


def _info(info, rng, names):
    way, declared = rng.randrange(4), info.type.tensor_type
    if way == 0:
        info.name = rng.choice(["", *names])
    elif way == 1:
        declared.elem_type = rng.randrange(30)
    elif way == 2 and declared.shape.dim:
        rng.choice(declared.shape.dim).dim_value = rng.choice(EXTREMES)
    else:
        info.ClearField("type")


def _opset(entry, rng, names):
    entry.version = rng.choice((*range(30), *EXTREMES))

"""Decoders of two layers and a small vocabulary, one for each way in which exporters write a cache."""

import numpy as np
import onnx

from support.models import parse
from support.native import normal

VOCABULARY, CONTEXT, WINDOW = 23, 100, 6
_GROUPED = "com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1{}>"
_LENGTHS = """counts = ReduceSum<keepdims=0>(attention_mask, one) lasts = Sub(counts, one) last = Cast<to=6>(lasts)
    mask_shape = Shape(attention_mask) columns = Gather(mask_shape, unit) total = Cast<to=6>(columns)"""
_SPLIT = """qs@ = Reshape(q@, heads) qh@ = Transpose<perm=[0,2,1,3]>(qs@)
    ks@ = Reshape(k@, heads) kh@ = Transpose<perm=[0,2,1,3]>(ks@)
    vs@ = Reshape(v@, heads) vh@ = Transpose<perm=[0,2,1,3]>(vs@)"""
_MERGE = "at@ = Transpose<perm=[0,2,1,3]>(ah@) a@ = Reshape(at@, hidden)"
_CAUSAL_MASK = """before = Shape<start=2, end=3>(PAST_KEY) first = Squeeze(before) count = Shape<start=1>(input_ids)
    after = Add(before, count) end = Squeeze(after) rows = Range(first, end, unit) places = Range(zero, end, unit)
    row = Unsqueeze(rows, one) causal = LessOrEqual(places, row) flags = Cast<to=9>(attention_mask)
    wide = Unsqueeze(flags, middle) seen = And(causal, wide) bias = Where(seen, nothing, hiding)"""
# What comes before the layers, the heads that have keys, and a layer's attention.
_KINDS = {
    "concat": (
        _CAUSAL_MASK.replace("PAST_KEY", '"past_key_values.0.key"'),
        4,
        f"""{_SPLIT} KEYS = Concat<axis=-2>(PAST_KEYS, kh@) VALUES = Concat<axis=2>(PAST_VALUES, vh@)
        kt@ = Transpose<perm=[0,1,3,2]>(KEYS) s@ = MatMul(qh@, kt@) b@ = Add(s@, bias) p@ = Softmax(b@)
        ah@ = MatMul(p@, VALUES) {_MERGE}""",
    ),
    "attention": (
        "",
        2,
        """a@, KEYS, VALUES = Attention<is_causal=1, q_num_heads=4, kv_num_heads=2>
        (q@, k@, v@, "", PAST_KEYS, PAST_VALUES)""",
    ),
    "multi_head": (
        "",
        4,
        """a@, KEYS, VALUES = com.microsoft.MultiHeadAttention<num_heads=4, unidirectional=1>
        (q@, k@, v@, "", "", "", PAST_KEYS, PAST_VALUES)""",
    ),
    "grouped": (
        _LENGTHS,
        2,
        f"a@, KEYS, VALUES = {_GROUPED.format('')}(q@, k@, v@, PAST_KEYS, PAST_VALUES, last, total, cos, sin)",
    ),
    "sliding": (
        _LENGTHS,
        2,
        f"""a@, KEYS, VALUES = {_GROUPED.format(f", local_window_size={WINDOW}, sliding_window_cache=1")}
        (q@, k@, v@, PAST_KEYS, PAST_VALUES, last, total, cos, sin)""",
    ),
    "scatter": (
        "starts = Gather<axis=1>(position_ids, zero) lengths = ReduceSum<keepdims=0>(attention_mask, one)",
        2,
        f"""{_SPLIT} KEYS = TensorScatter(PAST_KEYS, kh@, starts) VALUES = TensorScatter(PAST_VALUES, vh@, starts)
        ah@ = Attention<is_causal=1>(qh@, KEYS, VALUES, "", "", "", lengths) {_MERGE}""",
    ),
}
KINDS = tuple(_KINDS)
HEAD = 16


def decoder(kind, dtype=np.float32):
    start, key_heads, attention = _KINDS[kind]
    element, width = {np.float32: "float", np.float16: "float16"}[dtype], 4 * HEAD
    before, after = (CONTEXT, CONTEXT) if kind == "scatter" else ("P", "T")
    angles = np.arange(CONTEXT)[:, None] * 0.6 ** np.arange(HEAD // 2)
    weights = {"words": normal(VOCABULARY, width), "out": normal(width, VOCABULARY, seed=1) / 8}
    weights |= {"places_table": normal(CONTEXT, width, seed=2), "cos": np.cos(angles), "sin": np.sin(angles)}
    weights |= {"nothing": np.zeros(()), "hiding": np.array(-6e4)}
    inputs, outputs, layers = [], [], []
    for layer in range(2):
        text = f"q@ = MatMul(x@, wq@) k@ = MatMul(x@, wk@) v@ = MatMul(x@, wv@) {attention} x{layer + 1} = Add(x@, a@)"
        for part in ("key", "value"):
            past, present = f'"past_key_values.@.{part}"', f'"present.@.{part}"'
            text = text.replace(f"PAST_{part.upper()}S", past).replace(f"{part.upper()}S", present)
            inputs.append(f"{element}[B, {key_heads}, {before}, D] {past}".replace("@", str(layer)))
            outputs.append(f"{element}[B, {key_heads}, {after}, {HEAD}] {present}".replace("@", str(layer)))
        layers.append(text.replace("@", str(layer)))
        for seed, (name, heads) in enumerate((("wq", 4), ("wk", key_heads), ("wv", key_heads)), 3 + 3 * layer):
            weights[f"{name}{layer}"] = normal(width, heads * HEAD, seed=seed) / 12
    text = f"""g (int64[B, S] input_ids, int64[B, T] attention_mask, int64[B, S] position_ids, {", ".join(inputs)})
        => ({element}[B, S, {VOCABULARY}] logits, {", ".join(outputs)}) {{
        e = Gather(words, input_ids) ep = Gather(places_table, position_ids) x0 = Add(e, ep)
        {start} {" ".join(layers)} logits = MatMul(x2, out)
    }}"""
    sizes = {"zero": 0, "unit": 1, "one": [1], "middle": [1, 2], "heads": [0, 0, -1, HEAD], "hidden": [0, 0, width]}
    return parse(text, 24, **sizes, **{name: x.astype(dtype) for name, x in weights.items()})


def step_feeds(ids, held):
    ids = np.atleast_2d(ids)
    total = held + ids.shape[1]
    positions = np.tile(np.arange(held, total), (len(ids), 1))
    return {"input_ids": ids, "attention_mask": np.ones((len(ids), total), np.int64), "position_ids": positions}


def first_past(model, batch=1):
    """What a caller who keeps the state would feed first."""
    slides = any(attribute.name == "sliding_window_cache" for node in model.graph.node for attribute in node.attribute)
    pasts = {}
    for info in model.graph.input[3:]:
        tensor = info.type.tensor_type
        _, heads, room, _ = (dim.dim_value for dim in tensor.shape.dim)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        pasts[info.name] = np.zeros((batch, heads, WINDOW if slides else room, HEAD), dtype)
    return pasts


class PlainLoop:
    """The oracle: ordinary runs of `session`, with each present fed back as the next past."""

    def __init__(self, session, past):
        self.session, self.past = session, past

    def run(self, feeds):
        logits, *present = self.session.run(None, {**feeds, **self.past})
        self.past = dict(zip(self.past, present, strict=True))
        return logits

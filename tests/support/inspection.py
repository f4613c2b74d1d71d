"""Models for the tests of the reports and edits."""

import functools
import tempfile

import numpy as np
import onnx
from onnx import helper

from support.cases import data_sets, feeds_of
from support.models import parse

HOSTILE = '</script><img src=x onerror=alert(1)>"\'\\N &amp; \x1b[31m\n""");raise SystemExit#'


def case_model(folder):
    """The model of a case, its first feeds, and the answers to them."""
    model, (inputs, outputs) = onnx.load(folder / "model.onnx"), data_sets(folder)[0]
    return model, feeds_of(model, inputs), outputs


def looping(step="Sub"):
    """Each turn takes 1 from the state, and stacks its root if it is even and its negative if not."""
    text = """g (float[N] x, int64 n) => (float[N] y, float[?,N] stack) {
        [loop] y, stack = Loop(n, "", x) <body = b (int64 i, bool c, float[N] s) => (bool c, float[N] t, float[N] r) {
            [step] t = STEP(s, one)
            rest = Mod(i, two)
            odd = Cast<to = 9>(rest)
            [choice] r = If(odd) <
                then_branch = yes () => (float[N] negative) { negative = Neg(t) },
                else_branch = no () => (float[N] root) { [sqrt] root = Sqrt(t) }>
        }>
    }"""
    return parse(text.replace("STEP", step), one=np.float32(1), two=np.int64(2))


def loop_feeds(turns, start=100.0):
    return {"x": np.array([start, 200], np.float32), "n": np.array(turns)}


def hostile_model():
    """Every name that a model can choose is markup, code and a terminal escape at once."""
    x, w, hidden, y = (HOSTILE + suffix for suffix in "xwhy")
    nodes = [
        helper.make_node("Add", [x, w], [hidden], name=HOSTILE),
        helper.make_node("Relu", [hidden], [y], name="lambda"),
        helper.make_node("Constant", [], ["class"], value_string=HOSTILE),
    ]
    graph = helper.make_graph(
        nodes,
        HOSTILE,
        [helper.make_tensor_value_info(x, 1, [HOSTILE, 20])],
        [helper.make_tensor_value_info(y, 1, [HOSTILE, 20]), helper.make_tensor_value_info("class", 8, [])],
        [onnx.numpy_helper.from_array(np.arange(20, dtype=np.float32), w)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], producer_name=HOSTILE)
    return model, {x: np.ones((2, 20), np.float32)}


@functools.cache
def scaled_tree(seed=0, unit=1.0):
    """A scaler and a tree on the diabetes data: the export, 142 unseen rows, and scikit-learn's answers to them."""
    from skl2onnx import to_onnx
    from sklearn.datasets import load_diabetes
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.tree import DecisionTreeRegressor

    x, y = load_diabetes(return_X_y=True, scaled=False)
    order = np.random.default_rng(seed).permutation(len(x)) if seed else np.arange(len(x))
    x, y = x[order] * unit ** np.arange(-4, 6), y[order]
    pipeline = make_pipeline(StandardScaler(), DecisionTreeRegressor(max_depth=10, random_state=0))
    pipeline.fit(x[:300], y[:300])
    return to_onnx(pipeline, x[:1].astype(np.float32), target_opset=18), x[300:], pipeline.predict(x[300:])


def run_script(source, feeds):
    namespace = {"__name__": "script"}
    exec(compile(source, "script.py", "exec"), namespace)
    return namespace["run"](feeds)


@functools.cache
def quantized_network(form):
    """Three products with Relus between them; the same through onnxruntime's quantizer; and feeds.

    One large weight coarsens the grid of the second product. `form` is "qdq", "operator" or "dynamic".
    """
    from onnxruntime import quantization

    random = np.random.default_rng(0)
    weights = {name: random.normal(size=(32, 32)).astype(np.float32) / 4 for name in ("w1", "w2", "w3")}
    weights["w1"][:, 0], weights["w2"][0, 0] = 0, 12
    plain = parse(
        """g (float[N,32] x) => (float[N,32] y) {
            [first] p1 = MatMul(x, w1) [relu1] r1 = Relu(p1)
            [second] p2 = MatMul(r1, w2) [relu2] r2 = Relu(p2)
            [third] y = MatMul(r2, w3) }""",
        **weights,
    )
    del plain.opset_import[1:]
    feeds = {"x": random.normal(size=(200, 32)).astype(np.float32)}

    class Calibration(quantization.CalibrationDataReader):
        get_next = functools.partial(next, iter([feeds]), None)

    with tempfile.TemporaryDirectory() as folder:
        onnx.save(plain, source := f"{folder}/plain.onnx")
        target = f"{folder}/quantized.onnx"
        if form == "dynamic":
            quantization.quantize_dynamic(source, target, reduce_range=True)
        else:
            layout = quantization.QuantFormat.QDQ if form == "qdq" else quantization.QuantFormat.QOperator
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                source, target, Calibration(), layout, activation_type=unsigned, weight_type=unsigned
            )
        return plain, onnx.load(target), feeds

"""Models and data for the tests of training."""

import numpy as np
import onnx
from onnx import numpy_helper

from onnxloom.estimators import OnnxClassifier, OnnxRegressor
from support.cases import CASES, data_sets, feeds_of
from support.models import parse

# Plain steps on all the samples. The defaults have tests of their own.
QUICK = {"engine": "numpy", "tol": None, "random_state": 0, "learning_rate": 1e-3, "early_stopping": False}


def regressor(model=None, **params):
    return OnnxRegressor(linear_model() if model is None else model, **{**QUICK, "max_iter": 5, **params})


def classifier(model=None, **params):
    return OnnxClassifier(softmax_model() if model is None else model, **{**QUICK, "max_iter": 5, **params})


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def linear_model(dtype=np.float32):
    kind = {np.float32: "float", np.float64: "double", np.float16: "float16"}[dtype]
    text = f"linear ({kind}[N,3] x) => ({kind}[N,1] y) {{ p = MatMul(x, w)\n y = Add(p, b) }}"
    return parse(text, w=np.array([[0.5], [-0.25], [0.125]], dtype), b=np.array([0.25], dtype))


def softmax_model(ending="y = Softmax(z)", scale=0.1):
    text = f"net (float[N,3] x) => (float[N,3] y) {{ z = Gemm(x, w, b)\n {ending} }}"
    return parse(text, w=scale * normal(3, 3), b=np.zeros(3, np.float32))


def regression_data(count=70, dtype=np.float32):
    x = normal(count, 3, dtype=dtype)
    return x, x @ [1.0, 2.0, -3.0] + 0.5 + 0.1 * normal(count)


def class_data(count=90):
    x = normal(count, 3)
    return x, x.argmax(axis=1)


def export(estimator, x, **options):
    from skl2onnx import to_onnx

    return to_onnx(estimator, x[:1], target_opset={"": 21, "ai.onnx.ml": 3}, options=options or None)


def export_lightgbm(estimator):
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType

    return convert_lightgbm(estimator, initial_types=[("x", FloatTensorType([None, estimator.n_features_in_]))])


def load_case(name):
    folder = CASES / "exports" / name
    model = onnx.load(folder / "model.onnx")
    return model, feeds_of(model, max((inputs for inputs, _ in data_sets(folder)), key=lambda inputs: len(inputs[0])))


def initializers(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def without_floats(model):
    """Every field of the model, but for the values in its float tensors and attributes."""

    def blank(item):
        if isinstance(item, onnx.TensorProto):
            values = numpy_helper.to_array(item)
            return item.name, values.shape, values.dtype, None if values.dtype.kind == "f" else values.tolist()
        if hasattr(item, "ListFields"):
            return {f.name: np.size(v) if f.name in ("f", "floats") else blank(v) for f, v in item.ListFields()}
        return item if isinstance(item, str | bytes | int | float) else [blank(part) for part in item]

    return blank(model)


def assert_same_weights(first, second):
    assert first.trained_coef_.keys() == second.trained_coef_.keys()
    for name, value in first.trained_coef_.items():
        np.testing.assert_array_equal(value, second.trained_coef_[name])


def encoder_model(ending="", output="float[N,T,6] states", opset=21, **more):
    """Attention over the tokens of a vocabulary of 20, under a mask. `ending` may read `states`."""
    text = f"""encoder (int64[N,T] input_ids, int64[N,T] attention_mask) => ({output}) {{
        e = Gather(words, input_ids)
        q = MatMul(e, query)
        k = Transpose<perm=[0,2,1]>(e)
        s = MatMul(q, k)
        counted = Cast<to=1>(attention_mask)
        line = Reshape(counted, as_line)
        shut = Sub(line, one)
        far = Mul(shut, huge)
        masked = Add(s, far)
        p = Softmax<axis=2>(masked)
        v = MatMul(e, value)
        mixed = MatMul(p, v)
        states = Add(e, mixed)
        {ending}
    }}"""
    weights = {"words": normal(20, 6), "query": normal(6, 6) / 3, "value": normal(6, 6, seed=1) / 3}
    literals = {"as_line": np.array([0, 1, -1]), "one": np.float32(1), "huge": np.float32(1e4)}
    return parse(text, opset, **weights, **literals, **more)


def sentences(count, length, seed=0):
    """Padded rows, and for each whether its first token is odd. Tokens from 12 up are never used."""
    rng = np.random.default_rng([seed, count, length])
    mask = (np.arange(length) < rng.integers(2, length + 1, (count, 1))).astype(np.int64)
    ids = rng.integers(1, 12, (count, length)) * mask
    return {"input_ids": ids, "attention_mask": mask}, ids[:, 0] % 2

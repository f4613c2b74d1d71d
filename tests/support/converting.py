"""Tables as pandas reads them, and what holds a converted model to its estimator."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pandas as pd

import onnxloom
from onnxloom.tables.feeds import required_inputs, table_feeds
from onnxloom.tables.sessions import parts_of

NUMBERS, WORDS = ["miles", "wind", "age"], ["town", "plan"]
_VOCABULARY = ["the", "Late", "Café", "naïve", "on-time", "and", "a", "don't", "bag", "not", "très", "x2", "\t", " "]


def table(rows, seed, towns):
    """More `towns` bring categories that a fit never saw. The last four columns are targets."""
    rng = np.random.default_rng(seed)
    town = np.minimum(rng.geometric(0.3, rows), towns)
    frame = pd.DataFrame({"miles": rng.lognormal(4, 0.6, rows).round(), "wind": rng.integers(0, 12, rows) * 1.15078})
    frame["age"] = rng.gamma(2, 9, rows).round(1)
    score = (
        np.log(frame["miles"]) - 5 + np.sin(frame["wind"]) + frame["age"] / 20 + np.cos(town) + rng.normal(size=rows)
    )
    frame[["wind", "age"]] = frame[["wind", "age"]].mask(rng.random((rows, 2)) < 0.15)
    frame["town"] = pd.Series([f"town {number}" for number in town], dtype=object).mask(rng.random(rows) < 0.05)
    frame["plan"] = rng.choice(["basic", "größer"], rows)
    frame["code"] = town
    frame["note"] = [" ".join(rng.choice(_VOCABULARY, 7)) + " late" * int(value > 0) for value in score]
    bands = np.digitize(score, [-1, 1])
    return frame.assign(amount=np.exp(score / 2), late=score > 0, band=bands, grade=np.array(list("cab"))[bands])


KNOWN, UNSEEN = table(400, 0, towns=6), table(200, 1, towns=9)


def assert_faithful(estimator, known, unseen):
    """In both runtimes, on rows that neither the fit nor the conversion saw. Nothing may fall to NumPy."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        model = onnxloom.convert(estimator, known)
    onnx.checker.check_model(model, full_check=True)
    session = onnxloom.InferenceSession(model)
    feeds = table_feeds(required_inputs(parts_of(session).model), unseen[unseen.columns[::-1]])
    methods = {"label": "predict", "probabilities": "predict_proba", "prediction": "predict", "features": "transform"}
    methods["scores"] = "decision_function" if hasattr(estimator, "decision_function") else "transform"
    names = [output.name for output in model.graph.output]
    wanted = {name: getattr(estimator, methods[name])(unseen) for name in names}
    if isinstance(wanted.get("probabilities"), list):
        wanted["probabilities"] = np.array(wanted["probabilities"])[:, :, 1].T
    for runtime in (session, onnxruntime.InferenceSession(model.SerializeToString())):
        for name, got in zip(names, runtime.run(None, feeds), strict=True):
            want = wanted[name].toarray() if hasattr(wanted[name], "toarray") else np.asarray(wanted[name])
            if name == "label":
                assert got.tolist() == want.reshape(got.shape).tolist()
            else:
                np.testing.assert_allclose(got, want.reshape(got.shape).astype(float), rtol=2e-5, atol=2e-5)
    return model

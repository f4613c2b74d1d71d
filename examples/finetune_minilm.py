"""Fine-tunes the last layer of MiniLM's ONNX file, so that sentences on one topic get close embeddings.

    pip install 'onnxloom[estimators]' huggingface_hub
    python examples/finetune_minilm.py tuned.onnx

The model is Xenova's export of sentence-transformers/all-MiniLM-L6-v2 (Apache 2.0), a download of 90 MB. The
sentences and their topics are model-written and model-labelled.
"""

import re
import sys
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper

from onnxloom.estimators import OnnxRegressor, OnnxTransformer, list_weights

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = {
    "my card was charged twice": "billing",
    "where can i find last month's invoice": "billing",
    "the price on the receipt is wrong": "billing",
    "i would like my money back": "billing",
    "the parcel has not arrived": "delivery",
    "can you send it to another address": "delivery",
    "the box was left in the rain": "delivery",
    "when will my order ship": "delivery",
}


def tokenize(sentences):
    """WordPiece, as far as plain English needs it."""
    words = Path(hf_hub_download(REPOSITORY, "vocab.txt")).read_text("utf-8").split("\n")
    vocabulary = {word: index for index, word in enumerate(words)}

    def pieces(word):
        prefix = ""
        while word:
            end = next(end for end in range(len(word), 0, -1) if prefix + word[:end] in vocabulary)
            yield prefix + word[:end]
            prefix, word = "##", word[end:]

    rows = [
        ["[CLS]", *(p for word in re.findall(r"\w+|\S", text) for p in pieces(word)), "[SEP]"] for text in sentences
    ]
    width = max(map(len, rows))
    ids = np.array([[vocabulary[piece] for piece in row] + [0] * (width - len(row)) for row in rows])
    return {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def with_pooling(model):
    """A copy whose output is the sentence's embedding: the sum of its tokens' states, scaled to length 1."""
    pooled = onnx.ModelProto.FromString(model.SerializeToString())
    pooled.graph.node.extend(
        [
            helper.make_node("Cast", ["attention_mask"], ["counted"], to=onnx.TensorProto.FLOAT),
            helper.make_node("Transpose", ["last_hidden_state"], ["by_token"], perm=[2, 0, 1]),
            helper.make_node("Mul", ["by_token", "counted"], ["masked"]),
            helper.make_node("ReduceSum", ["masked"], ["summed"], axes=[2], keepdims=0),
            helper.make_node("Transpose", ["summed"], ["total"]),
            helper.make_node("LpNormalization", ["total"], ["embedding"]),
        ]
    )
    pooled.graph.output[0].CopyFrom(helper.make_tensor_value_info("embedding", onnx.TensorProto.FLOAT, ["batch", 384]))
    return pooled


def last_layer(model):
    """The exporter left the matrices unnamed, so they are found by the nodes that read them."""
    read = {name for node in model.graph.node if "/layer.5/" in node.name for name in node.input}
    return [weight.name for weight in list_weights(model) if weight.trained_by_default and weight.name in read]


def main(destination=None, epochs=10):
    model = onnx.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    pooled, feeds, topics = with_pooling(model), tokenize(SENTENCES), np.array(list(SENTENCES.values()))

    # Each sentence is drawn towards the centre of its topic.
    before = OnnxTransformer(pooled).transform(feeds)
    centres = np.stack([before[topics == topic].mean(axis=0) for topic in topics])
    centres /= np.linalg.norm(centres, axis=1, keepdims=True)

    # The first five layers are frozen, so they run once.
    estimator = OnnxRegressor(pooled, last_layer(model), learning_rate=3e-4, max_iter=epochs, tol=None, random_state=0)
    after = estimator.fit(feeds, centres).predict(feeds)

    print(f"trained {len(estimator.trained_coef_)} weights")
    print(f"loss: {estimator.loss_curve_[0]:.2e} -> {estimator.loss_curve_[-1]:.2e}")
    print(
        f"cosine to the topic's centre: {(before * centres).sum(1).mean():.2f} -> {(after * centres).sum(1).mean():.2f}"
    )
    if destination:
        # The weights go back into the graph that has no pooling.
        onnx.save(estimator.get_trained_onnx(model), destination)
    return estimator


if __name__ == "__main__":
    main(*sys.argv[1:2])

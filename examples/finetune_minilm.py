"""Gives MiniLM's ONNX file a head that tells a sentence's topic, and fine-tunes it with the last layer.

    pip install 'onnxloom[estimators]' huggingface_hub tokenizers
    python examples/finetune_minilm.py tuned.onnx

The model is Xenova's export of sentence-transformers/all-MiniLM-L6-v2 (Apache 2.0), a download of 90 MB. The
sentences and their topics are model-written and model-labelled.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from onnxloom.estimators import OnnxClassifier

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
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(list(sentences))
    return {
        "input_ids": np.array([row.ids for row in rows]),
        "attention_mask": np.array([row.attention_mask for row in rows]),
        "token_type_ids": np.array([row.type_ids for row in rows]),
    }


def main(destination=None, epochs=10):
    model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    # The first five layers are frozen, so they run once.
    estimator = OnnxClassifier(model, "encoder.layer.5.*", head="mean", max_iter=epochs, tol=None, random_state=0)
    estimator.fit(tokenize(SENTENCES), list(SENTENCES.values()))

    print(f"trained {len(estimator.trained_coef_)} weights")
    print(f"loss: {estimator.loss_curve_[0]:.2e} -> {estimator.loss_curve_[-1]:.2e}")
    print(estimator.predict(tokenize(["why was i billed again", "my package is late"])))
    if destination:
        estimator.save_onnx(destination)
    return estimator


if __name__ == "__main__":
    main(*sys.argv[1:2])

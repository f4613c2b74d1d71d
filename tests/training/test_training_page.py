"""The jobs that the manual's page on training opens with. Files that only PyTorch can export have small stand-ins."""

import re
import runpy
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from scipy.special import softmax
from tokenizers import Tokenizer, models, pre_tokenizers

from support.decoders import VOCABULARY, decoder, first_past, step_feeds
from support.models import parse, run_onnxruntime
from support.training import normal

pytestmark = pytest.mark.download

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "training.md").read_text(encoding="utf-8")
MINILM, RESNET, SMOLLM = re.findall(r"^```python job\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)
RESIDUAL = """residual (float[N,3,H,W] image) => (float[N,32,Y,X] features) {
    c = Conv<strides=[4,4], pads=[3,3,3,3]>(image, stem)  r = Relu(c)
    p = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(r)
    inner = Conv<pads=[1,1,1,1]>(p, block)  joined = Add(inner, p)  features = Relu(joined)
}"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_minilm_learns_topics():
    hub = pytest.importorskip("huggingface_hub")
    example = runpy.run_path(str(ROOT / "examples" / "finetune_minilm.py"))
    try:
        for name in ("onnx/model.onnx", "tokenizer.json"):
            hub.hf_hub_download(example["REPOSITORY"], name)
    except OSError as error:
        pytest.skip(f"MiniLM cannot be downloaded: {type(error).__name__}")
    pd.DataFrame(example["SENTENCES"].items(), columns=["text", "topic"]).to_csv("tickets.csv", index=False)
    exec(MINILM, {})
    feeds = example["tokenize"](["a refund of the fee", "the parcel is late"])
    assert run_onnxruntime(onnx.load("topics.onnx"), feeds)[0].tolist() == ["billing", "delivery"]


def test_a_residual_network_learns_digits():
    onnx.save(parse(RESIDUAL, stem=normal(32, 3, 7, 7) / 12, block=normal(32, 32, 3, 3) / 17), "resnet18.onnx")
    exec(RESNET, names := {})
    estimator, images = names["estimator"], names["images"][:50].astype(np.float32)
    assert estimator.holdout_["score_after"] > 0.7
    chances = run_onnxruntime(onnx.load("digits.onnx"), {"image": images})[1]
    np.testing.assert_allclose(chances, estimator.predict_proba(images), atol=1e-3)


def test_lora_lowers_a_decoders_held_out_loss():
    words = [f"word{number}" for number in range(VOCABULARY)]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    Path("smollm2").mkdir()
    tokenizer.save("smollm2/tokenizer.json")
    onnx.save(decoder("concat"), "smollm2/model.onnx")
    Path("book.txt").write_text(" ".join(words[:7] * 300))
    exec(SMOLLM, names := {})
    estimator, tuned, feeds = names["estimator"], onnx.load("smollm2/tuned.onnx"), step_feeds([1, 2, 3], 0)
    assert estimator.holdout_["loss_after"] < estimator.holdout_["loss_before"]
    logits = run_onnxruntime(tuned, feeds | first_past(tuned))[0]
    np.testing.assert_allclose(softmax(logits, axis=2), estimator.predict_proba(feeds), atol=1e-4)

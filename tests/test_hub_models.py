"""Published models, against onnxruntime."""

import functools

import numpy as np
import onnx
import pytest

from support.models import assert_same, run, run_onnxruntime

pytestmark = pytest.mark.download

MINILM = "Xenova/all-MiniLM-L6-v2"
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@functools.cache
def downloaded(repository, name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download(repository, name)
    except OSError as error:
        pytest.skip(f"{repository} cannot be downloaded: {type(error).__name__}")


def sentences():
    ids = np.random.default_rng(0).integers(1000, 20000, (2, 9))
    mask = (np.arange(9) < np.array([[9], [6]])).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def test_minilm_agrees(engine):
    model = onnx.load(downloaded(MINILM, "onnx/model.onnx"))
    assert_same(run(model, sentences(), engine), run_onnxruntime(model, sentences()), 1e-4, 1e-4)


def test_quantized_minilm_agrees(engine):
    model, exact = (onnx.load(downloaded(MINILM, f"onnx/{name}.onnx")) for name in ("model_quantized", "model"))
    (got,), (want,) = run(model, sentences(), engine), run_onnxruntime(model, sentences())
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    # A last-bit difference can tip an activation into the next integer, so quantization's own error is the yardstick.
    assert np.linalg.norm(got - want) < 0.1 * np.linalg.norm(run_onnxruntime(exact, sentences())[0] - want)


def speech(noise, duration_noise):
    # The phonemes of "hello", between the marks of a sentence's start and end, with padding after each.
    phonemes = np.array([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]])
    scales = np.array([noise, 1, duration_noise], np.float32)
    return {"input": phonemes, "input_lengths": np.array([phonemes.size]), "scales": scales}


def test_piper_speaks(engine):
    (audio,) = run(downloaded(*PIPER), speech(0.667, 0.8), engine)
    assert audio.dtype == np.float32 and audio.size > 22050 // 5
    assert np.abs(audio).max() <= 1 and audio.std() > 0.005


def test_piper_agrees_without_noise(engine):
    model = onnx.load(downloaded(*PIPER))
    assert_same(run(model, speech(0, 0), engine), run_onnxruntime(model, speech(0, 0)), 1e-3, 1e-4)

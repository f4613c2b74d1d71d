"""The models and the data that the libraries are given. Each is made once, on onnxruntime, and kept."""

import os
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from platformdirs import user_cache_path

FOLDER = Path(os.environ.get("LIBRARY_SAMPLES") or user_cache_path("onnxloom-libraries"))
SENTENCES = [
    "The harbour was quiet before the storm.",
    "Invoices are due within thirty days of delivery, unless both parties have agreed otherwise in writing.",
    "What a dull film.",
    "She repaired the clock with a spring from an old music box, and it has kept good time ever since.",
    "Mix the flour and the butter, then leave the dough in a cold place for an hour.",
    "The train to the coast leaves at nine.",
    "A compiler turns a program that people can read into one that a machine can run.",
    "I loved every minute of it!",
]
RATE = 16_000


def minilm() -> Path:
    """all-MiniLM-L6-v2 in the layout of fastembed and chromadb, whose own hosts may be out of reach."""
    folder = FOLDER / "minilm" / "onnx"
    folder.mkdir(parents=True, exist_ok=True)
    names = "config.json", "special_tokens_map.json", "tokenizer_config.json", "tokenizer.json", "vocab.txt"
    sources = dict.fromkeys(names, "sentence-transformers") | {"onnx/model.onnx": "Xenova"}
    for name, owner in sources.items():
        if not (target := folder / Path(name).name).exists():
            shutil.copy(hf_hub_download(f"{owner}/all-MiniLM-L6-v2", name), target)
    return folder


def exported(kind: type, name: str, variant: str = "", **options: object) -> str:
    """The folder of a model from the hub, as optimum or sentence-transformers exports it."""
    if not (folder := FOLDER / (name.replace("/", "--") + variant)).exists():
        load = getattr(kind, "from_pretrained", kind)
        load(name, **options).save_pretrained(str(partial := folder.with_suffix(".partial")))
        partial.rename(folder)
    return str(folder)


def speaker():
    """A function from a text to its sound, with no noise, so that it is the same each time."""
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json")))
    # Durations are rounded up, and at the default pace one of them is 2.000002, which rounding can send either way.
    settings = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0, length_scale=1.1)
    return lambda text: np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text, settings)])


def speech() -> np.ndarray:
    """Four sentences between pauses, over a faint hiss."""
    if not (path := FOLDER / "speech.npy").exists():
        from scipy.signal import resample_poly

        speak, pause = speaker(), np.zeros(RATE)
        sound = np.concatenate([x for text in SENTENCES[:4] for x in (pause, resample_poly(speak(text), RATE, 22_050))])
        FOLDER.mkdir(parents=True, exist_ok=True)
        np.save(path, (sound + np.random.default_rng(0).normal(0, 0.002, len(sound))).astype(np.float32))
    return np.load(path)


def picture(lines: list[str], width: int):
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (width, 56 * len(lines)), "white")
    for number, line in enumerate(lines):
        ImageDraw.Draw(image).text((12, 10 + 56 * number), line, "black", ImageFont.load_default(30))
    return image

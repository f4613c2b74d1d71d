"""A job for each library, written as its users write it. Each function loads the models and gives the job."""

import io
import json
from pathlib import Path

import numpy as np
import samples
from samples import SENTENCES

TASKS = {}
_NEW_TOKENS = 32


def task(package, atol=1e-4):
    """`package` is the distribution whose version is reported. Floats may differ by `atol`, and the rest not at all."""

    def register(function):
        TASKS[function.__name__] = function, package, atol
        return function

    return register


@task("fastembed")
def fastembed():
    from fastembed import TextEmbedding

    model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=str(samples.minilm()))
    return lambda: [*model.embed(SENTENCES * 4), *model.query_embed(SENTENCES[0])]


@task("chromadb")
def chromadb():
    from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2

    ONNXMiniLM_L6_V2.DOWNLOAD_PATH = samples.minilm().parent
    embed = ONNXMiniLM_L6_V2()
    return lambda: embed(SENTENCES)


@task("sentence-transformers")
def sentence_transformers():
    from sentence_transformers import SentenceTransformer

    folder = samples.exported(
        SentenceTransformer, "sentence-transformers/all-MiniLM-L6-v2", backend="onnx", model_kwargs={"export": True}
    )
    model = SentenceTransformer(folder, backend="onnx")
    return lambda: model.encode(SENTENCES * 4)


@task("rapidocr")
def rapidocr():
    from rapidocr import RapidOCR

    reader, page = RapidOCR(), samples.picture([text[:44] for text in SENTENCES], 760)

    def read():
        found = reader(page)
        assert "harbour" in found.txts[0]
        return found.txts, found.scores, found.boxes

    return read


@task("ddddocr")
def ddddocr():
    from ddddocr import DdddOcr

    readers = DdddOcr(show_ad=False), DdddOcr(show_ad=False, beta=True)
    finder, words = DdddOcr(det=True, ocr=False, show_ad=False), ["loom42", "k7xq", "harbour"]
    files = [io.BytesIO() for _ in words]
    for word, file in zip(words, files, strict=True):
        samples.picture([word], 30 + 20 * len(word)).save(file, "PNG")
    images = [file.getvalue() for file in files]
    return lambda: ([reader.classification(x) for reader in readers for x in images], finder.detection(images[0]))


@task("magika")
def magika():
    from magika import Magika

    page = "<!DOCTYPE html><html><body>" + "".join(f"<p>{text}</p>\n" for text in SENTENCES) + "</body></html>"
    texts = Path(json.__file__).read_text(), json.dumps(dict(enumerate(SENTENCES))), page, "\n".join(SENTENCES)
    model = Magika()
    return lambda: [(str(r.output.label), r.score) for r in (model.identify_bytes(text.encode()) for text in texts)]


@task("silero-vad")
def silero_vad():
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, sound = load_silero_vad(onnx=True), torch.from_numpy(samples.speech())
    return lambda: (get_speech_timestamps(sound, model), model.audio_forward(sound, samples.RATE).numpy())


@task("faster-whisper")
def faster_whisper_vad():
    from faster_whisper.vad import VadOptions, get_speech_timestamps, get_vad_model

    sound, options = samples.speech(), VadOptions(min_silence_duration_ms=500)
    return lambda: (get_speech_timestamps(sound, options), get_vad_model()(sound[: len(sound) // 512 * 512]))


@task("piper-tts", atol=1e-3)
def piper():
    speak = samples.speaker()
    return lambda: [speak(text) for text in SENTENCES[:3]]


def _optimum(class_name, name, **options):
    import optimum.onnxruntime
    from transformers import AutoProcessor

    kind = getattr(optimum.onnxruntime, class_name)
    variant = "-merged" * options.get("use_merged", False)
    folder = samples.exported(kind, name, variant, export=True, **options)
    return kind.from_pretrained(folder, **options), AutoProcessor.from_pretrained(name)


@task("optimum-onnx")
def optimum_classifier():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, tokenize = _optimum("ORTModelForSequenceClassification", name)
    inputs = tokenize(SENTENCES, padding=True, return_tensors="pt")
    return lambda: model(**inputs).logits.numpy()


def _generating(model, inputs):
    return lambda: np.asarray(model.generate(**inputs, max_new_tokens=_NEW_TOKENS, do_sample=False))


def _continuing(name, **options):
    model, tokenize = _optimum("ORTModelForCausalLM", name, **options)
    settings = {"pad_token_id": tokenize.eos_token_id, "min_new_tokens": _NEW_TOKENS}
    return _generating(model, {**tokenize(SENTENCES[3], return_tensors="pt"), **settings})


@task("optimum-onnx")
def optimum_gpt2():
    return _continuing("distilbert/distilgpt2")


@task("optimum-onnx")
def optimum_gpt2_io_binding():
    return _continuing("distilbert/distilgpt2", use_io_binding=True)


@task("optimum-onnx")
def optimum_smollm():
    return _continuing("HuggingFaceTB/SmolLM2-135M-Instruct")


@task("optimum-onnx")
def optimum_t5(**options):
    model, tokenize = _optimum("ORTModelForSeq2SeqLM", "google-t5/t5-small", **options)
    prompts = [f"translate English to German: {text}" for text in SENTENCES[:2]]
    return _generating(model, tokenize(prompts, padding=True, return_tensors="pt"))


@task("optimum-onnx")
def optimum_t5_merged():
    """Both decoders in one file, as the branches of an If. Most models on the hub are published so."""
    return optimum_t5(use_merged=True)


@task("optimum-onnx")
def optimum_whisper():
    model, features = _optimum("ORTModelForSpeechSeq2Seq", "openai/whisper-tiny")
    return _generating(model, features(samples.speech(), sampling_rate=samples.RATE, return_tensors="pt"))

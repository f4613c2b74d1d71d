"""Real networks, and the forms that onnxruntime's tools shrink them to. Each is made once, and kept."""

import shutil
import subprocess
import sys
import venv
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import platformdirs
from huggingface_hub import hf_hub_download
from onnxruntime import quantization

FOLDER = platformdirs.user_cache_path("onnxloom-benchmarks")
# They need older libraries than the tests do, so they get an environment of their own.
EXPORTERS = "torch==2.13.0", "optimum-onnx==0.1.0", "transformers==4.57.6", "onnxruntime", "onnxscript", "pillow"
CARRIERS = "rapidocr==3.10.0", "silero-vad==6.3"
FLOAT16 = """
import sys, onnx
from onnxruntime.transformers.onnx_model import OnnxModel
model = OnnxModel(onnx.load(sys.argv[1]))
model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
model.save_model_to_file(sys.argv[2])
"""
FOUR_BITS = """
import sys, onnx
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
shrinker = MatMulNBitsQuantizer(onnx.load(sys.argv[1]), block_size=32, is_symmetric=True)
shrinker.process()
shrinker.model.save_model_to_file(sys.argv[2])
"""


def exporters() -> Path:
    if not ((folder := FOLDER / "exporters") / "done").exists():
        venv.create(folder, with_pip=True)
        for packages in (EXPORTERS, ("--no-deps", *CARRIERS)):
            subprocess.run([folder / "bin" / "pip", "install", "-q", *packages], check=True)
        (folder / "done").touch()
    return folder


def downloaded(repository: str, file: str, path: Path) -> None:
    shutil.copy(hf_hub_download(repository, file), path)


def carried(file: str, path: Path) -> None:
    shutil.copy(next(exporters().glob(f"lib/*/site-packages/{file}")), path)


def exported(repository: str, task: str, path: Path) -> None:
    command = [exporters() / "bin" / "python", "-m", "optimum.exporters.onnx", "-m", repository, "--task", task]
    subprocess.run([*command, path.parent], check=True, capture_output=True)


def built(repository: str, path: Path) -> None:
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", repository, "-p", "int4", "-e", "cpu"]
    options = ["-o", path.parent, "-c", FOLDER / "downloads", "--extra_options", "hf_token=false"]
    subprocess.run([*command, *options], check=True, capture_output=True)


def scripted(script: str, name: str, path: Path) -> None:
    subprocess.run([exporters() / "bin" / "python", "-c", script, path_of(name), path], check=True, capture_output=True)


def in_bytes(name: str, path: Path) -> None:
    quantization.quantize_dynamic(path_of(name), path, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})


class Noise(quantization.CalibrationDataReader):
    def __init__(self) -> None:
        self.images = list(np.random.default_rng(0).uniform(-1, 1, (4, 1, 3, 224, 224)).astype(np.float32))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return {"pixel_values": self.images.pop()} if self.images else None


def calibrated(name: str, form: quantization.QuantFormat, path: Path) -> None:
    quantization.quant_pre_process(path_of(name), prepared := path.with_name("prepared.onnx"), skip_symbolic_shape=True)
    quantization.quantize_static(
        prepared, path, Noise(), form, per_channel=True, activation_type=quantization.QuantType.QUInt8
    )
    prepared.unlink()


MAKERS: dict[str, Callable[[Path], None]] = {
    "minilm": partial(downloaded, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "smollm": partial(exported, "HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past"),
    "smollm_builder": partial(built, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "resnet50": partial(exported, "microsoft/resnet-50", "image-classification"),
    "ocr_detect": partial(carried, "rapidocr/models/PP-OCRv6_det_small.onnx"),
    "ocr_direction": partial(carried, "rapidocr/models/ch_ppocr_mobile_v2.0_cls_mobile.onnx"),
    "silero_vad": partial(carried, "silero_vad/data/silero_vad.onnx"),
    "piper": partial(downloaded, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "resnet50_qdq": partial(calibrated, "resnet50", quantization.QuantFormat.QDQ),
    "resnet50_qoperator": partial(calibrated, "resnet50", quantization.QuantFormat.QOperator),
    **{
        f"{name}_{form}": partial(shrink, name)
        for name in ("minilm", "smollm")
        for form, shrink in {
            "int8": in_bytes,
            "fp16": partial(scripted, FLOAT16),
            "q4": partial(scripted, FOUR_BITS),
        }.items()
    },
}


def path_of(name: str) -> Path:
    path = FOLDER / name / "model.onnx"
    if not (done := path.with_name("done")).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        MAKERS[name](path)
        done.touch()
    return path

"""The files that exporters write beside a decoder."""

import json
import os
from pathlib import Path
from typing import Any

from onnxloom.errors import ModelError, listed, quoted, sentence

_BUILDERS_FILE = "genai_config.json"
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")


def model_in(path: str | os.PathLike[str]) -> Path:
    """`path` is the model, or a folder as onnxruntime-genai's builder, optimum or the hub lays it out."""
    if not (folder := Path(path)).is_dir():
        return folder
    named = _section(settings_in(folder, _BUILDERS_FILE), "model", "decoder").get("filename")
    found = sorted((*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")))
    usual = [file for name in (named, "model.onnx", "decoder_model_merged.onnx") for file in found if file.name == name]
    if usual or len(found) == 1:
        return (usual or found)[0]
    names = listed(file.relative_to(folder) for file in found)
    raise ModelError(f"The folder {quoted(folder)} has " + (f"{names}. Name one." if found else "no .onnx file."))


def folder_of(model: str | os.PathLike[str]) -> Path:
    """The hub keeps its models one level below their configuration, in `onnx/`."""
    folder = Path(model).absolute().parent
    is_below = folder.name == "onnx" and not any((folder / name).exists() for name in ("config.json", _BUILDERS_FILE))
    return folder.parent if is_below else folder


def settings_in(folder: Path, name: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        settings = json.loads((folder / name).read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise ModelError(f"{quoted(folder / name)} cannot be read: {sentence(error)}") from None
    if not isinstance(settings, dict):
        raise ModelError(f"{quoted(folder / name)} holds no JSON object.")
    return settings


def end_tokens(folder: Path) -> list[int]:
    given: Any = next((own["eos_token_id"] for own in _descriptions(folder) if own.get("eos_token_id") is not None), [])
    tokens = given if isinstance(given, list) else [given]
    if not all(isinstance(token, int) for token in tokens):
        raise ModelError(f"The eos_token_id in {quoted(folder)} is {quoted(given)}, and must be one or more integers.")
    return tokens


def context_length(folder: Path) -> int | None:
    lengths = (own.get(key) for own in _descriptions(folder) for key in ("context_length", *_CONTEXT_KEYS))
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)


def _descriptions(folder: Path) -> list[dict[str, Any]]:
    """From the most particular."""
    config = settings_in(folder, "config.json")
    built = _section(settings_in(folder, _BUILDERS_FILE), "model")
    return [built, settings_in(folder, "generation_config.json"), config, _section(config, "text_config")]


def _section(settings: dict[str, Any], *keys: str) -> dict[str, Any]:
    for key in keys:
        settings = inner if isinstance(inner := settings.get(key), dict) else {}
    return settings

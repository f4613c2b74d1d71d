"""A page as one file that needs no network. Users' text reaches its script as data, never as markup."""

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping
from importlib.resources import files
from string import Template
from typing import Any

from onnxloom.reports import escaped

_SHARED_SCRIPTS = ("base", "search", "history")


def page_html(package: str, name: str, scripts: Iterable[str], title: str, data: Mapping[str, Any]) -> str:
    """The assets of `package` hold the `scripts`, and the markup and style of that `name`."""
    paths = [*((__package__, shared) for shared in _SHARED_SCRIPTS), *((package, own) for own in scripts)]
    script = "".join(_asset(holder, f"{stem}.js") for holder, stem in paths)
    # With no "<" in it, no text can end the element that holds the data.
    text = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return Template(_asset(__package__, "frame.html")).substitute(
        title=escaped(title),
        style=_asset(package, f"{name}.css"),
        body=Template(_asset(package, f"{name}.html")).substitute(title=escaped(title)),
        data=text,
        data_hash=_digest(text),
        script=script,
        script_hash=_digest(script),
    )


def _asset(package: str, name: str) -> str:
    return files(package).joinpath("assets", name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()

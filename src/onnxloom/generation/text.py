"""Text to tokens and back, with the tokenizer and the chat template in a model's folder."""

import json
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn
from uuid import uuid4

import jinja2.ext
import jinja2.sandbox
from tokenizers import Tokenizer

from onnxloom.errors import ModelError, OnnxLoomError, quoted, sentence
from onnxloom.generation.folder import end_tokens, settings_in


class TextCoder:
    def __init__(self, folder: Path) -> None:
        self._folder, path = folder, folder / "tokenizer.json"
        if not path.is_file():
            raise ModelError(f"The folder {quoted(folder)} has no tokenizer.json.")
        try:
            self._tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # It raises nothing narrower.
            raise ModelError(f"{quoted(path)} cannot be read: {sentence(error)}") from None
        # A file may hold the settings of its training, which would cut a prompt short.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._added = self._tokenizer.get_added_tokens_decoder()
        self._settings = settings_in(folder, "special_tokens_map.json") | settings_in(folder, "tokenizer_config.json")
        self._named = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in self._settings.items()
            if name.endswith("_token") and token is not None
        }

    def end_tokens(self) -> list[int]:
        """The model's, and the tokenizer's own: a model that was tuned to chat may declare only its base's."""
        word = self._named.get("eos_token")
        own = self._tokenizer.token_to_id(word) if isinstance(word, str) else None
        return end_tokens(self._folder) + ([] if own is None else [own])

    def encode(self, text: str, system: str | None = None, *, chat: bool = True) -> list[int]:
        """As a user's turn if `chat` is set and there is a template, or else as text to be continued."""
        if re.search(r"[\ud800-\udfff]", text + (system or "")):
            raise OnnxLoomError("The prompt has bytes that are not text in this system's encoding.")
        if (template := self._template() if chat else None) is None:
            if system is not None:
                raise OnnxLoomError("A system message needs a chat template, and none is in use.")
            return self._tokenizer.encode(text).ids
        # A message that quotes a special token must not end its turn, so the template gets the token's number.
        special = {token.content: id_ for id_, token in self._added.items() if token.special}
        quotes, mark = re.compile("|".join(map(re.escape, special)) or "(?!)"), uuid4().hex
        messages = [
            {"role": role, "content": quotes.sub(lambda found: f"{mark}{special[found[0]]}{mark}", content)}
            for role, content in (("system", system), ("user", text))
            if content is not None
        ]
        ids = []
        for number, piece in enumerate(self._rendered(template, messages).split(mark)):
            is_quote = self._tokenizer.encode_special_tokens = number % 2 == 1
            words = self._added[int(piece)].content if is_quote else piece
            ids += self._tokenizer.encode(words, add_special_tokens=False).ids
        return ids

    def decode(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """Each piece as soon as its characters are whole. The prompt decides whether the first begins with a space."""
        # The library's DecodeStream raises on a stray byte, and repeats a prompt that ends in U+FFFD.
        before, pending = prompt, list[int]()
        for token in tokens:
            pending.append(token)
            if (piece := self._text_after(before, pending)) and not piece.endswith("\N{REPLACEMENT CHARACTER}"):
                yield piece
                before, pending = pending, []
        if piece := self._text_after(before, pending):
            yield piece

    def _text_after(self, before: list[int], tokens: list[int]) -> str:
        known, text = self._tokenizer.decode(before), self._tokenizer.decode(before + tokens)
        # One stray byte spoils all the byte tokens next to it, and some of those may have been given out.
        return text[len(known) :] if text.startswith(known) else self._tokenizer.decode(tokens)

    def _template(self) -> str | None:
        if (path := self._folder / "chat_template.jinja").is_file():
            return path.read_text("utf-8-sig")
        template = self._settings.get("chat_template")
        if isinstance(template, list):
            return next((named["template"] for named in template if named["name"] == "default"), None)
        return template

    def _rendered(self, template: str, messages: list[dict[str, str]]) -> str:
        # The template is code from whoever made the model.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        environment.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
        try:
            compiled = environment.from_string(template)
            return compiled.render(messages=messages, add_generation_prompt=True, **self._named)
        except Exception as error:
            raise ModelError(f"The chat template in {quoted(self._folder)} failed: {sentence(error)}") from None


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)

"""`generate` writes what a loop of ordinary runs would, and the command does so in words."""

import json
import pickle
from collections import Counter
from functools import cache

import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from typer.testing import CliRunner

import onnxloom
from onnxloom import FeedError, InferenceSession, ModelError, generate
from onnxloom.cli.main import build_app
from onnxloom.generation.sampling import Sampler
from onnxloom.generation.text import TextCoder
from support.decoders import CONTEXT, KINDS, VOCABULARY, PlainLoop, decoder, first_past, step_feeds
from support.models import assert_same, parse
from support.native import normal

PROMPT = [3, 1, 4, 1, 5, 9, 2]
WORDS = ["<s>", "▁user", "▁system", "▁assistant", "▁\x1b", *(f"▁w{number}" for number in range(5, VOCABULARY))]
TEMPLATE = """{{ bos_token }}{% for message in messages %}
{% if message.content == 'w22' %}{{ raise_exception('not that word') }}{% endif %}
{% generation %} {{ message.role }} {{ message.content }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %} assistant{% endif %}"""


@cache
def session_of(kind):
    return InferenceSession(decoder(kind), engine="numpy")


def greedy(kind, prompt, count):
    plain, tokens, held = PlainLoop(session_of(kind), first_past(decoder(kind))), list(prompt), 0
    for _ in range(count):
        logits, held = plain.run(step_feeds(tokens[held:], held)), len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


@pytest.fixture
def folder(tmp_path):
    onnx.save(decoder("grouped"), tmp_path / "model.onnx")
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.enable_truncation(2)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path / "tokenizer_config.json", {"bos_token": {"content": "<s>"}, "chat_template": TEMPLATE})
    return tmp_path


def write(path, settings):
    path.write_text(json.dumps(settings), encoding="utf-8-sig")


@pytest.mark.parametrize("kind", KINDS)
def test_the_likeliest_tokens(kind):
    tokens = list(generate(session_of(kind), PROMPT, 12))
    assert tokens == greedy(kind, PROMPT, 12) and len(set(tokens)) > 2
    assert {*map(type, tokens)} == {int}


def test_a_model_with_no_past_reads_the_whole_text_again():
    text = """g (int64[1, S] input_ids) => (logits) {
        e = Gather(words, input_ids) sums = CumSum(e, one) wave = Sin(sums) logits = MatMul(wave, out)
    }"""
    words, out, tokens = normal(9, 4), normal(4, 9, seed=1), [2, 7]
    model = parse(text, words=words, out=out, one=1)
    for token in generate(InferenceSession(model, engine="numpy"), np.array([tokens]), 6):
        assert token == (np.sin(words[tokens].sum(0)) @ out).argmax()
        tokens.append(token)
    assert len(tokens) == 8


@pytest.mark.parametrize(
    ("head", "n_tokens"),
    [
        ("y = MatMul(e, out) b = Add(y, row) t = Tanh(b) logits = Mul(t, t)", 1),
        ("y = MatMul(e, out) shifted = CumSum(y, one) logits = Add(shifted, y)", 1),
        ("y = MatMul(e, out) logits = CumSum(y, one)", 5),
    ],
)
def test_a_prompt_computes_only_its_last_logits(head, n_tokens):
    text = f"g (int64[1, S] input_ids) => (logits) {{ e = Gather(words, input_ids) {head} }}"
    model = parse(text, words=normal(9, 4), out=normal(4, 9), row=normal(9), one=1)
    session, feeds = InferenceSession(model, engine="numpy"), {"input_ids": np.arange(5)[None]}
    got = session._stream({}, last_only="logits").run(None, feeds)
    assert_same(got, [session.run(None, feeds)[0][:, -n_tokens:]])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("generation_config.json", lambda end: {"eos_token_id": [99, end]}),
        ("config.json", lambda end: {"text_config": {"eos_token_id": end}}),
        ("genai_config.json", lambda end: {"model": {"eos_token_id": end}}),
    ],
)
def test_the_end_tokens_come_from_beside_the_model(tmp_path, name, settings):
    want, path = greedy("grouped", PROMPT, 8), tmp_path / "onnx" / "model.onnx"
    path.parent.mkdir()
    onnx.save(decoder("grouped"), path)
    write(tmp_path / name, settings(want[5]))
    session = InferenceSession(path, engine="numpy")
    assert list(generate(session, PROMPT, 8)) == want[: want.index(want[5])]
    assert list(generate(session, PROMPT, 8, stop=())) == want
    assert list(generate(session, PROMPT, 8, stop=want[0])) == []


def test_passing_the_context_length_is_an_error(folder):
    with pytest.raises(FeedError, match=f"has 101 tokens, and the model's context length is {CONTEXT}"):
        generate(session_of("concat"), [1] * (CONTEXT + 1))
    write(folder / "config.json", {"max_position_embeddings": 10})
    session, tokens = InferenceSession(folder / "model.onnx", engine="numpy"), []
    with pytest.raises(FeedError, match="filled the model's context length, which is 10"):
        tokens.extend(generate(session, PROMPT, None))
    assert tokens == greedy("grouped", PROMPT, 4) == list(generate(session, PROMPT, 4))


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ((1, None, None), [0.1, 0.4, 0.2, 0.3]),
        ((0.5, None, None), np.array([1, 16, 4, 9]) / 30),
        ((1, 2, None), [0, 4 / 7, 0, 3 / 7]),
        ((1, None, 0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
        ((1, 3, 0.75), [0, 4 / 7, 0, 3 / 7]),
        ((1e-300, 9, 1.0), [0, 1, 0, 0]),
    ],
)
def test_the_share_of_each_token_in_the_draws(settings, want):
    sampler, logits = Sampler(*settings, 0), np.float32([*np.log([1, 4, 2, 3]), -np.inf])
    counts = Counter(sampler.pick(logits) for _ in range(2000))
    assert counts.keys() == set(np.flatnonzero(want))
    np.testing.assert_allclose([counts[token] / 2000 for token in range(4)], want, atol=0.03)


def test_a_seed_repeats_the_draws():
    first, again, other = (list(generate(session_of("concat"), PROMPT, 9, temperature=3, seed=s)) for s in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ("Why?", {}, "token ids, not text"),
        ([], {}, "at least one token"),
        ([[1], [2]], {}, "one sequence"),
        ([[1], [2, 3]], {}, "one sequence"),
        ([1.5], {}, "integer token ids"),
        ([-1], {}, "none can be negative"),
        ([VOCABULARY], {}, "vocabulary has the ids 0 to 22"),
        ([1], {"temperature": np.nan}, "temperature"),
        ([1], {"top_k": 0}, "top_k"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"seed": -1}, "seed"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
        ([1], {"stop": ["."]}, "stop takes token ids"),
    ],
)
def test_what_generate_refuses(ids, options, message):
    with pytest.raises(onnxloom.OnnxLoomError, match=message):
        next(generate(session_of("concat"), ids, **options))


def test_a_model_that_is_no_decoder_and_logits_that_are_no_numbers():
    with pytest.raises(ModelError, match="this model takes 'x'"):
        generate(InferenceSession(parse("g (float x) => (logits) { logits = Neg(x) }"), engine="numpy"), [1])
    with pytest.raises(onnxloom.RunError, match="logits hold nan"):
        Sampler(0, None, None, None).pick(np.float32([1, np.nan, 2]))


def test_a_prompt_goes_through_the_chat_template(folder):
    assert TextCoder(folder).encode("w7 w8", "w9") == [0, 2, 9, 1, 7, 8, 3]
    assert TextCoder(folder).encode("w7 w8", chat=False) == [0, 7, 8]
    (folder / "chat_template.jinja").write_text("w5 {{ messages[0].content }}")
    assert TextCoder(folder).encode("w7") == [5, 7]


def test_a_special_token_in_a_message_stays_text(folder):
    tokenizer = Tokenizer(models.BPE({"a": 0, "<": 1, "s": 2, ">": 3}, []))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("<s>{{ messages[0].content }}<s>")
    assert TextCoder(folder).encode("a<s>a") == [4, 0, 1, 2, 3, 0, 4]


def test_the_command_prints_the_answer(folder):
    result = CliRunner().invoke(build_app(), ["generate", str(folder), "-", "--max-new-tokens=30"], input="w7 w8")
    tokens = greedy("grouped", [0, 1, 7, 8, 3], 30)
    want = "".join(WORDS[token] for token in tokens if token).replace("▁", " ").replace("\x1b", r"\x1b")
    assert (result.exit_code, result.stdout) == (0, want + "\n")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("model.onnx", None, "has no .onnx file"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "{", "tokenizer.json' cannot be read"),
        ("tokenizer_config.json", "[]", "holds no JSON object"),
        ("README.md", "", "failed: not that word"),
    ],
)
def test_the_command_names_what_is_wrong_with_a_folder(folder, name, text, message):
    if text is None:
        (folder / name).unlink()
    else:
        (folder / name).write_text(text)
    result = CliRunner().invoke(build_app(), ["generate", str(folder), "w22"])
    assert result.exit_code == 1 and message in " ".join(result.stderr.split())


def test_the_end_tokens_outlast_a_change_of_directory_and_a_pickle(folder, monkeypatch):
    want = greedy("grouped", PROMPT, 8)
    write(folder / "config.json", {"eos_token_id": want[5]})
    monkeypatch.chdir(folder)
    session = InferenceSession("model.onnx", engine="numpy")
    monkeypatch.chdir(folder.parent)
    for own in (session, pickle.loads(pickle.dumps(session))):
        assert list(generate(own, PROMPT, 8)) == want[: want.index(want[5])]


@pytest.mark.parametrize(
    ("prompt", "written", "pieces"),
    [
        ("a\n", "😀é a".encode(), ["😀", "é", " ", "a"]),
        ("a\n", b"\xe2 a", ["\ufffd ", "a"]),
        ("a", "€".encode() + b"\xf0a", ["€", "\ufffda"]),
        ("a\ufffd", b"aa", ["a", "a"]),
        ("a", "a\ufffd".encode(), ["a", "\ufffd"]),
    ],
)
def test_characters_that_come_byte_by_byte(tmp_path, prompt, written, pieces):
    words = {f"<0x{byte:02X}>": byte for byte in range(256) if byte not in b"a "} | {"a": ord("a"), " ": ord(" ")}
    tokenizer = Tokenizer(models.BPE(words, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    coder = TextCoder(tmp_path)
    assert list(coder.decode(coder.encode(prompt), written)) == pieces


def test_a_prompt_in_another_encoding_is_refused(folder):
    with pytest.raises(onnxloom.OnnxLoomError, match="bytes that are not text"):
        TextCoder(folder).encode(b"caf\xe9".decode(errors="surrogateescape"))


def test_the_command_ends_at_the_tokenizers_end_token_in_a_folder_with_no_configuration(folder):
    tokens = greedy("grouped", [0, 7], 8)
    write(folder / "tokenizer_config.json", {"eos_token": WORDS[tokens[5]]})
    result = CliRunner().invoke(build_app(), ["generate", str(folder), "w7", "--max-new-tokens=8"])
    want = "".join(WORDS[token] for token in tokens[: tokens.index(tokens[5])] if token)
    assert (result.exit_code, result.stdout) == (0, want.replace("▁", " ").replace("\x1b", r"\x1b") + "\n")


def test_the_command_escapes_what_its_output_cannot_encode(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    result = CliRunner(charset="cp1252").invoke(build_app(), ["generate", str(folder), "w7", "--max-new-tokens=3"])
    want = "".join(WORDS[token] for token in greedy("grouped", [0, 1, 7, 3], 3) if token)
    assert (result.exit_code, result.stdout) == (0, ascii(want)[1:-1] + "\n")


def test_a_decoder_is_compiled_for_its_stream_alone(compilations):
    list(generate(decoder("attention"), PROMPT, 3))
    assert len(compilations) == 1


def test_a_token_past_the_vocabulary_is_named(engine):
    text = "g (int64[1, S] input_ids) => (logits) { e = Gather(words, input_ids) logits = MatMul(e, out) }"
    session = InferenceSession(parse(text, words=normal(9, 4), out=normal(4, 9)), engine=engine)
    with pytest.raises(FeedError, match="the token id 9, and the model's vocabulary has the ids 0 to 8"):
        next(generate(session, [2, 9, 1]))


@pytest.mark.parametrize("n_written", [9, 7])
def test_so_is_one_that_a_quantized_embedding_would_read_as_zeros(n_written):
    text = """g (int64[1, S] input_ids) => (logits) {
        e = com.microsoft.GatherBlockQuantized <bits = 8, block_size = 16> (words, input_ids, scales)
        logits = MatMul(e, out)
    }"""
    model = parse(text, words=np.ones((9, 16), np.uint8), scales=normal(9, 1), out=normal(16, n_written))
    session = InferenceSession(model, engine="numpy")
    assert len(list(generate(session, [2, 8], 1))) == 1
    with pytest.raises(FeedError, match="The prompt has the token id 9"):
        next(generate(session, [2, 9, 1]))

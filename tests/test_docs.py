"""The examples of the README and the manual run, and their links lead somewhere."""

import itertools
import re
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import typer
from typer.testing import CliRunner

import onnxloom
from onnxloom import backend, estimators
from onnxloom.cli.main import build_app

ROOT = Path(__file__).parents[1]
FENCE = re.compile(r"^```(.*)\n((?s:.*?))^```$", re.MULTILINE)
COMMAND = re.compile(r"^(\$ )?(?:\.venv/bin/)?onnxloom (.*)\n(?(1)(?:([^$\n].*))?)", re.MULTILINE)
SHELLS = ("", "sh", "bash", "console")
each_page = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)


class Block(NamedTuple):
    language: str
    code: str
    line: int


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    return [Block(match[1], match[2], text.count("\n", 0, match.start(2))) for match in FENCE.finditer(text)]


def prose_of(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def check_command(line, first_line_shown):
    """Runs the command if its files are here. Of one on made-up files, or on a cluster, only the options are read."""
    words = list(itertools.takewhile(lambda word: word not in ("|", ">"), shlex.split(line, comments=True)))
    files = itertools.takewhile(lambda word: not word.startswith("-"), words[1:])
    if "--scheduler" in words or not all(Path(name).exists() for name in files):
        assert "examples/" not in words[1], f"onnxloom {line}: a file is missing"
        typer.main.get_command(build_app()).commands[words[0]].make_context(words[0], words[1:])
        return
    result = CliRunner().invoke(build_app(), words)
    # A difference or a refusal ends with status 1, which is right if it is what the page shows.
    as_shown = result.exit_code == 1 and first_line_shown in result.output.splitlines()[:1]
    assert result.exit_code == 0 or as_shown, f"onnxloom {line}\n{result.output}"


@each_page
def test_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks_of(page):
        if block.language.startswith("python"):
            code = compile("\n" * block.line + block.code, page, "exec")
            # tests/training/test_training_page.py has the files for a job.
            if block.language not in ("python notest", "python job"):
                exec(code, namespace)
        elif block.language in SHELLS:
            for _, line, shown in COMMAND.findall(block.code.replace("\\\n", " ")):
                check_command(line, shown or None)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_reference_has_every_public_name_and_command():
    names = {*onnxloom.__all__, *estimators.__all__, *backend.__all__, *typer.main.get_command(build_app()).commands}
    code = " ".join(re.findall(r"`([^`\n]*)`", prose_of(ROOT / "docs" / "api.md")))
    assert not names.difference(re.findall(r"\w+", code))


def test_the_stages_are_as_the_compiler_prints_them():
    blocks, namespace = blocks_of(ROOT / "docs" / "architecture.md"), {}
    exec(next(block.code for block in blocks if block.language == "python"), namespace)
    shown = {block.language.removeprefix("text "): block.code for block in blocks if block.language.startswith("text ")}
    assert [*shown] == ["graph", "lower", "loops", "schedule"]
    for stage, text in shown.items():
        printed = onnxloom.to_text(namespace["model"], stage=stage, target="x86_64-linux-avx2")
        assert re.sub(r"kernel_\w+", "", printed) == re.sub(r"kernel_\w+", "", text.rstrip())

"""What has been released stays: fixtures/public_interface.txt pins it. Additions pass, and changes fail."""

import inspect
import operator
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import onnxloom
from onnxloom import backend, estimators
from onnxloom.cli.failures import _EXTRAS
from onnxloom.cli.main import build_app
from support.inspection import scaled_tree
from support.models import parse
from support.tables import digits_model, saved

ROOT = Path(__file__).parents[1]
WINE, WINES = str(ROOT / "examples" / "wine.onnx"), str(ROOT / "examples" / "wine.csv")
COMMANDS = typer.main.get_command(build_app()).commands
PINNED = (ROOT / "tests" / "fixtures" / "public_interface.txt").read_text(encoding="utf-8")
ENTRIES = [" ".join(entry.split()) for entry in re.findall(r"^[^#\s].*(?:\n .*)*", PINNED, re.MULTILINE)]
EMPTY = inspect.Parameter.empty


@pytest.fixture(scope="module")
def public():
    """The package, and an object of each kind that its functions return, under the fixture's names."""
    model = parse("g (float[N,K] x) => (y) { h = MatMul(x, w)\n y = Log(h) }", w=-np.ones((2, 1), "f4"))
    feeds, session = {"x": np.ones((3, 2), "f4")}, onnxloom.InferenceSession(model, engine="numpy")
    shapes, profile = onnxloom.infer_shapes(model), session.profile(feeds)
    comparison = onnxloom.compare(model, feeds, engines=["numpy"], expected=[np.zeros((3, 1), "f4")])
    tree, rows, _ = scaled_tree()
    precision = onnxloom.check_precision(tree, {"X": rows})
    return SimpleNamespace(
        onnxloom=onnxloom,
        session=session,
        stream=session.stream({}),
        argument=session.get_inputs()[0],
        metadata=session.get_modelmeta(),
        error=onnxloom.RunError(""),
        prepared=backend.prepare(model, engine="numpy"),
        shapes=shapes,
        result=shapes["y"],
        dim=shapes["y"].shape[0],
        constraint=shapes.constraints[0],
        note=onnxloom.infer_shapes(parse("g (float x) => (y) { y = local.Unknown(x) }")).notes[0],
        overview=onnxloom.show(model),
        summary=onnxloom.summarize(rows),
        trace=session.trace(feeds),
        profile=profile,
        cost=profile.nodes[0],
        comparison=comparison,
        difference=comparison.first_difference,
        precision=precision,
        finding=precision.findings[0],
        weight=estimators.list_weights(model)[0],
        regressor=estimators.OnnxRegressor(model, max_iter=1, engine="numpy").fit(-feeds["x"], np.ones(3)),
    )


def signature_of(text):
    return inspect.signature(eval(f"lambda {text}: None"))


def broken_calls(old, new):
    """How a call that was right for the signature `old` could fail, or mean something else, for `new`."""
    faults = [f"{name} is new and required" for name in required(new) - required(old)]
    for position, (name, was) in enumerate(old.parameters.items()):
        now = new.parameters.get(name)
        if now is None:
            faults.append(f"{name} is gone")
        elif was.kind == was.KEYWORD_ONLY and now.kind not in (now.KEYWORD_ONLY, now.POSITIONAL_OR_KEYWORD):
            faults.append(f"{name} is no keyword")
        elif was.kind == was.POSITIONAL_OR_KEYWORD and (now.kind, [*new.parameters].index(name)) != (
            was.kind,
            position,
        ):
            faults.append(f"{name} has moved")
        elif was.default is not EMPTY and now.default != was.default:
            faults.append(f"{name} has another default")
    return faults


def required(signature):
    named = (p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return {parameter.name for parameter in named if parameter.default is EMPTY}


@pytest.mark.parametrize(
    ("new", "breaks"),
    [
        ("a, b=1, *, c=2", False),
        ("a=0, b=1, d=3, c=2, *, e=4", False),
        ("a, *, c=2", True),
        ("a, b=2, *, c=2", True),
        ("a, b, *, c=2", True),
        ("a, *, b=1, c=2", True),
        ("a, d=0, b=1, *, c=2", True),
        ("a, b=1, *, c=2, d", True),
    ],
)
def test_only_additions_keep_a_signature(new, breaks):
    assert bool(broken_calls(signature_of("a, b=1, *, c=2"), signature_of(new))) == breaks


def test_names_and_signatures_stay(public):
    faults = {}
    for entry in (entry for entry in ENTRIES if not entry.startswith("$")):
        path, called, rest = re.fullmatch(r"([\w.]+)([(:]?) ?(.*?)\)?", entry).groups()
        owner, _, name = path.rpartition(".")
        if inspect.ismodule(module := owner and operator.attrgetter(owner)(public)):
            assert name in module.__all__, path
        found = operator.attrgetter(path)(public)
        if called == "(":
            faults[path] = broken_calls(signature_of(rest), inspect.signature(found))
        else:
            faults[path] = [f"{member} is gone" for member in rest.split() if not hasattr(found, member)]
    assert len(faults) > 100
    assert not {path: found for path, found in faults.items() if found}


@pytest.mark.parametrize("entry", [entry for entry in ENTRIES if entry.startswith("$")], ids=lambda e: e.split()[2])
def test_a_command_keeps_its_arguments_and_flags(entry):
    _, _, name, *words = entry.split()
    arguments = [p for p in COMMANDS[name].params if p.param_type_name == "argument"]
    options = [p for p in COMMANDS[name].params if p.param_type_name == "option"]
    spellings = [{flag + "=" * (not p.is_flag) for flag in (*p.opts, *p.secondary_opts)} for p in options]
    flags = {word.strip("[]") for word in words if word.lstrip("[").startswith("-")}
    assert flags <= set().union(*spellings)
    assert all(forms.intersection(words) for p, forms in zip(options, spellings, strict=True) if p.required)
    positions = [word for word in words if word.strip("[]") not in flags]
    assert [p.name.upper() for p in arguments[: len(positions)]] == [word.strip("[]") for word in positions]
    assert all(p.name.upper() in positions for p in arguments if p.required)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_examples_that_the_command_accepts(name):
    text = CliRunner().invoke(build_app(), [name, "--help"]).stdout
    examples = re.findall(rf"^ +onnxloom {name} (.*)", text.partition("Example")[2], re.MULTILINE)
    assert examples
    for example in examples:
        COMMANDS[name].make_context(name, shlex.split(example, comments=True))


@pytest.mark.parametrize(
    ("package", "extra", "arguments"),
    [
        ("onnxruntime", "compare", ["compare", WINE, WINES, "--keep=id"]),
        ("tokenizers", "generate", ["generate", "g.onnx", "Why?"]),
        ("graphviz", "plot", ["show", WINE, "-o", "graph.svg"]),
        ("matplotlib", "plot", ["train", "g.onnx", "data.csv", "--target=y", "-o", "out.onnx", "--plot=loss.png"]),
    ],
)
def test_a_missing_extra_says_what_to_install(package, extra, arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(digits_model(), tmp_path, "g.onnx")
    Path("data.csv").write_text("a,b,c,y\n1,2,3,0.5\n")
    for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "onnxloom.generation.text", raising=False)
    result = CliRunner().invoke(build_app(), arguments)
    assert result.exit_code == 1 and f"pip install 'onnxloom[{extra}]'" in result.stderr


def test_messages_name_each_extra_and_no_other():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    assert {*re.findall(r"onnxloom\[(\w+)\]", source), *_EXTRAS.values()} == declared.keys() - {"test", "lint", "bench"}


def test_the_core_needs_no_extra():
    script = f"""
import sys
class Uninstalled:
    def find_spec(name, *_):
        if name in {[*_EXTRAS, "gguf", "pandas", "polars"]}:
            raise ModuleNotFoundError(name, name=name)
sys.meta_path.insert(0, Uninstalled)
from onnxloom import *
from onnxloom.cli.main import main
main()
"""
    done = subprocess.run([sys.executable, "-c", script, "run", WINE, WINES, "--keep=id"], capture_output=True)
    assert (done.returncode, done.stderr, len(done.stdout.splitlines())) == (0, b"", 179)

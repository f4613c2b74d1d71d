"""Finding out what the processor can do, and what code for each system asks of it."""

import platform
from pathlib import Path

import pytest

import onnxloom
from onnxloom.compiler.llvm import link
from onnxloom.compiler.targets import processor
from onnxloom.compiler.targets.target import Target, host_target
from onnxloom.runtime import programs
from support.models import assert_same, parse, run
from support.native import normal

WAVES = """g (float[N] x, double[N] d) => (y, z) {
    s = Sin(x) c = Cos(x) y = Add(s, c)
    t = Sin(d) u = Cos(d) z = Add(t, u)
}"""
FEEDS = {"x": normal(5), "d": normal(5, dtype=float)}


def test_the_architecture_is_that_of_this_python(monkeypatch):
    own = host_target()
    monkeypatch.setattr(platform, "machine", lambda: "ARM64" if own.architecture == "x86_64" else "AMD64")
    assert host_target.__wrapped__() == own


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="Linux is the witness")
def test_the_processor_itself_tells_of_avx_vnni():
    assert processor.has("AVX_VNNI") == ("avx_vnni" in Path("/proc/cpuinfo").read_text().split())


def test_a_missing_function_is_named_and_the_session_answers(monkeypatch):
    linked = link.link
    monkeypatch.setattr(link, "link", lambda *given: linked(*given)._replace(imports={"no_such_function": 0}))
    with pytest.warns(RuntimeWarning, match="C library has no function no_such_function"):
        assert_same(run(parse(WAVES), FEEDS, "compiled"), run(parse(WAVES), FEEDS))


@pytest.mark.parametrize(
    "target", [Target("dotprod", "macos"), Target("avx2", "macos"), Target("avx2", "windows")], ids=str
)
def test_code_for_other_systems_calls_only_standard_c(monkeypatch, target):
    class LinkedError(onnxloom.OnnxLoomError):
        pass

    def stop(*given):
        raise LinkedError(" ".join(sorted(linked(*given).imports)))

    linked = link.link
    monkeypatch.setattr(link, "link", stop)
    monkeypatch.setattr(programs, "host_target", lambda: target)
    with pytest.raises(LinkedError, match=r"^cos cosf sin sinf$"):
        run(parse(WAVES), FEEDS, "compiled")

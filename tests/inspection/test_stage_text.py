"""`to_text(stage=)` and `show --stage`."""

import re

import numpy as np
import onnx
import pytest

import onnxloom
from onnxloom.compiler.pipeline import STAGES
from support.models import parse
from support.native import normal
from support.programs import TARGET
from support.tables import onnxloom_command

LAYER = parse("g (float[N, 4] x) => (y) { p = MatMul(x, w) q = Add(p, b) y = Relu(q) }", w=normal(4, 3), b=normal(3))
CONTROL = parse(
    """g (float[N] x, int64 n, bool c, string[N] s) => (y, t) {
        t = StringConcat(s, s)
        g = Loop(n, , x) <body = b (int64 i, bool go, a) => (on, z) { on = Identity(go) z = Concat <axis = 0> (a, x) }>
        y = If(c) <then_branch = p () => (u) { m = Greater(g, zero) u = Compress(g, m) },
                   else_branch = q () => (v) { v = Neg(x) }>
    }""",
    zero=np.float32(0),
)


def test_loops_show_what_was_fused():
    assert onnxloom.to_text(LAYER, stage="loops", target=TARGET).splitlines() == [
        "program(x: float32[n0, 4]) -> (y):",
        "  native, on blocks of the n0 rows:",
        "    # MatMul p, Add q, Relu y",
        "    constant c0: float32[3]",
        "    constant c1: float32[4, 3]",
        "    buffer y: float32[n0, 3]",
        "    for i0 < n0, i1 < 3:",
        "      v0 = sum over k0 < 4:",
        "        x[i0, k0] * c1[k0, i1]",
        "      v1 = v0 + c0[i1]",
        "      y[i0, i1] = select(v1 < 0.0, 0.0, v1)",
    ]


@pytest.mark.parametrize("stage", ["lower", *(stage.__name__ for stage in STAGES)])
def test_every_stage_prints_control_flow_and_is_the_same_each_time(stage):
    text = onnxloom.to_text(CONTROL, stage=stage)
    for line in (r"t = host StringConcat\(s, s\)  # ", r"for .* while ", r"if \w+\[\]:", "else:", "measure ", "move "):
        assert re.search(f"^ +{line}", text, re.MULTILINE), line
    assert text == onnxloom.to_text(CONTROL, stage=stage)


@pytest.mark.parametrize(("target", "instruction"), [(TARGET, "vfmadd"), ("aarch64-linux", "fmla")])
def test_the_code_of_each_kernel_that_the_schedule_names(target, instruction):
    schedule, llvm, assembly = (
        onnxloom.to_text(LAYER, stage=stage, target=target) for stage in ("schedule", "llvm", "assembly")
    )
    names = re.findall(r"kernel_\w+", schedule)
    assert names and all(name in llvm and name in assembly for name in names)
    assert "register tile" in schedule and "define " in llvm and instruction in assembly


def test_a_models_names_cannot_pass_for_lines_or_buffers():
    model = parse("g (float[N] t0) => (y) { y = Softmax(t0) }")
    model.graph.node[0].name = "a\n  guard \x1b[2J"
    text = onnxloom.to_text(model, stage="loops")
    assert "\x1b" not in text and "\n  guard" not in text and "'t0'[" in text


def test_errors_name_their_cause():
    with pytest.raises(onnxloom.OnnxLoomError, match=r"no stage 'loop'.*'loops'"):
        onnxloom.to_text(LAYER, stage="loop")
    with pytest.raises(onnxloom.ModelError, match="declares no type or rank for 'x'"):
        onnxloom.to_text(parse("g (float[] x) => (y) { y = Neg(x) }"), stage="loops")


def test_the_command(tmp_path):
    onnx.save(LAYER, path := tmp_path / "layer.onnx")
    shown = onnxloom_command("show", path, "--stage", "schedule", "--target", TARGET)
    assert shown.stdout.strip() == onnxloom.to_text(LAYER, stage="schedule", target=TARGET)

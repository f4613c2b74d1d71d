"""A new target is one row of the table: what the row leaves out takes a portable form, with the same answers."""

import re

import numpy as np
import pytest

import onnxloom
from onnxloom.compiler.entry.table import entries
from onnxloom.compiler.llvm.objects import object_file
from onnxloom.compiler.targets.levels import LEVELS, Level
from onnxloom.compiler.targets.naming import target_named
from onnxloom.compiler.targets.target import Target, host_target
from onnxloom.runtime import programs
from onnxloom.shipping.cargo import cargo_of
from support.forests import random_forest
from support.models import parse
from support.native import check_native, kernels_run, normal

SPECIAL = re.compile(r"@llvm\.(x86|aarch64|prefetch)|\basm\b|\bhalf\b|(load|store|getelementptr) ptr\b")


def mixed_model():
    """Prefetched weights, a long sum, integer products and 16-bit floats, with work enough for two threads."""
    text = """g (float[64, 600] x, uint8[N, 70] q, float16[N] h) => (y, z, f, g) {
        y = MatMul(x, w) z = MatMulInteger(q, v) f = Cast <to = 1> (h) g = Cast <to = 10> (x)
    }"""
    rng = np.random.default_rng(0)
    model = parse(text, w=normal(600, 960) / 25, v=rng.integers(-128, 128, (70, 21), np.int8))
    feeds = {"x": normal(64, 600), "q": rng.integers(0, 256, (13, 70), np.uint8), "h": normal(13, dtype=np.float16)}
    return model, feeds


def forest_model():
    forest = random_forest(1, size=(4, 20, 0), aggregate="SUM", op_type="TreeEnsembleRegressor", dtype=np.float32)
    return forest.model(), {"X": normal(600, forest.n_features)}


MODELS = pytest.mark.parametrize("make", [mixed_model, forest_model])


@pytest.fixture
def plain(monkeypatch):
    """A row with no ability, whose code this machine can run. It claims short pointers, so it moves them as words."""
    host = host_target()
    own = host.abilities
    row = Level(own.architecture, own.cpu, own.platforms, own.features, relocations=own.relocations, pointer_bytes=4)
    monkeypatch.setitem(LEVELS, "plain", row)
    monkeypatch.setattr(programs, "host_target", lambda: Target("plain", host.system))
    return Target("plain", host.system)


@MODELS
def test_a_row_with_no_ability_gives_the_same_answers(plain, make):
    model, feeds = make()
    check_native(model, feeds, threads=2)
    assert not SPECIAL.search(onnxloom.to_text(model, stage="llvm", target="plain"))


def test_a_row_with_no_ability_runs_tiled_groups(plain):
    model = parse("g (float[3000, 8] q, float[8, N] k, float[N, 8] v) => (y) { s = MatMul(q, k) y = MatMul(s, v) }")
    feeds = {"q": normal(3000, 8), "k": normal(8, 50), "v": normal(50, 8)}
    assert "native:tiled" in kernels_run(check_native(model, feeds, atol=1e-4), feeds)


def test_the_entry_code_asks_the_table_too(plain):
    assert SPECIAL.search(entries(host_target())[0].module.text)
    assert not SPECIAL.search(entries(plain)[0].module.text)


@MODELS
def test_the_row_for_webassembly_compiles(tmp_path, make):
    target = target_named("wasm32-simd128")
    cargo = cargo_of(make()[0], target, tmp_path, zipmap=False)
    for module in {code.module for code in cargo.functions}:
        assert object_file(module, target.platform.shipped_triple).startswith(b"\0asm")

"""What is written, for which systems, and what is refused."""

import base64
import csv
import hashlib
import importlib.util
import re
import shutil
import struct
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest

import onnxloom
from onnxloom.compiler.targets import processor
from onnxloom.compiler.targets.naming import target_named
from onnxloom.compiler.targets.target import host_target
from support.models import parse
from support.native import normal
from support.shipped import CError, CModel, shipped_package, unpacked_wheel

ROOT = Path(__file__).parents[2]
WINE = ROOT / "examples" / "wine.onnx"
C_FUNCTIONS = {
    f"m_{name}"
    for name in (
        "input",
        "output",
        "open",
        "run",
        "run_selected",
        "set_threads",
        "message",
        "close",
        "column_at",
        "set_number",
        "set_text",
    )
}
WHEEL_FUNCTIONS = {"onnxloom_function", "onnxloom_missing_feature"}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's loader")


def layer():
    return parse("g (float[N, 64] x) => (y) { p = MatMul(x, w) s = Sin(p) y = Round(s) }", w=normal(64, 600))


def text_at(data, start):
    return data[start : data.index(0, start)].decode()


def elf_exports(data):
    (first,), (count,) = struct.unpack_from("<Q", data, 0x28), struct.unpack_from("<H", data, 0x3C)
    sections = list(struct.iter_unpack("<IIQQQQIIQQ", data[first : first + 64 * count]))
    _, _, _, _, start, size, names, *_ = next(section for section in sections if section[1] == 11)
    symbols = struct.iter_unpack("<IBBHQQ", data[start : start + size])
    machine = {62: "x86_64", 183: "aarch64"}[data[18]]
    return machine, {text_at(data, sections[names][4] + name) for name, _, _, section, _, _ in symbols if section}


def mach_exports(data):
    place = 32
    while (command := struct.unpack_from("<6I", data, place))[0] != 2:
        place += command[1]
    _, _, start, count, names, _ = command
    symbols = struct.iter_unpack("<IBBHQ", data[start : start + 16 * count])
    machine = {7: "x86_64", 12: "aarch64"}[data[4]]
    exported = {text_at(data, names + name + 1) for name, kind, *_ in symbols if kind == 0x0F}
    # The linker adds these to every library.
    return machine, exported - {"__dso_handle", "_mh_dylib_header"}


def pe_exports(data):
    (header,) = struct.unpack_from("<I", data, 0x3C)
    machine, n_sections, optional_size = struct.unpack_from("<HH12xH", data, header + 4)
    sections = [struct.unpack_from("<8x4I", data, header + 24 + optional_size + 40 * i) for i in range(n_sections)]

    def offset(address):
        return next(address - start + raw for size, start, _, raw in sections if start <= address < start + size)

    count, names = struct.unpack_from("<24xI4xI", data, offset(*struct.unpack_from("<I", data, header + 24 + 112)))
    addresses = struct.unpack_from(f"<{count}I", data, offset(names))
    return {0x8664: "x86_64"}[machine], {text_at(data, offset(address)) for address in addresses}


@pytest.mark.elsewhere
@pytest.mark.parametrize(
    ("target", "tag", "exports"),
    [
        ("x86_64-linux-baseline", "manylinux_2_17_x86_64", elf_exports),
        ("x86_64-linux-avx512vnni", "manylinux_2_17_x86_64", elf_exports),
        ("aarch64-linux", "manylinux_2_17_aarch64", elf_exports),
        ("aarch64-macos", "macosx_11_0_arm64", mach_exports),
        ("x86_64-windows", "win_amd64", pe_exports),
    ],
)
def test_other_systems_get_their_format_and_only_the_interface(target, tag, exports, tmp_path):
    (wheel,) = onnxloom.compile(WINE, tmp_path, target=target)
    archive, architecture = zipfile.ZipFile(wheel), target.partition("-")[0]
    (library,) = (name for name in archive.namelist() if name.endswith((".so", ".dylib", ".dll")))
    assert wheel.name.endswith(f"{tag}.whl")
    assert exports(archive.read(library)) == (architecture, WHEEL_FUNCTIONS)
    library = onnxloom.compile(layer(), tmp_path, to="c", name="m", target=target)[1].read_bytes()
    assert exports(library) == (architecture, C_FUNCTIONS)
    assert all(int(minor) <= 17 for minor in re.findall(rb"GLIBC_2\.(\d+)", library))


def test_a_wheel_lists_its_files_and_needs_numpy_alone(tmp_path):
    (wheel,) = onnxloom.compile(WINE, tmp_path, name="My_Wine", version="1.2")
    archive, info = zipfile.ZipFile(wheel), "my_wine-1.2.dist-info"
    assert re.findall(r"Requires-Dist: (\w+)", archive.read(f"{info}/METADATA").decode()) == ["numpy"]
    *rows, last = csv.reader(archive.read(f"{info}/RECORD").decode().splitlines())
    assert [row[0] for row in (*rows, last)] == archive.namelist()
    for path, digest, size in rows:
        expected = base64.urlsafe_b64encode(hashlib.sha256(data := archive.read(path)).digest()).decode().rstrip("=")
        assert (digest, int(size)) == (f"sha256={expected}", len(data))


@on_linux
def test_a_wheel_runs_on_threads_where_no_memory_may_become_executable(tmp_path):
    code = f"""
        import ctypes, pickle, sys, numpy as np
        ctypes.CDLL(None).prctl(65, 1, 0, 0, 0)
        before = set(sys.modules)
        import {unpacked_wheel(layer(), tmp_path)} as package
        feeds = {{"x": np.ones((5000, 64), np.float32)}}
        one, two = package.InferenceSession(threads=1), pickle.loads(pickle.dumps(package.InferenceSession(threads=2)))
        assert np.array_equal(one.run(None, feeds), two.run(None, feeds))
        imported = {{name.partition(".")[0] for name in sys.modules.keys() - before}}
        print(imported - sys.stdlib_module_names - {{"numpy"}})
    """
    printed = subprocess.check_output([sys.executable, "-Bc", textwrap.dedent(code)], cwd=tmp_path / "site", text=True)
    assert re.fullmatch(r"\{'shipped\d+'\}\n", printed)


@pytest.mark.skipif(host_target().architecture != "x86_64", reason="the levels are x86's")
def test_a_processor_that_lacks_a_feature_gets_a_message(tmp_path):
    level = "avxvnni" if host_target().level.startswith("avx512") else "avx512"
    if level == "avxvnni" and processor.has("AVX_VNNI"):
        pytest.skip("this processor has every feature")
    package = shipped_package(layer(), tmp_path, target=level)
    with pytest.raises(package.OnnxLoomError, match="this processor lacks AVX"):
        package.InferenceSession()
    with pytest.raises(CError, match="this processor lacks AVX"):
        CModel(layer(), tmp_path, target=level).run([normal(1, 64)])


@on_linux
def test_the_c_example_of_the_manual(tmp_path):
    (example,) = re.findall(r"```c\n(.*?)```", (ROOT / "docs" / "deploying.md").read_text(), re.DOTALL)
    (tmp_path / "main.c").write_text(example)
    onnxloom.compile(WINE, tmp_path / "dist", to="c")
    compiler = ["cc"] if shutil.which("cc") else [sys.executable, "-m", "ziglang", "cc"]
    flags = ["-Wall", "-Wextra", "-Werror", "main.c", "-Idist", "-Ldist", "-lwine", "-Wl,-rpath,dist", "-o", "main"]
    subprocess.run([*compiler, *flags], cwd=tmp_path, check=True)
    row = [[float(number) for number in re.findall(r"([\d.]+)f", example)[:13]]]
    (label,), (chances,) = onnxloom.InferenceSession(WINE).run(None, {"X": row})
    expected = "".join((f"{label}\n", *(f"{name} {chance:.3f}\n" for name, chance in chances.items())))
    assert subprocess.check_output(["./main"], cwd=tmp_path, text=True) == expected


def test_a_refusal_lists_each_node_and_writes_nothing(tmp_path):
    model = parse(
        "g (float[N] x) => (y, z) { [first] y = SplitToSequence(x) [second] z = StringNormalizer(t) }", t=["a"]
    )
    model.graph.input.append(model.graph.input[0])
    model.graph.input[1].name, model.graph.input[1].type.tensor_type.elem_type = "t", 8
    del model.graph.initializer[:]
    with pytest.raises(
        onnxloom.ModelError, match=r"SplitToSequence node 'first': the compiler has no rule.*\n.*'second'"
    ):
        onnxloom.compile(model, tmp_path / "dist")
    assert not (tmp_path / "dist").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"name": name}, "no identifier") for name in ("", "1a", "a-b", "a\n", "é", "../a", "a_", 3)),
        *(({"name": name}, "meaning in Python") for name in ("class", "json", "numpy")),
        *(({"target": name}, "no target") for name in ("", "riscv-linux", "aarch64-linux-avx2", "linux-macos")),
        ({"to": "rust"}, "'wheel', 'c' or 'js'"),
        ({"to": "js", "name": "net"}, "meaning in Node"),
        ({"to": "js", "version": "1.2"}, "npm package can have"),
        ({"to": "js", "target": "aarch64-linux"}, "does not go with 'js'"),
        ({"to": "c", "target": "wasm32"}, "does not go with 'c'"),
        ({"version": "1\nName: x"}, "version"),
    ],
)
def test_bad_arguments(options, message, tmp_path):
    with pytest.raises(onnxloom.OnnxLoomError, match=message):
        onnxloom.compile(WINE, tmp_path, **options)


def test_targets_by_name():
    names = ["arm64-darwin", "x86-64-windows-avx512", "aarch64-linux-neon", "AMD64-Linux"]
    expected = ["aarch64-macos-dotprod", "x86_64-windows-avx512", "aarch64-linux-neon", "x86_64-linux-avx2"]
    assert [str(target_named(name)) for name in names] == expected
    assert {str(target_named(name)) for name in ("wasm32", "web", "simd128")} == {"wasm32-web-simd128"}
    assert target_named("native") == host_target()


def test_a_missing_linker_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(onnxloom.OnnxLoomError, match=r"onnxloom\[compile\]"):
        onnxloom.compile(WINE, tmp_path)


def test_a_type_that_numpy_lacks_makes_no_wheel(tmp_path):
    with pytest.raises(onnxloom.ModelError, match="bfloat16, a type that NumPy alone lacks"):
        onnxloom.compile(parse("g (bfloat16[N] x) => (y) { y = Neg(x) }"), tmp_path)

"""Runs Windows' x64 Python under Wine, with onnxloom from this checkout: `python scripts/windows -m pytest tests`.

It needs Wine (Debian's packages wine and wine64), micromamba, and the `compile` extra. The first call sets up a folder,
which takes some minutes: `.venv/windows`, or the one in WINDOWS_DIR. The path /a/b is Z:/a/b there.
"""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import ziglang

CHECKOUT = Path(__file__).resolve().parents[2]
HOME = Path(os.environ.get("WINDOWS_DIR") or CHECKOUT / ".venv/windows").resolve()
PYTHON, PACKAGES = HOME / "python", HOME / "python/Lib/site-packages"
ZIG = Path(ziglang.__file__).with_name("zig")
VERSION = "3.12"
# pip reads markers for the system that it runs on, so it would miss colorama.
TEST_PACKAGES = ("pytest", "colorama", "onnxruntime")
RANDOM_BYTES = """
#include <windows.h>
#include <ntsecapi.h>

__declspec(dllexport) BOOL ProcessPrng(BYTE *bytes, SIZE_T count) { return RtlGenRandom(bytes, count); }
"""


def program(name: str, remedy: str) -> str:
    if (path := shutil.which(name)) is None:
        sys.exit(f"{name} is not installed. {remedy}")
    return path


def run(*command: object, **options: object) -> None:
    subprocess.run([str(word) for word in command], check=True, **options)


def install_python(wine: str) -> None:
    micromamba = program("micromamba", "It fetches Windows' Python from conda-forge.")
    shutil.rmtree(PYTHON, ignore_errors=True)
    source = ("--channel", "conda-forge", "--platform", "win-64")
    run(micromamba, "create", "--yes", "--quiet", "--prefix", PYTHON, *source, f"python={VERSION}")

    # Wine 8 aborts in this module, and Python does without it.
    (PYTHON / "DLLs/_wmi.pyd").unlink()
    # Nor has it the library that gives random bytes to packages written in Rust.
    (code := HOME / "random_bytes.c").write_text(RANDOM_BYTES)
    compiler = (ZIG, "cc", "-target", "x86_64-windows-gnu")
    run(*compiler, "-shared", code, "-ladvapi32", "-o", PYTHON / "bcryptprimitives.dll")
    run(wine, "winecfg", "-v", "win10")


def install_packages(requirements: list[str]) -> None:
    wheels = ("--platform", "win_amd64", "--python-version", VERSION, "--only-binary", ":all:")
    quiet = ("--quiet", "--disable-pip-version-check", "--no-compile")
    shutil.rmtree(PACKAGES, ignore_errors=True)
    run(sys.executable, "-m", "pip", "install", *quiet, *wheels, "--target", PACKAGES, *requirements)


def set_up(wine: str) -> None:
    """Each half is marked as done only once it is, and the packages follow pyproject.toml."""
    HOME.mkdir(parents=True, exist_ok=True)
    if not (python_mark := HOME / "python-installed").exists():
        install_python(wine)
        python_mark.touch()
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    requirements = [*project["dependencies"], *TEST_PACKAGES]
    packages_mark, wanted = PACKAGES / "requirements.txt", "\n".join(requirements)
    if not packages_mark.exists() or packages_mark.read_text() != wanted:
        install_packages(requirements)
        packages_mark.write_text(wanted)


def main() -> None:
    wine = program("wine", "On Debian: apt-get install wine wine64")
    # Without mscoree and mshtml, Wine does not offer to download .NET and a browser.
    os.environ.update(
        WINEPREFIX=str(HOME / "wine"), WINEDEBUG=os.environ.get("WINEDEBUG", "-all"), WINEDLLOVERRIDES="mscoree,mshtml="
    )
    set_up(wine)
    # NumPy and onnxruntime need the C and C++ libraries that came with Python, since Wine's own fall short.
    os.environ["WINEDLLOVERRIDES"] += ";ucrtbase,msvcp140,msvcp140_1=native,builtin"
    os.environ.update(
        WINEPATH=f"Z:{PYTHON};Z:{PYTHON}/Library/bin",
        PYTHONPATH=f"Z:{CHECKOUT}/src;Z:{Path(__file__).resolve().parent}/stand_ins",
        HOST_ZIG=str(ZIG),
        HOST_ZIG_CACHE=os.environ.get("ZIG_GLOBAL_CACHE_DIR") or str(Path.home() / ".cache/zig"),
        PYTHONPYCACHEPREFIX=f"Z:{HOME}/bytecode",
    )
    # Under Wine, Python does not start if its output is a file.
    command = [wine, PYTHON / "python.exe", *sys.argv[1:]]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as python:
        while output := python.stdout.read1():
            sys.stdout.buffer.write(output)
            sys.stdout.flush()
    sys.exit(python.returncode)


if __name__ == "__main__":
    main()

"""`replace_onnxruntime` changes a whole process, so its cases run in one of their own."""

import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
UNINSTALL = """
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = classmethod(lambda _, name, *rest: None if name == "onnxruntime" else find(name, *rest))
"""


@pytest.mark.parametrize("is_installed", [True, False])
def test_libraries_get_onnxloom(is_installed):
    script = f"""{"" if is_installed else UNINSTALL}
import onnxloom, pytest, sys
onnxloom.replace_onnxruntime()
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", {str(HERE / "replaced.py")!r}]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("skipped" in done.stdout) != is_installed

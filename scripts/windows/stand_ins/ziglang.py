"""Stands in for the ziglang package under Wine 8, where Windows' Zig cannot use its cache. It calls the host's Zig."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MOST_SECONDS = 900


def on_host(path: Path) -> str:
    return subprocess.check_output(["winepath", "--unix", path], text=True).strip()


with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
    folder, host_folder = Path(name), on_host(Path(name))
    caches = [f"ZIG_GLOBAL_CACHE_DIR={os.environ['HOST_ZIG_CACHE']}", f"ZIG_LOCAL_CACHE_DIR={host_folder}/zig"]
    command = shlex.join(["env", *caches, os.environ["HOST_ZIG"], *sys.argv[1:]])
    lines = [
        f"cd {shlex.quote(host_folder)}",
        f"(cd {shlex.quote(on_host(Path.cwd()))} && {command}) > output 2>&1",
        "echo $? > status",
        "mv status done",
    ]
    (folder / "link.sh").write_text("\n".join(lines), "utf-8", newline="\n")
    # Wine can start a program of the host, but cannot wait for it.
    subprocess.run(["start.exe", "/unix", "/bin/sh", f"{host_folder}/link.sh"], check=True)
    deadline = time.monotonic() + MOST_SECONDS
    while not (folder / "done").exists():
        if time.monotonic() > deadline:
            sys.exit("The host's Zig did not answer.")
        time.sleep(0.05)
    sys.stderr.buffer.write((folder / "output").read_bytes())
    sys.exit(int((folder / "done").read_text()))

"""Runs the npm packages that `onnxloom.compile` writes: in Node, or from a server of the test's own."""

import json
import shutil
import subprocess
import tarfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

import onnxloom

NODE = shutil.which("node")
_PRELUDE = """
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { FeedError, InferenceSession, OnnxLoomError, RunError, Tensor } from "shipped";
const given = JSON.parse(readFileSync(0, "utf8"));
const answer = (value) => console.log(JSON.stringify(value, (_, x) => (typeof x === "bigint" ? Number(x) : x)));
"""
_RUN_ALL = """
const session = await InferenceSession.create();
const answers = [];
for (const request of given) {
  const feeds = Object.fromEntries(request.map(([name, ...tensor]) => [name, new Tensor(...tensor)]));
  const results = await session.run(feeds);
  answers.push(session.outputNames.map((name) => ({ ...results[name], data: [...results[name].data] })));
}
answer(answers);
"""


def installed_package(model, folder, name="shipped", **options):
    """The package's folder, where npm would put it."""
    (package,) = onnxloom.compile(model, folder / "dist", to="js", name=name, **options)
    return unpacked(package, folder / "node_modules" / name)


def unpacked(package, folder):
    folder.mkdir(parents=True)
    with tarfile.open(package) as archive:
        for entry in archive:
            (folder / entry.name.removeprefix("package/")).write_bytes(archive.extractfile(entry).read())
    return folder


def in_node(folder, script, given=None):
    """The script has the package's exports, `assert` and `given`. This gives what it passes to `answer`."""
    (folder / "script.mjs").write_text(_PRELUDE + script, "utf-8")
    done = subprocess.run(
        [NODE, "script.mjs"], cwd=folder, input=json.dumps(given), capture_output=True, encoding="utf-8", check=False
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout or "null")


def answers_in_node(folder, all_feeds):
    def type_of(array):
        return "string" if array.dtype == object else array.dtype.name

    def array_of(tensor):
        return np.array(tensor["data"], tensor["type"].replace("string", "O")).reshape(tensor["dims"])

    requests = [[(name, type_of(x), x.ravel().tolist(), x.shape) for name, x in feeds.items()] for feeds in all_feeds]
    return [[*map(array_of, answer)] for answer in in_node(folder, _RUN_ALL, requests)]


class _QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def served(folder):
    """The folder's URL, on this machine."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_QuietHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()

"""Builds a page that scores a wine in the browser, and serves it on this machine. Needs `onnxloom[compile]`.

The page is static, so any web server can take its folder as it is.
"""

import shutil
import tarfile
import tempfile
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import onnxloom

HERE = Path(__file__).parent


def build(folder: Path) -> None:
    (folder / "wine").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        (package,) = onnxloom.compile(HERE / "wine.onnx", temporary, to="js")
        with tarfile.open(package) as archive:
            for entry in archive:
                (folder / "wine" / Path(entry.name).name).write_bytes(archive.extractfile(entry).read())
    shutil.copy(HERE / "wine_page.html", folder / "index.html")
    shutil.copy(HERE / "wine.csv", folder)


if __name__ == "__main__":
    build(page := Path("dist", "wine_page"))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=page)) as server:
        print(f"The page is in {page}. Open http://127.0.0.1:{server.server_port}/, and stop with Ctrl-C.", flush=True)
        with suppress(KeyboardInterrupt):
            server.serve_forever()

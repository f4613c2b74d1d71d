"""Chromium, driven by real key presses and clicks through its DevTools protocol on a pair of pipes."""

import base64
import itertools
import json
import os
import select
import shutil
import subprocess

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_PATIENCE_SECONDS = 120
_KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, "Backspace": 8, "F5": 116}
_KEY_CODES |= {"ArrowLeft": 37, "ArrowUp": 38, "ArrowRight": 39, "ArrowDown": 40}
CONTROL, SHIFT = 2, 8
_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--disable-extensions", "--remote-debugging-pipe"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


class Browser:
    """One tab of 1280 x 800. An exception in the page fails the next call."""

    def __init__(self, folder, scale=1):
        self._folder, self._numbers, self._unread, self._session = folder, itertools.count(1), b"", None
        flags = [*_FLAGS, f"--user-data-dir={folder / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
        # Chromium reads descriptor 3 and writes descriptor 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", CHROMIUM, *flags, "about:blank"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self._session = self.call("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]
        self.call("Page.enable")
        self.call("Runtime.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        self.call("Emulation.setDeviceMetricsOverride", width=1280, height=800, deviceScaleFactor=scale, mobile=False)

    def close(self):
        # It ends when its pipe does.
        self._process.stdin.close()
        try:
            self._process.wait(_PATIENCE_SECONDS)
        finally:
            self._process.kill()
            self._process.stdout.close()

    def call(self, method, **params):
        message = {"id": next(self._numbers), "method": method, "params": params}
        self._process.stdin.write(
            json.dumps(message | {"sessionId": self._session} if self._session else message).encode() + b"\0"
        )
        while (reply := self._receive()).get("id") != message["id"]:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], _PATIENCE_SECONDS)[0], "Chromium does not answer"
            part = self._process.stdout.read(1 << 20)
            assert part, "Chromium has ended"
            self._unread += part
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        assert message.get("method") != "Runtime.exceptionThrown", message["params"]["exceptionDetails"]
        return message

    def open(self, page):
        path = self._folder / f"page_{next(self._numbers)}.html"
        path.write_text(page, encoding="utf-8")
        return self.visit(path.as_uri())

    def visit(self, url):
        """A file, or a page of the test's own server: no other host can be reached."""
        self.call("Page.navigate", url=url)
        self._wait_until_loaded(url)
        return self

    def _wait_until_loaded(self, url):
        while self.value("location.href + document.readyState") != url + "complete":
            self._receive()

    def back(self, steps=1):
        """The browser's own button. Forward is -1."""
        history = self.call("Page.getNavigationHistory")
        present, entry = (history["entries"][history["currentIndex"] - step] for step in (0, steps))
        self.value("window.arrived = new Promise((done) => addEventListener('popstate', () => done())), 0")
        self.call("Page.navigateToHistoryEntry", entryId=entry["id"])
        if entry["url"] == present["url"]:
            self.value("window.arrived")
        self._wait_until_loaded(entry["url"])

    def find(self, text):
        """Types `text` over what the search box holds, and gives the answer."""
        self.click("#search")
        self.press("a", modifiers=CONTROL)
        self.press(*text)
        return self.texts("#found")[0]

    def value(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def texts(self, selector):
        return self.value(f"[...document.querySelectorAll({json.dumps(selector)})].map((found) => found.textContent)")

    def rows(self, table):
        found = f"document.querySelectorAll({json.dumps(f'{table} tbody tr')})"
        return self.value(f"[...{found}].map((row) => [...row.cells].map((cell) => cell.textContent))")

    def wait_for(self, selector, text=""):
        self.value(f"""new Promise((done) => {{
            const look = () => ({_finder(selector, text)} ? done() : setTimeout(look, 10));
            look();
        }})""")

    def rectangle(self, selector, text=""):
        return self.value(f"{_finder(selector, text)}.getBoundingClientRect().toJSON()")

    def middle(self, selector, text=""):
        found = self.rectangle(selector, text)
        return {"x": found["x"] + found["width"] / 2, "y": found["y"] + found["height"] / 2}

    def can_see(self, selector, text=""):
        """Whether the element is what lies on top at its own middle."""
        x, y = self.middle(selector, text).values()
        return self.value(f"{_finder(selector, text)}.contains(document.elementFromPoint({x}, {y}))")

    def click(self, selector, text=""):
        """On the first element that fits and holds `text`, after scrolling to it as a user would."""
        self.value(f"{_finder(selector, text)}.scrollIntoView({{block: 'nearest', inline: 'nearest'}})")
        assert self.can_see(selector, text), f"{selector} {text} is out of sight"
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **self.middle(selector, text))

    def drag(self, start, dx, dy):
        end = {"x": start["x"] + dx, "y": start["y"] + dy}
        self.call("Input.dispatchMouseEvent", type="mousePressed", button="left", buttons=1, clickCount=1, **start)
        self.call("Input.dispatchMouseEvent", type="mouseMoved", button="left", buttons=1, **end)
        self.call("Input.dispatchMouseEvent", type="mouseReleased", button="left", clickCount=1, **end)

    def wheel(self, point, dy, modifiers=0):
        self.call("Input.dispatchMouseEvent", type="mouseWheel", deltaX=0, deltaY=dy, modifiers=modifiers, **point)
        self.value("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def press(self, *keys, modifiers=0):
        for key in keys:
            text = "\r" if key == "Enter" else key if len(key) == 1 and not modifiers & CONTROL else ""
            code = _KEY_CODES.get(key) or (ord(key.upper()) if key.isalnum() and key.isascii() else 0)
            event = {"key": key, "windowsVirtualKeyCode": code, "modifiers": modifiers}
            self.call("Input.dispatchKeyEvent", type="keyDown" if text else "rawKeyDown", text=text, **event)
            self.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def picture(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])


def running_browser(tmp_path_factory):
    """The body of a fixture."""
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    started = Browser(tmp_path_factory.mktemp("browser"))
    yield started
    started.close()


def _finder(selector, text):
    found = f"[...document.querySelectorAll({json.dumps(selector)})]"
    return f"{found}.find((one) => one.checkVisibility() && one.textContent.includes({json.dumps(text)}))"

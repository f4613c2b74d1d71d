"""Targets as users name them."""

from onnxloom.compiler.targets.target import LEVELS, Target, host_target
from onnxloom.errors import OnnxLoomError, listed, quoted

_SYSTEMS = {"x86_64": ("linux", "macos", "windows"), "aarch64": ("linux", "macos")}
# What nearly every server has.
_ORDINARY = {"x86_64": "avx2", "aarch64": "dotprod"}
_SYNONYMS = {"amd64": "x86_64", "x64": "x86_64", "arm64": "aarch64", "darwin": "macos"}


def target_named(name: str | None) -> Target:
    """Of an architecture, a system and a level, any may be left out. The first two are then this machine's."""
    host = host_target()
    if name == "native" and host is not None:
        return host
    spelled = "" if name is None else str(name).lower().replace("x86-64", "x86_64")
    words = [_SYNONYMS.get(word, word) for word in spelled.split("-")] if name is not None else []
    level = next((word for word in words if word in LEVELS), None)
    implied = LEVELS[level].architecture if level else host.architecture if host else ""
    architecture = next((word for word in words if word in _SYSTEMS), implied)
    system = next((word for word in words if word in _SYSTEMS["x86_64"]), host.system if host else "")
    level = level or _ORDINARY.get(architecture, "")
    is_possible = system in _SYSTEMS.get(architecture, ()) and LEVELS[level].architecture == architecture
    if not is_possible or not {architecture, system, level}.issuperset(words):
        pairs = (f"{own}-{other}" for own, systems in _SYSTEMS.items() for other in systems)
        levels = (f"on {own}, {listed(n for n in LEVELS if LEVELS[n].architecture == own)}" for own in _SYSTEMS)
        raise OnnxLoomError(
            f"There is no target {quoted(name)}. Name 'native' or one of {listed(pairs)}. "
            f"A level may follow after a hyphen: {'; '.join(levels)}."
        )
    return Target(level, system)

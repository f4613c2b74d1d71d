"""Targets as users name them."""

from onnxloom.compiler.targets.levels import LEVELS, ORDINARY_LEVELS
from onnxloom.compiler.targets.target import Target, host_target
from onnxloom.errors import OnnxLoomError, listed, quoted

_SYNONYMS = {"amd64": "x86_64", "x64": "x86_64", "arm64": "aarch64", "darwin": "macos"}


def target_named(name: str | None) -> Target:
    """Of an architecture, a system and a level, any may be left out. The first two are then this machine's."""
    host = host_target()
    if name == "native" and host is not None:
        return host
    words = set() if name is None else _words_of(str(name))
    targets = _shipped_targets()
    matching = [target for target in targets if words <= {target.architecture, target.system, target.level}]
    if host is not None:
        # Where the words leave one choice, as any of WebAssembly's does, this machine has no say.
        if _count_platforms(matching) > 1 and not any(words & {own.architecture, own.level} for own in targets):
            matching = [target for target in matching if target.architecture == host.architecture]
        if _count_platforms(matching) > 1:
            matching = [target for target in matching if target.system == host.system]
    if _count_platforms(matching) != 1:
        raise OnnxLoomError(f"There is no target {quoted(name)}. {_choices(targets)}")
    return next((target for target in matching if target.level in ORDINARY_LEVELS), matching[0])


def _count_platforms(targets: list[Target]) -> int:
    return len({(target.architecture, target.system) for target in targets})


def _words_of(name: str) -> set[str]:
    words = name.lower().replace("x86-64", "x86_64").split("-")
    return {_SYNONYMS.get(word, word) for word in words}


def _shipped_targets() -> list[Target]:
    targets = (Target(name, system) for name, level in LEVELS.items() for system in level.platforms)
    return [target for target in targets if target.platform.shipped_triple]


def _choices(targets: list[Target]) -> str:
    pairs = dict.fromkeys(f"{target.architecture}-{target.system}" for target in targets)
    levels = []
    for architecture in dict.fromkeys(target.architecture for target in targets):
        names = (name for name, level in LEVELS.items() if level.architecture == architecture)
        levels.append(f"on {architecture}, {listed(names)}")
    return f"Name 'native' or one of {listed(pairs)}. A level may follow after a hyphen: {'; '.join(levels)}."

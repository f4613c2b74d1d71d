"""One registry class for kernels, shape rules, composites, gradient rules and lowerings."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from onnxloom.graph.model import Node

F = TypeVar("F", bound=Callable[..., Any])
Entry = Callable[..., Any]


class Registry:
    """Functions by domain, operator and version. Every module of `package` is imported on first look-up."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._loaded = False
        self._entries: dict[tuple[str, str], dict[int, Entry]] = {}

    def __call__(self, *op_types: str, since: int = 1, domain: str = "") -> Callable[[F], F]:
        """Registers a function for the opsets from `since` up to the operator's next registration."""

        def register(function: F) -> F:
            for op_type in op_types:
                versions = self._entries.setdefault((domain, op_type), {})
                if since in versions:
                    raise RuntimeError(f"{op_type} is registered twice from opset {since}")
                versions[since] = function
            return function

        return register

    def find(self, node: Node) -> Entry | None:
        return self.lookup(node.domain, node.op_type, node.version)

    def lookup(self, domain: str, op_type: str, version: int) -> Entry | None:
        self._load()
        versions = self._entries.get((domain, op_type), {})
        return versions.get(max((since for since in versions if since <= version), default=0))

    def __iter__(self) -> Iterator[tuple[str, str, int]]:
        """Domain, operator and first version of each entry."""
        self._load()
        return iter(sorted((*key, since) for key, versions in self._entries.items() for since in versions))

    def _load(self) -> None:
        if not self._loaded:
            package = importlib.import_module(self._package)
            for module in pkgutil.walk_packages(package.__path__, f"{self._package}."):
                importlib.import_module(module.name)
            self._loaded = True

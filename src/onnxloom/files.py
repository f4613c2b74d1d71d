"""Writing a file so that a failure or a kill leaves the earlier one whole."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from onnxloom.errors import OnnxLoomError, quoted

# Each says of an existing file what it is, such as "the model", if it must stay.
_protectors: list[Callable[[Path], str | None]] = []


@contextmanager
def protecting(role_of: Callable[[Path], str | None]) -> Iterator[None]:
    """Inside the block, no thread replaces a file to which `role_of` gives a role."""
    _protectors.append(role_of)
    try:
        yield
    finally:
        _protectors.remove(role_of)


def check_replaceable(path: str | os.PathLike[str]) -> None:
    for role_of in _protectors:
        if Path(path).is_file() and (role := role_of(Path(path))):
            raise OnnxLoomError(f"Writing {quoted(path)} would replace {role}. Write it somewhere else.")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary path beside `path`, which takes its place when the block succeeds."""
    check_replaceable(path)
    target = Path(path).resolve()
    temporary = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        temporary.touch(exist_ok=False)
        try:
            yield temporary
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise OnnxLoomError(f"Cannot write {quoted(path)}: {error.strerror or error}.") from None

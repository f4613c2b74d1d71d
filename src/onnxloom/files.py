"""Writing a file so that a failure or a kill leaves the earlier one whole."""

import os
import secrets
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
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
def replacing(path: str | os.PathLike[str], like: Path | None = None) -> Iterator[Path]:
    """A temporary path beside `path`, which takes its place when the block succeeds.

    It gets the permissions of the file that it replaces, or of the file `like` if that is given.
    """
    check_replaceable(path)
    target = Path(path).resolve()
    temporary = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    earlier = like or target
    try:
        # Whoever opens a file can go on reading it, so it is private until it has its permissions.
        temporary.touch(0o600 if earlier.is_file() else 0o666, exist_ok=False)
        try:
            yield temporary
            if earlier.is_file():
                copy_permissions(earlier, temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise OnnxLoomError(f"Cannot write {quoted(path)}: {error.strerror or error}.") from None


def copy_permissions(source: Path, target: Path) -> None:
    """Copies the mode and any access control list, and the owner and group as far as this user may."""
    status = source.stat()
    if sys.platform != "win32":
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(target, owner, group)
    # Some network and FAT file systems have no permissions to set.
    with suppress(PermissionError):
        shutil.copystat(source, target)
        os.utime(target)
        if target.stat().st_gid != status.st_gid:
            # What one group was allowed must not pass to another, which gets what everyone does.
            others = status.st_mode & stat.S_IRWXO
            target.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG | others << 3)

"""A file that is replaced keeps its permissions."""

import os

import pytest

from onnxloom.files import replacing

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


def mode_of(path):
    return path.stat().st_mode & 0o777


def test_a_private_file_is_private_while_it_is_written_too(tmp_path):
    (path := tmp_path / "file").touch(0o600)
    os.utime(path, (0, 0))
    with replacing(path) as temporary:
        assert mode_of(temporary) == 0o600
        temporary.write_text("new")
    assert (mode_of(path), path.read_text()) == (0o600, "new") and path.stat().st_mtime > 0


def test_a_new_file_follows_the_umask_or_its_companion(tmp_path):
    (tmp_path / "usual").touch()
    (tmp_path / "model").touch(0o600)
    with replacing(tmp_path / "new"), replacing(tmp_path / "weights", like=tmp_path / "model"):
        pass
    assert (mode_of(tmp_path / "new"), mode_of(tmp_path / "weights")) == (mode_of(tmp_path / "usual"), 0o600)


def test_the_group_is_kept_or_its_rights_are_not_passed_on(tmp_path, monkeypatch):
    (path := tmp_path / "file").touch()
    path.chmod(0o640)
    groups = {*os.getgroups(), *([12345] if os.geteuid() == 0 else [])} - {path.stat().st_gid}
    if not groups:
        pytest.skip("needs a second group")
    os.chown(path, -1, min(groups))
    with replacing(path):
        pass
    assert (mode_of(path), path.stat().st_gid) == (0o640, min(groups))

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "chown", refuse)
    with replacing(path):
        pass
    assert mode_of(path) == 0o600

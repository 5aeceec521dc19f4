"""Atomic writes on a full disk, and to an invalid path."""

import errno
import os

import pytest

from surefoot.errors import SurefootError
from surefoot.io import atomic


def raise_disk_full(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("error_type", [SurefootError, ValueError])
def test_write_bytes_names_target_and_cause(error_type, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(error_type, match=r"Cannot write .*weights: .*Free some space"):
        atomic.write_bytes(tmp_path / "weights", b"1")


def test_write_bytes_rejects_file_as_parent(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SurefootError, match="Cannot write"):
        atomic.write_bytes(tmp_path / "file/model/weights", b"1")


@pytest.mark.parametrize("relative_path", [".", "new/model"])
def test_fill_empty_directory_removes_output_after_failure(relative_path, tmp_path, monkeypatch):
    (tmp_path / ".gitkeep").touch()
    directory = tmp_path / relative_path
    with pytest.raises(SurefootError), atomic.fill_empty_directory(directory, "directory"):
        atomic.write_bytes(directory / "first", b"1")
        monkeypatch.setattr(os, "fsync", raise_disk_full)
        atomic.write_bytes(directory / "second", b"2")
    assert [path.name for path in tmp_path.iterdir()] == [".gitkeep"]

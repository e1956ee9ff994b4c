"""The writers that every stored file goes through."""

import errno
import os
import stat

import pytest

from gradward._base.files import replacing, write_atomically, write_new


def full(_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_permissions(tmp_path, mode):
    (path := tmp_path / "report.html").write_bytes(b"old")
    path.chmod(mode)
    write_atomically(path, b"new")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", mode)


def test_a_full_disk_leaves_the_old_file_and_the_error_names_it(tmp_path, monkeypatch):
    (path := tmp_path / "ledger.json").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left on device: '.*/ledger\.json'$"):
        write_atomically(path, b"new")
    with pytest.raises(OSError, match="No space left"):
        write_new(tmp_path / "key", b"secret")
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == {"ledger.json": b"old"}


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "out")
    with pytest.raises(OSError, match="not a regular file"):
        write_atomically(path, b"new")
    assert path.is_fifo()


def test_the_longest_name_can_be_written(tmp_path):
    write_atomically(path := tmp_path / ("\U0001f600" * 63), b"new")
    assert path.read_bytes() == b"new"


@pytest.mark.parametrize("write", [write_atomically, write_new])
def test_the_folder_is_synced_once_the_file_is_in_it(tmp_path, monkeypatch, write):
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda each: synced.append((os.fstat(each).st_ino, os.listdir(tmp_path)))
    )
    write(tmp_path / "file", b"new")
    assert synced[-1] == (tmp_path.stat().st_ino, ["file"])


def test_a_new_file_never_replaces_another(tmp_path):
    write_new(path := tmp_path / "key", b"first")
    with pytest.raises(FileExistsError):
        write_new(path, b"second")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"first", 0o600)


def test_a_file_that_a_library_writes_appears_whole_or_not_at_all(tmp_path):
    def save(data, error=None):
        with replacing(tmp_path / "model", 0o600) as partial:
            assert stat.S_IMODE(partial.stat().st_mode) == 0o600
            partial.write_bytes(data)
            if error:
                raise error

    save(b"whole")
    with pytest.raises(KeyboardInterrupt):
        save(b"half", KeyboardInterrupt)
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == {"model": b"whole"}

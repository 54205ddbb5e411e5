import errno
import os
import shutil
from contextlib import closing

import pytest

from fastda.storage.run_directory import RunDirectory

CONTENT = b"weights"


@pytest.fixture
def write_run(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def write_shared_file(name, content=CONTENT):
        with closing(RunDirectory(tmp_path / name)) as directory:
            directory.write_shared_file("file", content.hex(), lambda: content)
        path = tmp_path / name / "file"
        assert path.read_bytes() == content and not path.is_symlink()
        return path

    return write_shared_file


def test_only_identical_files_are_shared_and_all_are_read_only(write_run):
    first, second, other = write_run("a"), write_run("elsewhere/b"), write_run("c", b"other")
    assert first.samefile(second) and not first.samefile(other)
    assert not any(path.stat().st_mode & 0o222 for path in (first, second, other))


def test_content_is_not_created_for_a_linked_file(write_run, tmp_path):
    first = write_run("a")
    with closing(RunDirectory(tmp_path / "b")) as directory:
        directory.write_shared_file("file", CONTENT.hex(), lambda: pytest.fail("the content was created"))
    assert first.samefile(tmp_path / "b" / "file")


def test_deleting_runs_or_cache_affects_no_other_run(write_run, tmp_path):
    first, second = write_run("a"), write_run("b")
    shutil.rmtree(first.parent)
    assert write_run("c").samefile(second) and second.stat().st_nlink == 2  # the cache holds no hard link
    shutil.rmtree(tmp_path / "cache")
    assert second.read_bytes() == CONTENT
    assert write_run("d").samefile(write_run("e"))


def test_edited_file_is_not_linked(write_run):
    (edited := write_run("a")).chmod(0o644)
    edited.write_bytes(CONTENT.upper())
    edited.chmod(0o444)
    assert not write_run("b").samefile(edited)


def test_file_with_other_permissions_is_not_linked(write_run):
    previous_umask = os.umask(0o022)
    try:
        public = write_run("public")
        os.umask(0o077)
        private = write_run("private")
    finally:
        os.umask(previous_umask)
    assert [path.stat().st_mode & 0o777 for path in (public, private)] == [0o444, 0o400]


def test_file_is_written_without_hard_links_or_cache(write_run, tmp_path, monkeypatch):
    def raise_unsupported(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    first = write_run("a")
    monkeypatch.setattr("pathlib.Path.hardlink_to", raise_unsupported)
    assert not write_run("b").samefile(first)
    monkeypatch.setenv("XDG_CACHE_HOME", str(first))  # not a directory
    assert not write_run("c").samefile(first)

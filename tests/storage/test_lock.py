"""Run directories on file systems whose kernel locks are unsupported or host-local."""

import contextlib
import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import fastda
from fastda.errors import UserError
from fastda.storage import lock
from fastda.storage.checkpoint import read_checkpoint
from fastda.storage.run_directory import ENCODER_FILE, RunDirectory, check_unused
from fastda.training import api
from tests.support.locks import simulate_shared_file_system, write_stale_lease
from tests.support.runs import read_run_files


@pytest.fixture(params=[errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, None], ids=str)
def shared_file_system(request):
    with simulate_shared_file_system(request.param):
        yield


@pytest.fixture
def without_flock():
    with simulate_shared_file_system(errno.ENOSYS):
        yield


@pytest.mark.slow
def test_run_starts_and_resumes_after_kill_on_other_host(shared_file_system, train_run):
    run = train_run(steps=2)
    write_stale_lease(run.path / lock.LEASE_FILE)
    assert fastda.train(resume=run, steps=3, quiet=True).summary["steps"] == 3
    assert not (run.path / lock.LEASE_FILE).exists()


def test_live_holder_on_other_host_excludes_second_writer(shared_file_system, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 3.0)
    with mock.patch("socket.gethostname", return_value="other-host"):
        holder = RunDirectory(tmp_path)
    with contextlib.closing(holder):
        with pytest.raises(UserError, match="another process is training"):
            RunDirectory(tmp_path)
        holder.save_summary({"steps": 1})
    assert (tmp_path / "summary.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("content", [b"", b"\xff\x00 truncated"])
def test_incomplete_lease_file_expires(content, without_flock, tmp_path):
    (tmp_path / lock.LEASE_FILE).write_bytes(content)
    with contextlib.closing(RunDirectory(tmp_path)) as directory:
        directory.save_summary({"steps": 1})
    assert sorted(os.listdir(tmp_path)) == [lock.FLOCK_FILE, "summary.json"]


@pytest.mark.slow
def test_exactly_one_contender_takes_over_stale_lease(without_flock, tmp_path):
    write_stale_lease(tmp_path / lock.LEASE_FILE)
    barrier = threading.Barrier(4)

    def contend(_index):
        with contextlib.ExitStack() as stack:
            lease = lock.Lease(tmp_path / lock.LEASE_FILE)
            with contextlib.suppress(TimeoutError):
                lease.acquire(timeout=0)
                stack.callback(lease.release)
            barrier.wait()
            is_held = lease.is_held()
            barrier.wait()
            return is_held

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(contend, range(4))) == 1


def test_holder_that_lost_its_lease_modifies_nothing(without_flock, tmp_path):
    with contextlib.ExitStack() as stack:
        suspended = stack.enter_context(contextlib.closing(RunDirectory(tmp_path)))
        suspended.save_summary({"writer": "suspended"})
        (tmp_path / lock.LEASE_FILE).unlink()  # as after the lease expired
        successor = stack.enter_context(contextlib.closing(RunDirectory(tmp_path)))
        successor.save_summary({"writer": "successor"})
        (tmp_path / "metrics.jsonl").touch()
        expected = read_run_files(tmp_path)
        for write in (suspended.save_summary, suspended.append_metrics, lambda _: suspended.delete_files()):
            with pytest.raises(UserError, match="lost the lock"):
                write({"step": 1})
        suspended.close()
        assert read_run_files(tmp_path) == expected
        successor.save_summary({})


def test_takeover_between_lease_check_and_rename_fails_the_rename(without_flock, tmp_path):
    def take_over(_descriptor):
        (tmp_path / lock.LEASE_FILE).unlink()
        RunDirectory(tmp_path).close()

    with contextlib.closing(RunDirectory(tmp_path)) as suspended, mock.patch("os.fsync", take_over):
        with pytest.raises(UserError, match="cannot write"):
            suspended.save_summary({})
        assert not (tmp_path / "summary.json").exists()


def test_marker_of_earlier_release_is_respected_and_named(without_flock, tmp_path):
    (tmp_path / lock.FLOCK_FILE).write_text("123\nother-host\n")
    with pytest.raises(UserError, match=r"delete .*\.lock"):
        RunDirectory(tmp_path)


def test_resume_rejects_checkpoint_replaced_before_lock(train_run, monkeypatch):
    run, execute_request = train_run(steps=2), api._execute_request

    def extend_then_execute(*arguments):
        monkeypatch.setattr(api, "_execute_request", execute_request)
        fastda.train(resume=run, steps=5, quiet=True)
        return execute_request(*arguments)

    monkeypatch.setattr(api, "_execute_request", extend_then_execute)
    with pytest.raises(UserError, match="another process saved a checkpoint"):
        fastda.train(resume=run, steps=3, quiet=True)
    assert read_checkpoint(run)["training"]["step"] == 5


def test_files_from_before_first_checkpoint_do_not_block_retry(tmp_path):
    (tmp_path / ENCODER_FILE).touch()
    with pytest.raises(UserError, match="never overwritten"):
        check_unused(tmp_path)
    for name in (lock.FLOCK_FILE, lock.LEASE_FILE, ".lease.break.7.0a", ".partial.0a", ".nfs0001"):
        (tmp_path / name).touch()
    check_unused(tmp_path)


def test_unwritable_output_directory_fails_before_data_is_opened(train_run, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(api, "open_datasets", lambda _: pytest.fail("the data was opened"))
    with pytest.raises(UserError, match=r"cannot write to .*Not a directory"):
        train_run("file/run")


def test_locked_output_directory_fails_before_encoding(train_run, tmp_path, monkeypatch):
    monkeypatch.setattr(api, "prepare_run", lambda *_: pytest.fail("the data was encoded"))
    with contextlib.closing(RunDirectory(tmp_path / "run")), pytest.raises(UserError, match="another process"):
        train_run()

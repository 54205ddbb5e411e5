"""Hugging Face downloads into a cache without flock. The network functions are stubs."""

import errno
import hashlib
from pathlib import Path

import pytest
from huggingface_hub import constants, file_download

from fastda.models import clip
from fastda.storage.lock import LEASE_FILE
from tests.support.locks import simulate_shared_file_system, write_stale_lease

CONTENT = b"weights"
ETAG = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def lock_directory(tmp_path, monkeypatch):
    metadata = file_download.HfFileMetadata("0" * 40, ETAG, "unused", len(CONTENT), None)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(file_download, "get_hf_file_metadata", lambda *_, **__: metadata)
    monkeypatch.setattr(file_download, "http_get", lambda _url, file, **_: file.write(CONTENT))
    (path := tmp_path / ".locks" / "models--owner--model").mkdir(parents=True)
    return path


def download_file():
    return Path(clip.find_file("hf-hub:owner/model", ["model.safetensors"])).read_bytes()


def test_download_with_flock_uses_library_lock(lock_directory):
    assert download_file() == CONTENT and (lock_directory / f"{ETAG}.lock").exists()


@pytest.mark.slow
@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS])
def test_download_without_flock_succeeds_after_kill_on_other_host(error_number, lock_directory):
    with simulate_shared_file_system(error_number):
        write_stale_lease(lock_directory / f"{ETAG}.lock{LEASE_FILE}")
        assert download_file() == CONTENT
    assert list(lock_directory.iterdir()) == []

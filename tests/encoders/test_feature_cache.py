import errno
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastda.encoders.feature_cache import FeatureCache
from fastda.errors import UserError
from fastda.storage.lock import LEASE_FILE
from tests.support.locks import simulate_shared_file_system, write_stale_lease

FEATURES = np.random.default_rng(0).random((1200, 256), np.float32)
KEYS = [b"%016d" % i for i in range(len(FEATURES))]


def write_features(start, stop):
    FeatureCache().write(KEYS[start:stop], FEATURES[start:stop])


def read_hit_mask(start=0, stop=None):
    """Return the hit mask for a range of KEYS, and assert that every hit has the correct features."""
    output = np.zeros_like(FEATURES[start:stop])
    is_hit = FeatureCache().read(KEYS[start:stop], output)
    assert np.array_equal(output[is_hit], FEATURES[start:stop][is_hit])
    return is_hit


def test_least_recently_used_entries_are_evicted(monkeypatch):
    monkeypatch.setenv("FASTDA_CACHE_GB", "0.001")
    write_features(0, 700)
    monkeypatch.setattr(time, "time", lambda now=time.time(): now + 7200)  # noqa: B008
    assert read_hit_mask(0, 100).all()
    write_features(700, 1200)
    is_hit = read_hit_mask()
    assert is_hit[:100].all() and is_hit[700:].all() and not is_hit[100:300].any()
    assert FeatureCache().path.stat().st_size < 1.05e6


def test_cache_is_recreated_after_deletion():
    cache = FeatureCache()
    cache.write(KEYS[:5], FEATURES[:5])
    shutil.rmtree(cache.path.parent)
    assert not read_hit_mask().any()
    cache.write(KEYS[5:9], FEATURES[5:9])
    assert read_hit_mask().sum() == 4


@given(position=st.floats(0, 1), length=st.sampled_from([1, 100, 20_000]), truncate=st.booleans())
@settings(max_examples=10)
@pytest.mark.slow
def test_corrupt_cache_returns_no_wrong_features_and_recovers(position, length, truncate):
    (path := FeatureCache().path).unlink(missing_ok=True)
    write_features(0, 100)
    content = path.read_bytes()
    offset = int(position * len(content))
    path.write_bytes(content[:offset] + (b"" if truncate else b"\xa5" * length + content[offset + length :]))
    for _ in range(2):
        read_hit_mask(0, 100)
        write_features(0, 100)
    assert read_hit_mask(0, 100).all()


def test_read_only_cache_is_readable_and_warns_once(monkeypatch, caplog):
    write_features(0, 5)
    connect, cache = sqlite3.connect, FeatureCache()
    monkeypatch.setattr(sqlite3, "connect", lambda path, **_: connect(f"{path.as_uri()}?mode=ro", uri=True))
    monkeypatch.setattr(time, "time", lambda now=time.time(): now + 7200)  # noqa: B008
    for _ in range(2):
        cache.write(KEYS[5:9], FEATURES[5:9])
    assert read_hit_mask().sum() == 5
    assert len(caplog.records) == 1 and "cannot keep vectors" in caplog.text


def test_uncreatable_cache_directory_only_warns(tmp_path, caplog):
    (tmp_path / "cache").write_text("a file")
    write_features(0, 5)
    assert not read_hit_mask().any() and "cannot keep vectors" in caplog.text


@pytest.mark.slow
def test_concurrent_writes_are_all_stored(caplog):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda start: (write_features(start, start + 150), read_hit_mask()), range(0, 1200, 100)))
    assert read_hit_mask().all() and not caplog.records


@pytest.mark.slow
@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS])
def test_cache_without_kernel_locks_survives_kill_and_concurrent_writes(error_number, caplog):
    write_features(0, 5)
    with simulate_shared_file_system(error_number):
        write_stale_lease(lease_path := FeatureCache().path.with_name(LEASE_FILE))
        assert read_hit_mask().sum() == 5 and not lease_path.exists()
    with simulate_shared_file_system(error_number, lease_seconds=30), ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda start: write_features(start, start + 150), range(0, 1200, 100)))
    assert read_hit_mask().all() and not caplog.records


@pytest.mark.parametrize("text", ["4GB", "-1", "nan"])
def test_invalid_size_limit_is_rejected(monkeypatch, text):
    monkeypatch.setenv("FASTDA_CACHE_GB", text)
    with pytest.raises(UserError, match="FASTDA_CACHE_GB must be a number"):
        FeatureCache()

import pytest
import torch


@pytest.fixture(autouse=True)
def _fill_uninitialised_memory(monkeypatch):
    """Fills new buffers with NaN or the maximum integer, so that tests detect elements that a kernel never writes."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def _isolate_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support.clusters import save_arrays, train_on_clusters  # noqa: F401  # fixtures
from tests.support.fixtures import image_directories, tiny_settings, train_run  # noqa: F401  # fixtures

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read once, when Triton is imported
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False

settings.register_profile(
    "quick", max_examples=20, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "any_device: takes the `device` fixture, so it runs on a GPU if one is available"
    )


def pytest_itemcollected(item):
    if "device" in item.fixturenames:
        item.add_marker("any_device")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("extended") and not (HAS_GPU or "FASTDA_TEST_EXTENDED" in os.environ):
        pytest.skip("set FASTDA_TEST_EXTENDED=1")


@pytest.fixture(autouse=True)
def _select_default_backend(monkeypatch):
    """Seeds PyTorch. Without a GPU, selects the reference implementations instead of Triton's interpreter."""
    torch.manual_seed(0)
    if not HAS_GPU:
        monkeypatch.setenv("FASTDA_KERNELS", "torch")


@pytest.fixture(scope="session", autouse=True)
def _isolate_user_cache(tmp_path_factory):
    """Redirects fastda's cache for all tests and their subprocesses. Downloaded weights stay available."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(user_cache / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("user_cache")))
        yield


@pytest.fixture(autouse=True)
def _disable_self_test_cache(monkeypatch):
    """A pass in one test must not skip the self-test in another, which may inject a fault."""
    if HAS_GPU:
        monkeypatch.setattr("fastda.engine.self_test.cache.describe_environment", lambda device: None)


@pytest.fixture(autouse=True)
def _disable_self_test(request, monkeypatch):
    """On a GPU, an `any_device` test validates the kernels itself. The self-test would add steps to those that the
    test counts, and would replace a faulty kernel with its reference implementation."""
    if HAS_GPU and "device" in request.fixturenames and not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("fastda.engine.self_test.engine.requires_self_test", lambda device: False)


@pytest.fixture
def triton_backend(monkeypatch, _select_default_backend):
    """Selects the Triton kernels: compiled on a GPU, interpreted otherwise."""
    pytest.importorskip("triton")
    monkeypatch.delenv("FASTDA_KERNELS", raising=False)


@pytest.fixture(params=["torch", "triton"])
def backend(request, monkeypatch, _select_default_backend):
    """Runs a test with the reference implementations, then with the Triton kernels."""
    if request.param == "torch":
        monkeypatch.setenv("FASTDA_KERNELS", "torch")
    else:
        request.getfixturevalue("triton_backend")
    return request.param


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if HAS_GPU else "cpu")


@pytest.fixture(scope="session")
def real_data():
    """A data root that contains the real datasets in their original layouts."""
    if "FASTDA_TEST_DATA" not in os.environ:
        pytest.skip("set FASTDA_TEST_DATA to a data root")
    return Path(os.environ["FASTDA_TEST_DATA"])

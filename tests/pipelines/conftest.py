import pytest
import requests

from fastda.pipelines.loaders.data_loader import has_dali


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch, tmp_path_factory):
    """Give each test a separate scan cache, and block requests to any host but the loopback address."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    send = requests.Session.send

    def send_to_loopback(session, request, **options):
        assert request.url.startswith("http://127.0.0.1:"), f"a test asked for {request.url}"
        return send(session, request, **options)

    monkeypatch.setattr(requests.Session, "send", send_to_loopback)


@pytest.fixture(params=["torch", "dali"])
def streamed(request):
    if request.param == "dali" and not has_dali():
        pytest.skip("needs the [dali] extra")
    return request.param

import shutil

import numpy as np
import pytest
from PIL import Image

import fastda

CLASSES = ("$\\frac{$ & 猫", "<script>", '"><img src=x onerror=alert(1)>')
OFFLINE_FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
TINY_SETTINGS = {
    "width": 8,
    "image_size": 8,
    "batch_size": 8,
    "lr": 0.02,
    "log_every": 2,
    "eval_every": 10,
    "quiet": True,
}


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Three classes that differ in colour: `source` and `target` with class subdirectories, and `unlabelled`."""
    root, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for domain, offset in (("source", 0), ("target", 50), ("unlabelled", 50)):
        for k, name in enumerate(CLASSES):
            directory = root / domain / ("" if domain == "unlabelled" else name)
            directory.mkdir(parents=True, exist_ok=True)
            for i in range(8 + 2 * k):
                pixels = rng.integers(offset, offset + 90, (12, 12, 3)) + 110 * (np.arange(3) == k)
                Image.fromarray(pixels.astype(np.uint8)).save(directory / f'"<b>{k}-{i}.png')
    return root


@pytest.fixture(scope="session")
def train(data, tmp_path_factory):
    def train(name, method="source_only", **settings):
        settings = TINY_SETTINGS | {"source": data / "source", "target": data / "target", "steps": 2} | settings
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FASTDA_KERNELS", "torch")
            return fastda.train(method, out=tmp_path_factory.mktemp("runs") / name, **settings).path

    return train


@pytest.fixture(scope="session")
def run(train):
    return train("<i>run", "coda_bn", steps=150, instance_norm=False)  # with 60, some seeds miss a class


@pytest.fixture
def tab():
    """An offline Chromium page. A console message, error, dialog or failed request fails the test."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    events = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*OFFLINE_FLAGS.split(), "--disable-sync"])
        page = browser.new_context(offline=True, viewport={"width": 420, "height": 800}).new_page()
        for event_name in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(event_name, lambda event: events.append(event))
        yield page
    assert not events

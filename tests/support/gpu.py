"""Deterministic training on a GPU, for tests that compare execution modes bit for bit."""

import pytest
import torch

from fastda.engine.device import configure_device
from fastda.engine.precision import choose_dtype
from fastda.engine.self_test.engine import SelfTestingEngine
from fastda.training.synthetic import build_synthetic_engine

GPU = torch.device("cuda", 0)
SMALL = {"width": 16, "image_size": 16, "batch_size": 16, "steps": 20}


@pytest.fixture(autouse=True)
def fallback_reasons(monkeypatch):
    """Collects the reasons of all fallbacks, and fails the test if any remain: it would compare eager with eager."""
    collected, fall_back = [], SelfTestingEngine._fall_back

    def record_fallback(engine, mode, reasons):
        collected.extend(reasons)
        fall_back(engine, mode, reasons)

    monkeypatch.setattr(SelfTestingEngine, "_fall_back", record_fallback)
    yield collected
    if collected:  # pytest.fail, because a dry run disables assert statements
        pytest.fail(f"the engine fell back to a slower mode: {collected}")


def train_engine(method, step_count, dtype=None, **settings):
    dtype = dtype or choose_dtype(True, GPU)[0]
    with configure_device(GPU, deterministic=True):
        engine = build_synthetic_engine(method, GPU, dtype, deterministic=True, **settings)
        for _ in range(step_count):
            engine.step()
    assert int(engine.last_applied_step) == step_count
    return engine


def assert_matches_eager(engine, method, step_count, **settings):
    """The state of `engine` is bit-identical to that after `step_count` eager single-stream steps."""
    eager = train_engine(method, step_count, graph=False, streams=False, **settings)
    torch.testing.assert_close(engine.get_state_tensors(), eager.get_state_tensors(), rtol=0, atol=0)


def assert_graph_matches_eager(method, step_count, **settings):
    assert_matches_eager(train_engine(method, step_count, **settings), method, step_count, **settings)

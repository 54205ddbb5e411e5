"""Steps that a graph would replay incorrectly are detected, and run eagerly."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

from fastda.engine.self_test.replayability import find_replay_hazard
from fastda.methods import Term
from fastda.methods.source_only import SourceOnly
from fastda.training.synthetic import build_synthetic_engine
from tests.engine.fakes import TINY, build_fake_gpu_engine, get_fallbacks

RAMP = 0.0


class ScaledSquare(SourceOnly):
    """Minimises the squared norm of a parameter, multiplied by `get_factor()`."""

    def __init__(self, settings, architecture):
        super().__init__(settings, architecture)
        self.x, self.calls, self.rng = nn.Parameter(torch.ones(3)), 0, np.random.default_rng(0)
        self.register_buffer("mean", torch.ones(()))

    def groups(self):
        return {"all": [self.x]}

    def get_factor(self):
        return 1.0

    def get_weight(self):
        return 1.0

    def step(self, batch, run):
        yield {"all": [Term("size", self.x.square().sum() * self.get_factor(), self.get_weight())]}


def increment_counter(self):
    self.calls += 1
    return 1.0 if self.calls < 50 else 2.0


def rebind_buffer(self):
    self.mean = 0.9 * self.mean + 0.1 * self.x.detach().mean()
    return self.mean


def cache_tensors(self):
    self.last = self.x.detach() * 2
    if not hasattr(self, "constant"):
        self.constant = torch.full((), 3.0)
    return self.constant


def fill_buffer(self, step, averaged):
    self.mean.fill_(step)


def set_counter(self, step, averaged):
    self.calls = step // 3


def set_global(self, step, averaged):
    global RAMP
    RAMP = step / 100


CASES = {
    "Python's global RNG": {"get_factor": lambda self: 1.0 + (random.random() < 1e-9)},
    "NumPy's global RNG": {"get_factor": lambda self: np.random.beta(1, 1)},
    "Case.rng": {"get_factor": lambda self: 1.0 + (self.rng.random() < 1e-9)},
    "step modifies Case.calls": {"get_factor": increment_counter},
    "step modifies Case._buffers[mean]": {"get_factor": rebind_buffer},
    "before_step modified Case.calls": {"before_step": set_counter, "get_factor": lambda self: 1.0 + self.calls},
    "before_step modified RAMP": {"before_step": set_global, "get_factor": lambda self: RAMP},
}


@pytest.mark.parametrize("reason", CASES)
def test_host_state_change_disables_graph_and_matches_eager(monkeypatch, caplog, reason):
    method = type("Case", (ScaledSquare,), CASES[reason])
    engines = build_fake_gpu_engine(monkeypatch, method), build_synthetic_engine(method, dtype=torch.bfloat16, **TINY)
    for engine in engines:
        random.seed(0)
        np.random.seed(0)
        for _ in range(5):
            engine.step()
    assert get_fallbacks(engines[0])[0] == ["the CUDA graph"] and reason in get_fallbacks(engines[0])[1]
    assert len(caplog.messages) == 1 and engines[0]._replay is None
    torch.testing.assert_close(*(engine.get_state_tensors() for engine in engines), rtol=0, atol=0)
    assert engines[0].method.calls == engines[1].method.calls
    assert engines[0].method.rng.random() == engines[1].method.rng.random()


@pytest.mark.parametrize("getter", ["get_factor", "get_weight"])
def test_untracked_scalar_change_disables_graph(monkeypatch, getter):
    numbers = itertools.count(10**6)
    engine = build_fake_gpu_engine(
        monkeypatch, type("Case", (ScaledSquare,), {getter: lambda self: next(numbers) / 1e6})
    )
    engine.step()
    assert not engine.uses_graph and "changes between steps" in get_fallbacks(engine)[1]


@pytest.mark.parametrize(
    "overrides", [{}, {"get_factor": cache_tensors}, {"before_step": fill_buffer, "get_factor": lambda self: self.mean}]
)
def test_replayable_step_keeps_graph(monkeypatch, overrides):
    engine = build_fake_gpu_engine(monkeypatch, type("Case", (ScaledSquare,), overrides))
    for _ in range(3):
        engine.step()
    assert engine.uses_graph and get_fallbacks(engine) == ([], "")


@pytest.mark.slow
def test_dirt_t_teacher_update_keeps_graph(monkeypatch):
    engine = build_fake_gpu_engine(monkeypatch, "dirt_t", teacher_every=2)
    for _ in range(3):
        engine.step()
    assert engine.uses_graph


def test_cpu_rng_is_a_replay_hazard_on_another_device():
    method, other_device = build_synthetic_engine(ScaledSquare, **TINY).method, torch.device("meta")
    assert "CPU RNG" in find_replay_hazard(lambda: torch.randperm(4), method, other_device)
    assert find_replay_hazard(lambda: torch.rand(4, device=other_device), method, other_device) is None

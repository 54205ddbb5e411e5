"""A CPU engine with a fake graph, fake streams and fake kernels, into which tests inject faults."""

import contextlib

import torch

from fastda.engine import step
from fastda.engine.mode import ExecutionMode
from fastda.engine.self_test.engine import force_self_test
from fastda.engine.streams import SequentialMapper
from fastda.kernels import backend
from fastda.training.synthetic import build_synthetic_engine

TINY = {"width": 8, "image_size": 8, "batch_size": 8, "steps": 100}
GPU_MODE = ExecutionMode(graph=True, streams=True, conv="auto", kernels=True)


class FakeStreamMapper(SequentialMapper):
    def __init__(self, device):
        pass


def build_fake_gpu_engine(monkeypatch, method="vada", dtype=torch.bfloat16, forced=True, **settings):
    """Its replay is the eager step, and its kernels are the reference implementations."""
    monkeypatch.setattr(step, "capture_step", lambda compute_step, state: compute_step)
    monkeypatch.setattr(step, "StreamMapper", FakeStreamMapper)
    monkeypatch.setattr(backend, "uses_triton", lambda x: are_kernels_enabled())
    with force_self_test() if forced else contextlib.nullcontext():
        engine = build_synthetic_engine(method, dtype=dtype, **TINY | settings)
    engine.mode = GPU_MODE
    return engine


def are_kernels_enabled():
    return not backend._reference_only


def patch_result(monkeypatch, owner, name, transform, condition=are_kernels_enabled):
    """Pass the result of `owner.name` through `transform` whenever `condition()` is true."""
    original = getattr(owner, name)

    def call_patched(*args, **options):
        result = original(*args, **options)
        return transform(result) if condition() else result

    monkeypatch.setattr(owner, name, call_patched)


def get_fallbacks(engine):
    """Return the features that the engine disabled, and the concatenated reasons."""
    fallbacks = engine.get_execution_report()["stepped_down"]
    return [name for entry in fallbacks for name in entry["without"]], " ".join(entry["why"] for entry in fallbacks)

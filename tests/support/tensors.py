import os
from unittest import mock

import pytest
import torch

from fastda.kernels.random import Draw

TOLERANCE = {torch.float64: 1e-10, torch.float32: 3e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
# Marks only the "triton" case of the `backend` fixture as slow, because it runs in Triton's interpreter.
slow_with_triton = pytest.mark.parametrize(
    "backend", ["torch", pytest.param("triton", marks=pytest.mark.slow)], indirect=True
)


def use_reference_backend():
    return mock.patch.dict(os.environ, FASTDA_KERNELS="torch")


def make_draw(device, seed=0, step=0, rank=0, stream_id=0, hypotheses=range(1), domains=range(1)):
    return Draw(torch.tensor([seed, step, rank], device=device), stream_id, hypotheses, domains)


def randn(*shape, device, dtype=torch.float32):
    x = torch.randn(shape).to(device, dtype)
    return x.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else x


def assert_near(actual, expected, dtype=torch.float32):
    """Assert that the absolute error is within the dtype's tolerance, relative to the largest expected magnitude."""
    tolerance = TOLERANCE[dtype] * max(expected.abs().max().item(), 0.1)
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance)

"""Launch counts and capturability of the operations, measured from traces."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from fastda.kernels import conv, noise, random
from fastda.kernels.backend import record_launches
from fastda.kernels.norm import norm_act
from tests.kernels import launches
from tests.kernels.launches import VARIANTS, get_norm_options, make_tensor
from tests.support.tensors import make_draw


class OperatorRecorder(TorchDispatchMode):
    """Records PyTorch operators, excluding views and allocations."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "lift_fresh" in op.name() or not (op.is_view or "empty" in op.name()):
            self.names.append(op.name())
        return op(*args, **kwargs or {})


def count_launches(function, *args, **kwargs):
    """Return the function's result and its Triton launch count, after asserting that it runs no PyTorch operator."""
    with record_launches() as recorded, OperatorRecorder() as recorder:
        result = function(*args, **kwargs)
    assert recorder.names == []
    return result, len(recorded)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("shape", "launch_count"), [((128, 64, 8, 8), 2), ((8, 64, 4, 4), 1)])
def test_norm_forward_and_backward_launch_counts(triton_backend, shape, launch_count, variant):
    x, weight, bias = make_tensor(*shape, dtype=torch.bfloat16), make_tensor(64), make_tensor(64)
    settings = get_norm_options(variant, make_tensor(*shape, dtype=torch.bfloat16))
    result, forward = count_launches(norm_act, x, weight, bias, 2, **settings)
    inputs = [x, weight, bias, *([settings["residual"]] if variant == "residual" else [])]
    _, backward = count_launches(torch.autograd.grad, result.output, inputs, torch.empty_like(result.output))
    assert (forward, backward) == (launch_count, launch_count)


def test_norm_launches_once_for_logits_or_precomputed_moments(triton_backend):
    assert count_launches(norm_act, make_tensor(1024, 10), make_tensor(10), make_tensor(10), 2, eps=1e-3)[1] == 1
    with conv.select_mode("triton"):
        (x, moments), first = count_launches(conv.conv3x3, make_tensor(128, 3, 8, 8), make_tensor(64, 3, 3, 3), 2)
    assert (first, count_launches(norm_act, x, make_tensor(64), make_tensor(64), 2, eps=1e-3, moments=moments)[1]) == (
        1,
        1,
    )


def test_first_block_grid_fits_one_h100_wave(triton_backend):
    with record_launches() as recorded:
        launches.run_norm((128, 64, 32, 32), "noise", torch.bfloat16)
    assert [torch.Size(launch.grid).numel() for launch in recorded] == [256] * 4


def test_kernels_are_not_specialised_on_stream_arguments(triton_backend):
    with record_launches() as recorded:
        launches.launch_unvectorized()
        launches.launch_vectorized()
    random_kernels = [launch.kernel for launch in recorded if "stream_id" in launch.kernel.arg_names]
    unspecialised = [
        k.kwargs["do_not_specialize"] if hasattr(k, "kwargs") else k.do_not_specialize for k in random_kernels
    ]
    assert unspecialised and all({"stream_id", "hypothesis", "domain"} <= set(names) for names in unspecialised)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.slow
def test_reference_implementations_are_capturable(monkeypatch, dtype):
    """Reading a fake tensor's value raises an error. `lift_fresh` would be a host-to-device copy."""
    monkeypatch.setenv("FASTDA_KERNELS", "torch")
    with FakeTensorMode(allow_non_fake_inputs=True):
        draw = make_draw("cpu", domains=range(2))
        with OperatorRecorder() as recorder:
            random.uniform(draw, 5), random.normal(draw, 5), random.sample(draw, (5, 7), 3, torch.arange(5))
            launches.run_backward(noise.dropout_noise(make_tensor(4, 5, dtype=dtype), draw))
            launches.run_backward(
                conv.conv3x3(make_tensor(4, 3, 5, 5, dtype=dtype), make_tensor(4, 3, 3, 3, dtype=dtype), 2).output
            )
            for variant in VARIANTS:
                launches.run_norm((4, 5, 3, 3), variant, dtype)
            launches.run_images(5, torch.uint8, True, dtype)
            launches.run_optim(7, True, torch.bfloat16, True, True)
    assert "aten::convolution_backward" in recorder.names and not any("lift_fresh" in name for name in recorder.names)


@pytest.mark.slow
def test_kernels_package_runs_without_triton():
    script = """
import sys
sys.modules["triton"] = None
import torch
from tests.kernels import launches
from fastda.kernels import backend
from fastda.kernels import conv
assert not backend.HAS_TRITON
launches.run_norm((4, 5, 3, 3), "noise", torch.float32)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])

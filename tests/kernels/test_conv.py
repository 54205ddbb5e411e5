import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fastda.errors import UserError
from fastda.kernels import conv, layers
from fastda.kernels.backend import record_launches
from fastda.kernels.conv import choice as conv_choice
from fastda.kernels.conv import kernel as conv_triton
from fastda.kernels.conv.choice import Autotuner, Layer
from fastda.kernels.norm import norm_act
from tests.support.tensors import assert_near, randn

LAYER = Layer((2, 3, 4, 5), (4, 3, 3, 3), 2, False, torch.float16)


def make_inputs(device, n, inputs, outputs, height, width, dtype=torch.float32):
    x = randn(n, inputs, height, width, device=device, dtype=dtype)
    return x.requires_grad_(), (randn(outputs, inputs, 3, 3, device=device, dtype=dtype) / 4).requires_grad_()


def check_moments(output, moments, groups):
    ones = torch.ones(output.shape[1], device=output.device)
    result = norm_act(output, ones, ones, groups, eps=1e-3, moments=moments)
    var, mean = torch.var_mean(layers.view_groups(output.double(), groups), 1)
    assert_near(result.mean, mean)
    torch.testing.assert_close(result.var.double(), var, rtol=1e-3, atol=1e-6)


@settings(max_examples=15)
@given(
    sizes=st.tuples(st.sampled_from([1, 3, 8, 11]), st.sampled_from([1, 5, 17]), st.integers(1, 7), st.integers(1, 7)),
    groups=st.integers(1, 2),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
)
@pytest.mark.slow
def test_matches_conv2d(backend, device, sizes, groups, dtype):
    x, weight = make_inputs(device, 2 * groups, *sizes, dtype)
    expected = F.conv2d(x.double(), weight.double(), padding=1)
    grad = torch.randn(expected.shape).to(x)
    dx, dweight = torch.autograd.grad(expected, [x, weight], grad.double())
    with conv.select_mode("triton"):
        output, moments = conv.conv3x3(x, weight, groups)
        assert_near(conv.compute_input_grad(grad, weight), dx, dtype)
    assert output.dtype == dtype and layers.make_dense(output) is output and (moments is None) == (backend == "torch")
    assert_near(output, expected, dtype)
    for actual, expected_grad in zip(torch.autograd.grad(output, [x, weight], grad), [dx, dweight], strict=True):
        assert_near(actual, expected_grad, dtype)
    check_moments(output, moments, groups)


@pytest.mark.parametrize(
    ("inputs", "outputs", "flip"), [(3, 20, False), (16, 16, False), (16, 70, False), (16, 3, True)]
)
@pytest.mark.slow
def test_every_tiling_matches_conv2d(triton_backend, device, monkeypatch, inputs, outputs, flip):
    monkeypatch.setattr(layers, "_MAX_PROGRAMS", 4)  # several tiles to a part, the last of them short
    x, weight = (t.detach() for t in make_inputs(device, 6, inputs, outputs, 9, 11, torch.float16))
    expected = F.conv2d(x.double(), weight.double(), padding=1)
    weight = layers.make_dense(weight.transpose(0, 1).flip(2, 3)) if flip else weight
    for config in conv_triton.list_tilings(inputs, outputs, x.dtype):
        output, moments = conv_triton.convolve(x, weight, 2, flip, config)
        assert_near(output, expected, x.dtype)
        check_moments(output, moments, 2)


def test_epilogue_variance_is_stable_with_large_mean(triton_backend, device, monkeypatch):
    monkeypatch.setattr(layers, "_MAX_PROGRAMS", 2)
    x, weight = (t.detach() for t in make_inputs(device, 2, 1, 2, 10, 10))
    weight[:] = F.pad(torch.ones(1, 1), (1, 1, 1, 1))
    with conv.select_mode("triton"):
        check_moments(*conv.conv3x3(x + 3000, weight, 1), 1)


def test_nan_propagates_to_receptive_field_and_group_moments(triton_backend, device):
    x, weight = (t.detach() for t in make_inputs(device, 2, 3, 4, 5, 5))
    x[1, 2, 0, 0] = torch.nan
    with conv.select_mode("triton"):
        output, moments = conv.conv3x3(x, weight, 2)
    assert output[1, :, :2, :2].isnan().all() and output.isnan().sum() == 16
    assert moments[1, :, 1:].isnan().all() and moments[0].isfinite().all()


def test_mode_applies_to_other_threads_and_is_restored(triton_backend):
    def count_launches():
        with record_launches() as recorded:
            conv.conv3x3(*make_inputs("cpu", 2, 3, 4, 5, 5), 1)
        return len(recorded)

    with conv.select_mode("triton"), ThreadPoolExecutor() as pool:
        with conv.select_mode("cudnn"):
            assert count_launches() == 0
        assert pool.submit(count_launches).result() == 1
    assert count_launches() == 0
    with pytest.raises(UserError, match="did you mean 'cudnn'"), conv.select_mode("cudn"):
        pass


def make_autotuner(device, times, description="a GPU"):
    """The timer returns `times` in order, the library's first, and raises when they are exhausted."""
    remaining = list(times)
    return Autotuner(device, description, lambda function: remaining.pop(0))


@pytest.mark.parametrize(
    ("times", "expected"), [((1, 2, 3), None), ((3, 2, 1), LAYER.list_tilings()[1]), ((1, 1, 1), None)]
)
def test_autotuner_selects_and_caches_fastest_tiling(triton_backend, device, times, expected):
    state, first = torch.get_rng_state(), make_autotuner(device, times)
    assert first.select_tiling(LAYER, allow_timing=True) == expected
    assert torch.equal(state, torch.get_rng_state())
    assert make_autotuner(device, []).select_tiling(LAYER, allow_timing=True) == expected
    assert [path.name for path in first.path.parent.iterdir()] == ["conv.json"]
    first.path.unlink()
    assert first.select_tiling(LAYER, allow_timing=True) == expected


def test_autotuner_times_uncached_layers_only_outside_capture(triton_backend, device):
    backward = Layer((2, 4, 4, 5), (4, 3, 3, 3), 1, True, torch.float32)
    assert make_autotuner(device, (1, 2, 3)).select_tiling(LAYER, allow_timing=True) is None
    other = make_autotuner(device, (2, 1, 3, 2, 1), "another GPU")
    assert other.select_tiling(LAYER, allow_timing=False) is None
    assert other.select_tiling(LAYER, allow_timing=True) == LAYER.list_tilings()[0]
    assert other.select_tiling(backward, allow_timing=True) == backward.list_tilings()[0]
    assert len(json.loads(other.path.read_text())) == 3


@pytest.mark.parametrize("corruption", ["truncated", "list", "stale", "directory"])
def test_autotuner_recovers_from_corrupt_cache(triton_backend, device, corruption):
    first = make_autotuner(device, (1, 2, 3))
    first.select_tiling(LAYER, allow_timing=True)
    text = first.path.read_text()
    first.path.unlink()
    if corruption == "directory":
        first.path.mkdir()
    else:
        first.path.write_text(
            {"truncated": text[:20], "list": "[1]", "stale": text.replace('"None"', '"gone"')}[corruption]
        )
    assert make_autotuner(device, (3, 1, 2)).select_tiling(LAYER, allow_timing=True) == LAYER.list_tilings()[0]


def test_cache_key_contains_gpu_and_versions(triton_backend, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "H100")
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91000)
    key = conv_choice.describe_device(torch.device("cuda"))
    assert all(part in key for part in ["H100", f"torch {torch.__version__}", "triton 3.", "cudnn 91000"])


@pytest.mark.gpu
@pytest.mark.parametrize("inputs", [3, 64])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_autotuned_layer_is_capturable(triton_backend, device, inputs, dtype):
    torch.use_deterministic_algorithms(False)
    conv._get_autotuner.cache_clear()
    x, weight = make_inputs(device, 128, inputs, 64, 32, 32, dtype)
    expected = conv.conv3x3(x, weight, 2).output.detach()
    if torch.cuda.get_device_capability() >= (8, 0):  # older GPUs get the library untimed
        assert conv._get_autotuner(x.device).path.exists()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = conv.conv3x3(x, weight, 2).output
    graph.replay()
    assert_near(actual, expected, dtype)

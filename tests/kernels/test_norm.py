import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fastda.errors import UserError
from fastda.kernels import layers, noise
from fastda.kernels.backend import record_launches
from fastda.kernels.norm import norm_act
from tests.support.tensors import assert_near, make_draw, randn, use_reference_backend

EPS = 1e-3
VARIANTS = ["none", "residual", "pool", "noise", "mean"]


def compute_expected(x, weight, bias, groups, slope, tail, draw, residual):
    """Run PyTorch's layers in float64 per group, and return the output, the means and the variances."""
    weight, bias = (p.double().view(-1, x.shape[1]) for p in (weight, bias))
    means, variances = torch.zeros(2, groups, x.shape[1], dtype=torch.float64, device=x.device)
    outputs = []
    for g, rows in enumerate(x.double().chunk(groups)):
        row = g * len(weight) // groups
        outputs.append(F.batch_norm(rows, means[g].data, variances[g].data, weight[row], bias[row], True, 1.0, EPS))
    y = F.leaky_relu(torch.cat(outputs) + (0 if residual is None else residual), slope)
    y = F.max_pool2d(y, 2) if tail == "pool" else y.mean((2, 3)) if tail == "mean" else y
    if draw is not None:
        keep, normal = noise.masks(draw, y.shape)
        y = y * keep * 2 + normal
    return y, means, variances


def make_arguments(device, shape, variant, hypotheses=1, domains=1, shared=False, slope=0.1, dtype=torch.float32):
    """The arguments of `norm_act`. x takes few values, so that the pool has ties; scales are of either sign."""
    groups, affine_dtype = hypotheses * domains, layers.get_accumulation_dtype(dtype)
    shape = (groups * shape[0], *shape[1:])
    x = (randn(*shape, device=device, dtype=dtype) * 4).round() / 2 + 1
    affine = shape[1:2] if shared else (hypotheses, shape[1])
    return {
        "x": x.requires_grad_(),
        "weight": randn(*affine, device=device, dtype=affine_dtype).requires_grad_(),
        "bias": randn(*affine, device=device, dtype=affine_dtype).requires_grad_(),
        "groups": groups,
        "slope": slope,
        "tail": {"residual": "none", "noise": "pool"}.get(variant, variant),
        "draw": make_draw(device, 3, 4, 0, 5, range(hypotheses), range(domains)) if variant == "noise" else None,
        "residual": randn(*shape, device=device, dtype=dtype).requires_grad_() if variant == "residual" else None,
    }


def get_differentiable_inputs(arguments):
    return [value for value in arguments.values() if torch.is_tensor(value) and value.requires_grad]


def check_against_pytorch(arguments):
    dtype, inputs, groups = arguments["x"].dtype, get_differentiable_inputs(arguments), arguments["groups"]
    result, (expected, mean, var) = norm_act(**arguments, eps=EPS), compute_expected(**arguments)
    assert result.output.dtype == dtype and layers.make_dense(result.output) is result.output
    assert_near(result.output, expected, dtype)
    assert result.mean.is_contiguous() and result.var.is_contiguous()
    assert_near(result.mean, mean, layers.get_accumulation_dtype(dtype))
    assert_near(result.var, var, layers.get_accumulation_dtype(dtype))
    grad = torch.randn(expected.shape).to(result.output)
    if arguments["residual"] is not None:  # a sum of rounded terms can change the sign of the activation's input
        grad = grad * (compute_expected(**{**arguments, "slope": 1.0})[0].abs() > 0.05)
    expected_grads = torch.autograd.grad(expected, inputs, grad.double())
    for actual, expected_value in zip(torch.autograd.grad(result.output, inputs, grad), expected_grads, strict=True):
        assert_near(actual, expected_value, dtype)
    if arguments["draw"] is None and arguments["residual"] is None:
        subset, size = range(groups // 2, groups), len(grad) // groups
        assert_near(
            result.input_grad(grad[subset.start * size :], subset), expected_grads[0][subset.start * size :], dtype
        )


@settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(1, 3), st.sampled_from([1, 3, 10, 16, 33]), st.integers(2, 7), st.integers(2, 7)),
    variant=st.sampled_from(VARIANTS),
    hypotheses=st.integers(1, 2),
    domains=st.integers(1, 2),
    shared=st.booleans(),
    slope=st.sampled_from([0.0, 0.1, 1.0]),
)
@pytest.mark.slow
def test_matches_pytorch_layers(backend, device, shape, variant, hypotheses, domains, shared, slope):
    check_against_pytorch(make_arguments(device, shape, variant, hypotheses, domains, shared, slope))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("shape", "dtype"), [((5, 35, 11, 13), torch.float32), ((7, 32, 12, 12), torch.float16)])
@pytest.mark.slow
def test_multiple_parts_and_tiles_per_group(backend, device, monkeypatch, shape, dtype, variant):
    monkeypatch.setattr(layers, "_MAX_PROGRAMS", 8 if shape[1] > 32 else 4)
    check_against_pytorch(make_arguments(device, shape, variant, domains=2, dtype=dtype))


@pytest.mark.slow
def test_part_count_exceeds_reduction_block(triton_backend, device):
    check_against_pytorch(make_arguments(device, (2100, 17), "none"))


@pytest.mark.parametrize("variant", VARIANTS)
def test_bf16_matches_pytorch_layers(backend, device, variant):
    check_against_pytorch(make_arguments(device, (3, 16, 6, 6), variant, hypotheses=2, dtype=torch.bfloat16))


@pytest.mark.parametrize("variant", VARIANTS)
def test_float64_uses_reference_implementation(triton_backend, device, variant):
    check_against_pytorch(make_arguments(device, (2, 3, 5, 4), variant, 2, 2, dtype=torch.float64))


@pytest.mark.parametrize("shape", [(2, 10), (64, 10), (3, 2048), (4, 6, 1, 1)])
@pytest.mark.slow
def test_flat_features_match_pytorch_layers(backend, device, shape):
    check_against_pytorch(make_arguments(device, shape, "none", hypotheses=1 if shape[1] > 100 else 2, slope=1.0))


@pytest.mark.parametrize("variant", VARIANTS)
def test_kernel_matches_reference_on_strided_input(triton_backend, device, variant):
    arguments = make_arguments(device, (3, 9, 5, 6), variant, 2, 2)
    arguments["x"] = arguments["x"].contiguous()

    def compute_results():
        result = norm_act(**arguments, eps=EPS)
        return *result[:3], *torch.autograd.grad(result.output.square().sum(), get_differentiable_inputs(arguments))

    with use_reference_backend():
        expected = compute_results()
    for actual, expected_value in zip(compute_results(), expected, strict=True):
        assert_near(actual, expected_value)


def test_zero_scale_routes_pool_gradient_to_first_pixel(backend, device):
    arguments = make_arguments(device, (2, 4, 4, 4), "pool")
    arguments["weight"].data.zero_()
    check_against_pytorch(arguments)


@pytest.mark.parametrize("rows", [50, 1000])
def test_variance_is_stable_with_large_mean(backend, device, rows):
    x, ones = randn(rows, 32, device=device) + 10_000, torch.ones(32, device=device)
    result = norm_act(x, ones, ones, 1, eps=EPS)
    torch.testing.assert_close(result.var[0].double(), x.double().var(0), rtol=1e-3, atol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_nan_propagates_only_within_group_and_channel(backend, device, variant):
    arguments = make_arguments(device, (2, 3, 5, 5), variant, domains=2, slope=0.0)
    x = arguments["x"]
    grad = torch.ones_like(norm_act(**arguments, eps=EPS).output)
    grad[3, 1] = torch.nan
    leaky = norm_act(**{**arguments, "slope": 0.1}, eps=EPS).output
    x.data[3, 1, 4, 4], original = torch.nan, x.data[3, 1, 4, 4].clone()  # a pixel that the pool discards
    result = norm_act(**arguments, eps=EPS)
    x.data[3, 1, 4, 4] = original
    assert result.var.isnan().nonzero().tolist() == [[1, 1]]
    for values in (result.output, torch.autograd.grad(leaky, x, grad)[0]):
        assert values[2:, 1].isnan().all() and values.isnan().sum() == values[2:, 1].numel()


def test_frozen_weights_get_no_gradient(backend, device):
    arguments = make_arguments(device, (2, 5, 4, 4), "pool", 2, 2)
    check_against_pytorch({**arguments, "weight": arguments["weight"].detach(), "bias": arguments["bias"].detach()})


def test_output_without_activation_may_be_changed_in_place(backend, device):
    arguments = make_arguments(device, (2, 5, 4, 4), "none", slope=1.0)
    actual = norm_act(**arguments, eps=EPS).output.relu_()
    expected = compute_expected(**arguments)[0].relu()
    assert_near(*(torch.autograd.grad(y.sum(), arguments["x"])[0] for y in (actual, expected)))


@pytest.mark.parametrize("variant", VARIANTS)
def test_memory_is_freed_without_the_garbage_collector(backend, device, variant):
    gc.disable()
    try:
        with record_launches() as launches:  # the interpreter creates reference cycles
            output = weakref.ref(norm_act(**make_arguments(device, (2, 3, 4, 4), variant), eps=EPS).output)
            launches.clear()
        assert output() is None
    finally:
        gc.enable()


def test_invalid_shapes_raise_user_error(device):
    with pytest.raises(UserError, match="batch_size"):
        norm_act(**make_arguments(device, (1, 10), "none", domains=2), eps=EPS)
    with pytest.raises(UserError, match="larger image_size"):
        norm_act(**make_arguments(device, (4, 3, 1, 1), "pool"), eps=EPS)
    with pytest.raises(UserError, match="too large"):
        layers.count_group_pixels(torch.empty(2**11, 64, 128, 128, device="meta"), 1)

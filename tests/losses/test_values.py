"""Values and gradients against float64, over shapes, dtypes and strides."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastda import losses
from fastda.kernels.losses.diversity import diversity_and_distance
from fastda.kernels.losses.vat_divergence import vat_divergence_gradient
from tests.losses.cases import (
    CASES,
    ROW_CASES,
    as_tuple,
    assert_close,
    assert_matches_reference,
    create_input_pair,
    parametrize_cases,
)

pytestmark = pytest.mark.usefixtures("backend")

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
LAYOUTS = {
    "contiguous": lambda x: x,
    "reversed": lambda x: x.permute(*reversed(range(x.dim()))).contiguous().permute(*reversed(range(x.dim()))),
    "every other column": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "padded rows": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "slice of a stack": lambda x: torch.stack([x, x], 1)[:, 1],
    "expanded": lambda x: x[:1].expand(x.shape),
}
layouts = st.sampled_from(list(LAYOUTS))


@pytest.mark.slow
@parametrize_cases(CASES)
@settings(max_examples=12)
@given(
    rows=st.lists(st.integers(1, 5), min_size=1, max_size=3),
    classes=st.integers(2, 40),
    dtype=st.sampled_from(DTYPES),
    layout=st.tuples(layouts, layouts),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    seed=st.integers(0, 1000),
)
def test_loss_matches_float64_reference(case, device, rows, classes, dtype, layout, reduction, seed):
    torch.manual_seed(seed)
    inputs = create_input_pair(*rows, classes * (1 + case.joint), device=device, dtype=dtype)
    a, b = (LAYOUTS[name](x.detach()).requires_grad_() for name, x in zip(layout, inputs, strict=True))
    results = assert_matches_reference(case, a, b, reduction)
    assert all(y.dtype == (dtype if case is CASES["vat_perturb"] else torch.float32) for y in results)


@pytest.mark.slow
@parametrize_cases(CASES)
@pytest.mark.parametrize("shape", [(301, 10), (1, 2), (2, 8194)], ids=["many tiles", "one row", "two chunks"])
def test_loss_matches_reference_across_tile_boundaries(case, shape, device):
    assert_matches_reference(case, *create_input_pair(*shape, device=device))


@pytest.mark.parametrize("name", ["entropy", "dual_joint_losses"])
def test_forward_matches_reference_for_100k_classes(name, device):
    """Forward only: the backward kernel has no loop, and other tests give it several chunks."""
    a, b = create_input_pair(1, 100_002, device=device)
    case = CASES[name]
    expected = as_tuple(case.reference(a.double(), b.double()))
    for result, expected_value in zip(as_tuple(case.fused(a, b, "none")), expected, strict=True):
        assert_close(result, expected_value)


@pytest.mark.gpu
@parametrize_cases(CASES)
@pytest.mark.parametrize("shape", [(1_000_000, 10), (3, 200_000), (4096, 1000)])
def test_loss_matches_reference_for_large_shapes(case, shape, device):
    a, b = create_input_pair(*shape, device=device)
    for result, expected_value in zip(
        as_tuple(case.fused(a, b, "none")), as_tuple(case.reference(a.double(), b.double())), strict=True
    ):
        assert_close(result, expected_value, scale=10)
        if case.by_row:
            assert any(
                torch.isclose(y.double(), expected_value.mean(), rtol=1e-4) for y in as_tuple(case.fused(a, b, "mean"))
            )


@parametrize_cases(ROW_CASES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(0, 4), (3, 0, 4), (4,), (5, 4)])
def test_reductions_match_reference_for_empty_and_small_batches(case, shape, reduction, device):
    assert_matches_reference(case, *create_input_pair(*shape, device=device), reduction)


@parametrize_cases(CASES)
def test_mixed_dtype_inputs_match_reference(case, device):
    a, b = create_input_pair(4, 6, device=device)
    assert_matches_reference(case, a, b.detach().bfloat16().requires_grad_())


@parametrize_cases(CASES)
def test_float64_is_preserved_and_passes_gradgradcheck(case, device):
    a, b = create_input_pair(2, 4, device=device, dtype=torch.float64)
    b.requires_grad_("b" in case.differentiable_inputs)
    assert all(y.dtype == torch.float64 for y in as_tuple(case.fused(a, b, "mean")))
    assert torch.autograd.gradgradcheck(lambda a, b: case.fused(a, b, "mean"), (a, b), fast_mode=True)


@parametrize_cases(CASES)
def test_gradient_penalty_matches_reference(case, device):
    """Second derivatives in fp32, where one input is computed from the other."""

    def compute_penalty_gradient(loss, x):
        total = sum(y.mean().square() for y in as_tuple(loss(x, x.flip(-1) * 0.5)))
        (gradient,) = torch.autograd.grad(total, x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)[0]

    x = create_input_pair(3, 4, device=device)[0]
    expected = compute_penalty_gradient(case.reference, x.detach().double().requires_grad_())
    assert_close(
        compute_penalty_gradient(lambda a, b: case.fused(a, b, "mean"), x),
        expected,
        scale=10 * expected.abs().max().item(),
    )


@pytest.mark.parametrize("shape", [(2, 5, 10), (2, 8200), (0, 3)])
def test_vat_divergence_gradient_equals_softmax_difference(shape, device):
    clean, perturbed = create_input_pair(*shape, device=device)
    perturbed = perturbed.bfloat16()
    gradient = vat_divergence_gradient(clean, perturbed)
    assert gradient.dtype == torch.bfloat16 and not gradient.requires_grad
    assert_close(gradient, perturbed.double().softmax(-1) - clean.double().softmax(-1), scale=0.1)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_diversity_is_clamped_with_zero_gradient_above_cap(layout, device):
    a, b = (x.contiguous(memory_format=layout) for x in create_input_pair(40, 6, 4, 4, device=device))
    (distance,) = assert_matches_reference(CASES["diversity"], a, b)
    capped, logged = diversity_and_distance(a, b, distance.item() / 2)
    assert capped == distance / 2 and logged == distance and not logged.requires_grad
    assert not any(g.any() for g in torch.autograd.grad(capped, (a, b)))


def test_diversity_matches_reference_with_more_tiles_than_programs(device, monkeypatch):
    monkeypatch.setattr("fastda.kernels.losses.diversity._MAX_PROGRAMS", 6)
    assert_matches_reference(CASES["diversity"], *create_input_pair(50, 130, device=device))


def test_domain_loss_accepts_different_shapes(device):
    source, target = create_input_pair(2, 3, 1, device=device)[0], create_input_pair(1500, device=device, scale=30)[0]
    assert_matches_reference(CASES["domain_loss"], source, target)
    confident = losses.domain_loss(torch.tensor(20.0, device=device), torch.tensor(-20.0, device=device))
    assert confident.item() == pytest.approx(2.0611536e-9, rel=1e-4)


@pytest.mark.parametrize(
    ("module", "function", "arguments"),
    [
        (losses.L1Agreement("sum"), lambda *x: losses.l1_agreement(*x, "sum"), "ab"),
        (losses.Discrepancy("none"), lambda *x: losses.discrepancy(*x, "none"), "ab"),
        (losses.Entropy("sum"), lambda *x: losses.entropy(*x, "sum"), "a"),
        (losses.VATDivergence("sum"), lambda *x: losses.vat_divergence(*x, "sum"), "ab"),
        (losses.CrossEntropy("sum", ignore_index=1), lambda *x: losses.cross_entropy(*x, "sum", ignore_index=1), "ay"),
        (
            losses.JointCrossEntropy(label_smoothing=0.2),
            lambda *x: losses.joint_cross_entropy(*x, label_smoothing=0.2),
            "ayd",
        ),
        (
            losses.DualJointLosses(weight=torch.arange(4.0)),
            lambda *x: losses.dual_joint_losses(*x, weight=torch.arange(4.0, device=x[0].device)),
            "abyd",
        ),
        (losses.VATPerturb(2), lambda *x: losses.vat_perturb(*x, 2), "ab"),
        (losses.DomainLoss(), losses.domain_loss, "ab"),
        (losses.Diversity(0.5), lambda *x: losses.diversity(*x, 0.5), "ab"),
    ],
    ids=lambda x: type(x).__name__ if isinstance(x, torch.nn.Module) else "",
)
def test_module_matches_functional_loss(module, function, arguments, device):
    a, b = create_input_pair(3, 4, device=device)
    values = [{"a": a, "b": b, "y": torch.tensor([0, 1, 0], device=device), "d": 1}[name] for name in arguments]
    torch.testing.assert_close(module.to(device)(*values), function(*values), rtol=0, atol=0)

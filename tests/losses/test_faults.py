"""Edge cases of the fused losses: aliasing, extreme values, large offsets, mixed precision and graph capture."""

import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fastda import losses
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


def sum_losses(case, a, b):
    return sum(y.sum() for y in as_tuple(case.fused(a, b, "mean")))


def compute_gradients(loss, *inputs, **options):
    return torch.autograd.grad(loss, inputs, materialize_grads=True, **options)


@parametrize_cases(CASES)
def test_backward_is_repeatable_and_modifies_no_tensor_in_place(case, device):
    a, b = create_input_pair(5, 6, device=device)
    results = as_tuple(case.fused(a, b, "none"))
    output_grads = [torch.randn_like(y) for y in results]
    tensors = [a, b, *output_grads, *results]
    original_values = [x.detach().clone() for x in tensors]
    first = compute_gradients(results, a, b, grad_outputs=output_grads, retain_graph=True)
    saved_tensors = [g.clone() for g in first]
    second = compute_gradients(results, a, b, grad_outputs=output_grads)
    torch.testing.assert_close(
        [*tensors, *first, *second], [*original_values, *saved_tensors, *saved_tensors], rtol=0, atol=0
    )


@parametrize_cases(CASES)
def test_result_supports_in_place_modification(case, device):
    a, b = create_input_pair(5, 6, device=device)
    expected = compute_gradients(3 * as_tuple(case.fused(a, b, "none"))[0].sum(), a, b)
    torch.testing.assert_close(compute_gradients(as_tuple(case.fused(a, b, "none"))[0].mul_(3).sum(), a, b), expected)


@parametrize_cases(CASES)
def test_input_modified_before_backward_raises_or_keeps_gradients(case, device):
    a, b = create_input_pair(5, 6, device=device)
    expected = compute_gradients(sum_losses(case, a, b), a, b)
    copies = a.clone(), b.clone()
    loss = sum_losses(case, *copies)
    for copy in copies:
        copy.zero_()
    try:
        actual = compute_gradients(loss, a, b)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
    else:
        torch.testing.assert_close(actual, expected)


@parametrize_cases(ROW_CASES | {"vat_perturb": CASES["vat_perturb"]})
@pytest.mark.parametrize(
    "upstream",
    [
        lambda y: y.new_tensor(0.7).expand(y.shape),
        lambda y: torch.randn_like(y[:, :1]).expand(y.shape),
        lambda y: torch.randn_like(y).transpose(0, 1).contiguous().transpose(0, 1),
    ],
    ids=["expanded", "expanded in one dimension", "transposed"],
)
def test_strided_output_gradients_match_reference(case, upstream, device):
    assert_matches_reference(case, *create_input_pair(3, 5, 6, device=device), "none", upstream)


@pytest.mark.parametrize("used", range(3))
def test_dual_joint_gradient_of_single_result_matches_reference(used, device):
    case = CASES["dual_joint_losses"]
    a, b = create_input_pair(5, 6, device=device)
    a, b = (a.detach(), b) if used == 1 else (a, b.detach())
    x = b if used == 1 else a
    assert_close(
        *compute_gradients(case.fused(a, b, "mean")[used], x),
        *compute_gradients(case.reference(a.double(), b.double())[used].mean(), x),
    )


@pytest.mark.parametrize("name", ["l1_agreement", "discrepancy", "dual_joint_losses", "classifier_discrepancy"])
def test_equal_inputs_give_zero_loss_and_gradient(name, device):
    a = create_input_pair(9, 22, device=device)[0]
    b = a.detach().clone().requires_grad_()
    distance = as_tuple(CASES[name].fused(a, b, "mean"))[-1]
    assert distance == 0
    assert not any(g.any() for g in compute_gradients(distance, a, b))


def test_l1_agreement_with_tied_column_matches_reference(device):
    a, b = (torch.tensor([row], device=device, requires_grad=True) for row in ([0.0, -200, 0], [0.0, 0, -200]))
    assert_matches_reference(CASES["l1_agreement"], a, b)


@parametrize_cases(ROW_CASES | {"domain_loss": CASES["domain_loss"]})
@pytest.mark.parametrize("variant", ["scaled", "shifted"])
def test_large_logits_match_reference(case, variant, device):
    a, b = create_input_pair(6, 10, device=device)
    a, b = (a * 5e3, b * 5e3) if variant == "scaled" else (a + 1e4, b - 1e4)
    assert_matches_reference(case, a, b, "none")


@parametrize_cases(ROW_CASES)
@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min])
def test_masked_logits_match_large_negative_logits(case, mask, device):
    masked = torch.tensor([0, 1, 0, 1, 0, 1, 1, 0], dtype=torch.bool, device=device)  # the labels are 0 and 7
    a, b = (x.detach().masked_fill(masked, mask).requires_grad_() for x in create_input_pair(2, 8, device=device))
    assert_matches_reference(case, a, b, reference=lambda a, b: case.reference(a.clamp(min=-1e4), b.clamp(min=-1e4)))


TRACERS = {"fx": lambda f, *x: make_fx(f)(*x)}
if hasattr(torch.jit, "trace"):  # torch 2.16 has none
    TRACERS["jit"] = lambda f, *x: torch.jit.trace(f, x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)
@pytest.mark.parametrize("name", ["entropy", "vat_divergence", "vat_perturb"])
def test_trace_retains_guards_for_extreme_values(name, tracer, monkeypatch):
    """On a CPU, overflow guards are skipped for inputs in a safe range. A trace must not record that fast path."""
    monkeypatch.setenv("FASTDA_KERNELS", "torch")
    a, b = torch.randn(2, 4, 6)
    traced = tracer(lambda a, b: CASES[name].fused(a, b, "mean"), a, b)
    a[:, 0] = b[:, 0] = 1e25 if name == "vat_perturb" else -math.inf
    torch.testing.assert_close(traced(a, b), CASES[name].fused(a, b, "mean"))


def test_entropy_ignores_fully_masked_chunk(device):
    x = torch.full((1, 8200), -math.inf, device=device)
    x[0, -4:] = -50.0
    assert losses.entropy(x).item() == pytest.approx(math.log(4))


def test_divergence_is_infinite_when_only_the_perturbed_class_is_masked(device):
    perturbed = torch.tensor([[0.0, -math.inf]], device=device)
    assert losses.vat_divergence(torch.zeros_like(perturbed), perturbed) == math.inf


@parametrize_cases(CASES)
@pytest.mark.parametrize("input_name", "ab")
def test_nan_input_propagates_to_loss_and_gradients(case, input_name, device):
    a, b = create_input_pair(4, 6, device=device)
    with torch.no_grad():
        (a if input_name == "a" else b)[2, 3] = math.nan
    expected = as_tuple(case.reference(a, b))
    for result, expected_value in zip(as_tuple(case.fused(a, b, "none")), expected, strict=True):
        assert torch.equal(result.isnan(), expected_value.isnan())
    loss, expected_value = sum_losses(case, a, b), sum(y.sum() for y in expected)
    assert loss.isnan() == expected_value.isnan()
    for actual, expected_gradients in zip(
        compute_gradients(loss, a, b), compute_gradients(expected_value, a, b), strict=True
    ):
        assert actual.isnan().any() == expected_gradients.isnan().any()  # GradScaler relies on NaN gradients


@pytest.fixture(scope="module")
def large_storage(device, tmp_path_factory):
    """2^31 + 64 fp16 values. On a CPU they are backed by a sparse file, of which a test accesses a few pages."""
    size = 2**31 + 64
    if device.type == "cuda":
        yield torch.empty(size, dtype=torch.float16, device=device)
        return
    path = tmp_path_factory.mktemp("offsets") / "storage"
    yield torch.from_file(str(path), shared=True, size=size, dtype=torch.float16)
    path.unlink()


@parametrize_cases(CASES)
@pytest.mark.parametrize(
    ("shape", "strides"), [((3, 4), (2**30 + 8, 1)), ((3, 4), (1, 2**31 // 3 + 8))], ids=["rows", "columns"]
)
def test_offsets_beyond_int32_match_reference(case, shape, strides, large_storage, device, monkeypatch):
    if device.type == "cpu":  # the interpreter would copy every argument's whole storage onto itself
        monkeypatch.setattr(torch.UntypedStorage, "copy_", lambda self, source: self)
    a, b = create_input_pair(*shape, device=device, dtype=torch.float16)
    a = large_storage.as_strided(shape, strides).copy_(a.detach()).detach().requires_grad_()
    assert_matches_reference(case, a, b)


@pytest.mark.slow
@parametrize_cases(CASES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_preserves_values_and_gradients(case, dtype, device):
    a, b = create_input_pair(5, 6, device=device, dtype=dtype)
    expected = sum_losses(case, a, b)
    with torch.autocast(device.type, dtype):
        actual = sum_losses(case, a, b)
    assert_close(actual, expected)
    assert actual.dtype == expected.dtype or case is CASES["vat_perturb"]
    for gradient, expected_value in zip(
        compute_gradients(actual, a, b), compute_gradients(expected, a, b), strict=True
    ):
        assert_close(gradient, expected_value)


@pytest.mark.slow
@parametrize_cases(ROW_CASES)
def test_loss_scaling_prevents_fp16_gradient_underflow(case, device):
    """Unscaled, these gradients are below fp16's range; the scale itself is above it."""
    a, b = create_input_pair(5, 6, device=device, dtype=torch.float16)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**30)
    scaled = compute_gradients(scaler.scale(sum_losses(case, a, b) * 2.0**-30), a)[0]
    assert_close(
        scaled,
        compute_gradients(sum(y.mean() for y in as_tuple(case.reference(a.double(), b.double()))), a)[0],
        scale=100,
    )
    assert scaled.any()
    # overflow must remain detectable
    assert not compute_gradients(scaler.scale(sum_losses(case, a, b)), a)[0].isfinite().all()


@pytest.mark.parametrize("size", [1e-25, 1e25, 1e-38, 5e37])
def test_vat_perturb_normalises_extreme_direction_magnitudes(size, device):
    x, direction = (t.detach() for t in create_input_pair(3, 2, 5, device=device, scale=1))
    direction = direction * size
    assert_close(losses.vat_perturb(x, direction, 2.5), CASES["vat_perturb"].reference(x.double(), direction.double()))


def test_vat_perturb_returns_input_for_zero_direction(device):
    x, direction = create_input_pair(3, 2, 5, device=device)
    direction = (direction.detach() * torch.tensor([1, 0, 1], device=device).view(3, 1, 1)).requires_grad_()
    perturbed = losses.vat_perturb(x, direction, 2.5)
    assert torch.equal(perturbed[1], x[1]) and not torch.equal(perturbed[0], x[0])
    assert not compute_gradients(perturbed.square().sum(), direction)[0][1].any()


def test_vmap_per_sample_gradients_match_batch_gradients(device):
    x = create_input_pair(4, 6, device=device)[0]
    assert_close(torch.vmap(torch.func.grad(losses.entropy))(x), *compute_gradients(losses.entropy(x, "sum"), x))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@parametrize_cases(CASES)
def test_loss_runs_on_non_current_device(case):
    with torch.cuda.device(0):
        assert_matches_reference(case, *create_input_pair(300, 10, device="cuda:1"))


@pytest.mark.gpu
@parametrize_cases(CASES)
def test_graph_replay_reads_new_values(case, device):
    a, b = create_input_pair(64, 10, device=device)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        compute_gradients(sum_losses(case, a, b), a, b)
    with torch.cuda.graph(graph, stream=stream):
        captured = compute_gradients(sum_losses(case, a, b), a, b)
    a.detach().normal_()
    graph.replay()
    torch.testing.assert_close(captured, compute_gradients(sum_losses(case, a, b), a, b))

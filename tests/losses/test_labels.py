"""Label handling, cross-entropy options and argument validation."""

import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fastda import losses
from fastda.errors import UserError
from tests.losses.cases import ROOT, assert_close, create_input_pair


@pytest.mark.slow
@given(
    variant=st.sampled_from(["k-way", "source", "target", "per-row domain", "dual"]),
    classes=st.integers(1, 9),
    rows=st.sampled_from([1, 7, 300]),
    weighted=st.booleans(),
    smoothing=st.sampled_from([0.0, 0.1, 1.0]),
    ignore_index=st.sampled_from([-100, -1, 0, 1, 255]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
)
def test_cross_entropy_options_match_pytorch(
    backend, device, variant, classes, rows, weighted, smoothing, ignore_index, reduction
):
    torch.manual_seed(classes)
    columns = classes + 1 if variant == "k-way" else 2 * classes
    a, b = create_input_pair(rows, columns, device=device)
    labels = torch.randint(classes, (rows,), device=device)
    labels[1::3] = ignore_index
    domain = {"k-way": 0, "source": 0, "target": 1}.get(variant, torch.randint(2, (rows,), device=device))
    weight = torch.rand(columns, device=device) + 0.1 if weighted else None
    options = {"weight": weight, "ignore_index": ignore_index, "label_smoothing": smoothing}
    if variant == "k-way":
        actual = losses.cross_entropy(a, labels, reduction, **options)
    elif variant == "dual":
        _, actual, distance = losses.dual_joint_losses(b, a, labels, domain, reduction, **options)
        assert_close(distance, losses.discrepancy(a, b, reduction))
    else:
        actual = losses.joint_cross_entropy(a, labels, domain, reduction, **options)
    column = (labels + domain * classes).masked_fill(labels == ignore_index, -100)
    weight = weight.double() if weighted else None
    expected = F.cross_entropy(a.double(), column, weight, reduction=reduction, label_smoothing=smoothing)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual.sum(), a)[0], torch.autograd.grad(expected.sum(), a)[0])


def test_all_rows_ignored_gives_nan_mean_and_zero_gradient(backend, device):
    x = create_input_pair(3, 4, device=device)[0]
    loss = losses.joint_cross_entropy(x, torch.full((3,), -100, device=device), 1)
    assert loss.isnan() and not torch.autograd.grad(loss, x)[0].any()


def test_class_weights_apply_to_both_domains(backend, device):
    x, labels, domains = (
        create_input_pair(2, 4, device=device)[0],
        torch.tensor([1, 0], device=device),
        torch.tensor([0, 1], device=device),
    )
    weight = torch.tensor([2.0, 3.0], device=device)
    actual = losses.joint_cross_entropy(x, labels, domains, "none", weight=weight)
    assert_close(actual, losses.joint_cross_entropy(x, labels, domains, "none") * weight[labels])


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8])
def test_small_integer_labels_do_not_overflow(backend, device, dtype):
    x, labels = (
        create_input_pair(2, 400, device=device)[0],
        torch.tensor([156, 199], device=device),
    )  # 156 is -100 as a byte
    actual = losses.joint_cross_entropy(x, labels.to(dtype), torch.ones(2, dtype=torch.bool, device=device))
    assert_close(actual, F.cross_entropy(x, labels + 200))


@pytest.mark.slow
@pytest.mark.parametrize("classes", [1, 5, 4100])
def test_logit_labels_use_first_argmax(backend, device, classes):
    x, scores = create_input_pair(4, 2 * classes, device=device)[0], torch.randn(4, classes, device=device)
    scores[0], scores[1, -1], scores[2, classes // 2] = -math.inf, 9, math.nan
    scores[3, [classes // 3, -1]] = 9
    actual = losses.joint_cross_entropy(x, scores.requires_grad_(), 1, "none")
    assert_close(actual, F.cross_entropy(x, scores.argmax(1) + classes, reduction="none"))
    assert torch.autograd.grad(actual.sum(), (x, scores), allow_unused=True)[1] is None


@pytest.mark.parametrize("domain", [0, 1])
@pytest.mark.parametrize("ignore_index", [-3, 1, 4])
def test_ignore_index_is_compared_with_label_not_column(backend, device, domain, ignore_index):
    x, labels = torch.randn(3, 6, device=device), torch.arange(3, device=device)
    expected = F.cross_entropy(x, labels + 3 * domain, reduction="none") * (labels != ignore_index)
    assert_close(losses.joint_cross_entropy(x, labels, domain, "none", ignore_index=ignore_index), expected)


INVALID_TARGETS = [(3, 0), (-1, 1), (-103, 1), (2**32, 0), (0, 2), (2, -1)]  # (label, domain) for three classes


@pytest.mark.skipif(torch.cuda.is_available(), reason="a failed assertion ends a CUDA context")
@pytest.mark.parametrize(("label", "domain"), INVALID_TARGETS)
def test_out_of_range_label_or_domain_raises(backend, label, domain):
    x, labels, domains = torch.zeros(2, 6), torch.tensor([0, label]), torch.tensor([0, domain])
    with pytest.raises(Exception, match="out of bounds"):
        losses.joint_cross_entropy(x, labels, domains)
    with pytest.raises(Exception, match="out of bounds"):
        losses.dual_joint_losses(x, x, labels, domains)
    if domain in (0, 1):
        with pytest.raises(Exception, match="out of bounds"):
            losses.joint_cross_entropy(x, labels, domain)
        with pytest.raises(Exception, match="out of bounds"):
            losses.cross_entropy(x[:, :3], labels)


@pytest.mark.gpu
def test_out_of_range_label_asserts_on_device_without_synchronisation():
    script = """
import torch
from fastda.losses import joint_cross_entropy
x, labels = torch.zeros(2, 6, device="cuda"), torch.tensor([0, 3], device="cuda")
torch.cuda.set_sync_debug_mode("error")
joint_cross_entropy(x, labels, 0)
print("returned", flush=True)
torch.cuda.set_sync_debug_mode("default")
torch.cuda.synchronize()
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert "returned" in run.stdout and "device-side assert" in run.stderr


X, Y = torch.zeros(3, 4), torch.zeros(3, dtype=torch.long)
META_TENSOR = X.to("meta")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.l1_agreement(X, X[:1]), r"^b has shape \[1, 4\], but a has \[3, 4\]"),
        (lambda: losses.discrepancy(X, META_TENSOR), "^b is on meta, but a is on cpu"),
        (lambda: losses.entropy(Y), "^logits must be a float"),
        (lambda: losses.entropy([1.0]), "^logits must be a float.* not list"),
        (lambda: losses.entropy(X[:, :0]), "^logits needs at least one class"),
        (lambda: losses.entropy(X[:, :1]), r"^logits has shape \[3, 1\]: the softmax of one logit"),
        (lambda: losses.l1_agreement(X[:, :1], X[:, :1]), "^a has .* one logit"),
        (lambda: losses.discrepancy(X[:, :1], X[:, :1]), "^a has .* one logit"),
        (lambda: losses.cross_entropy(X[:, :1], Y), "^logits has .* one logit"),
        (lambda: losses.vat_divergence(X[:, :1], X[:, :1]), "^clean has .* one logit"),
        (lambda: losses.vat_loss(torch.nn.Linear(4, 1), X), "one logit"),
        (lambda: losses.entropy(X, "batchmean"), "^unknown reduction 'batchmean'; did you mean 'mean'"),
        (lambda: losses.Entropy("avg"), "^unknown reduction"),
        (lambda: losses.vat_divergence(X, X.T), "^perturbed has shape"),
        (lambda: losses.cross_entropy(X, X), "^labels must be integers"),
        (lambda: losses.cross_entropy(X, Y[:2]), r"^labels must be integers of shape \[3\]"),
        (lambda: losses.cross_entropy(X, Y.to("meta")), "^labels is on meta"),
        (lambda: losses.cross_entropy(X, Y, weight=X[0, :2]), "^weight has shape"),
        (lambda: losses.cross_entropy(X, Y, weight=META_TENSOR[0]), "^weight is on meta"),
        (lambda: losses.cross_entropy(X, Y, label_smoothing=2), "^label_smoothing"),
        (lambda: losses.joint_cross_entropy(X[:, :3], Y, 0), "^logits needs 2K columns"),
        (lambda: losses.joint_cross_entropy(X, X, 0), r"^labels .* logits of shape \[3, 2\]"),
        (lambda: losses.joint_cross_entropy(X, Y, 2), "^domain must be 0"),
        (lambda: losses.joint_cross_entropy(X, Y, Y[:1]), "^domain must be integers"),
        (lambda: losses.dual_joint_losses(X[:, :3], X[:, :3], Y, 0), "^a needs 2K columns"),
        (lambda: losses.vat_perturb(X, X[0], 1), "^direction has shape"),
        (lambda: losses.domain_loss(X, META_TENSOR), "^target_logits is on meta"),
        (lambda: losses.diversity(X[0], X[0], 1), "^a must have shape"),
        (lambda: losses.diversity(X, X, math.nan), "^cap must be"),
        (lambda: losses.vat_loss(torch.nn.Identity(), X, radius=-1), "^radius must be"),
        (lambda: losses.vat_loss(torch.nn.Identity(), X, X[:2]), "^the model's output has shape .* logits has"),
    ],
)
def test_invalid_argument_error_names_parameter(call, message):
    with pytest.raises(UserError, match=message):
        call()

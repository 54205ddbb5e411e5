"""The drop-in losses follow the conventions of tllib and pytorch-adapt."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastda.compat import pytorch_adapt, tllib
from tests.losses.cases import assert_close, create_input_pair

pytestmark = pytest.mark.usefixtures("backend")


def compute_entropies(p, epsilon):
    return -(p * (p + epsilon).log()).sum(1)


@pytest.mark.parametrize("shape", [(5, 7), (2, 3, 4, 5)])
@pytest.mark.parametrize(
    ("fused_loss", "reference"),
    [
        (lambda a, b: tllib.classifier_discrepancy(a.softmax(1), b.softmax(1)), lambda p, q: F.l1_loss(p, q)),
        (lambda a, b: tllib.entropy(a.softmax(1)), lambda p, q: compute_entropies(p, 1e-5)),
        (lambda a, b: tllib.entropy(a.softmax(1), "mean"), lambda p, q: compute_entropies(p, 1e-5).mean()),
        (lambda a, b: tllib.entropy(a.softmax(1), "sum"), lambda p, q: compute_entropies(p, 1e-5)),
        (pytorch_adapt.MCDLoss(), F.l1_loss),
        (pytorch_adapt.MCDLoss(nn.MSELoss()), F.mse_loss),
        (lambda a, b: pytorch_adapt.EntropyLoss()(a), lambda p, q: compute_entropies(p, 0).mean()),
        (lambda a, b: pytorch_adapt.EntropyLoss(return_mean=False)(a), lambda p, q: compute_entropies(p, 0)),
        (
            lambda a, b: pytorch_adapt.EntropyLoss(after_softmax=True)(a.softmax(1)),
            lambda p, q: compute_entropies(p, 0).mean(),
        ),
    ],
)
def test_drop_in_loss_matches_library_formula(fused_loss, reference, shape, device):
    a, b = create_input_pair(*shape, device=device)
    actual, expected = fused_loss(a, b), reference(a.double().softmax(1), b.double().softmax(1))
    assert_close(actual, expected)
    gradient_lists = [torch.autograd.grad(y.sum(), (a, b), materialize_grads=True) for y in (actual, expected)]
    assert_close(*map(torch.stack, gradient_lists))


def test_entropy_of_one_hot_probabilities_is_zero_with_finite_gradient(device):
    p = torch.eye(3, device=device).requires_grad_()
    loss = pytorch_adapt.EntropyLoss(after_softmax=True)(p)
    assert loss == 0 and torch.autograd.grad(loss, p)[0].isfinite().all()


@pytest.mark.parametrize("head", [nn.Flatten(), nn.Identity()], ids=["classifier", "segmenter"])
def test_vat_loss_matches_formula_and_preserves_model_state(head, device):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.BatchNorm2d(4).eval(), head).to(device)
    images = torch.randn(5, 3, 4, 4, device=device)
    logits, vat = model(images), pytorch_adapt.VATLoss(epsilon=2.0)
    model[0].bias.grad = torch.ones_like(model[0].bias)
    torch.manual_seed(1)
    actual = vat(images, logits, model)
    assert [model[1].training, model[2].training] == [True, False] and model[1].num_batches_tracked == 1
    assert model[0].bias.grad.eq(1).all() and model[0].weight.grad is None
    torch.manual_seed(1)
    offset = vat.get_perturbation(images, logits, model.eval())
    assert_close(offset.flatten(1).norm(dim=1), torch.full((5,), 2.0, device=device))
    assert_close(actual, F.kl_div(model(images + offset).log_softmax(1), logits.softmax(1), reduction="batchmean"))

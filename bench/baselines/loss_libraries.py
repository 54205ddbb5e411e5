"""Compares `fastda.compat` with tllib and pytorch-adapt, which must be installed, and prints the differences.

With TRITON_INTERPRET=1 on a CPU, or on a GPU, this checks the kernels; otherwise the reference implementations.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from pytorch_adapt import hooks, layers
from tllib.alignment.mcd import classifier_discrepancy
from tllib.modules.entropy import entropy
from torch import Tensor, nn

from fastda.compat import pytorch_adapt, tllib

STEP_COUNT = 100


def measure_errors(
    actual: Callable[[], Tensor], expected: Callable[[], Tensor], leaves: Sequence[Tensor]
) -> list[float]:
    """Return the maximum error of the value and of the gradients, relative to the largest expected magnitude."""
    results = []
    for loss in (actual, expected):
        torch.manual_seed(1)
        value = loss()
        gradients = torch.autograd.grad(value.sum(), leaves, materialize_grads=True)
        results.append((value.detach(), torch.cat([g.flatten() for g in gradients])))
    return [((x - y).abs().max() / y.abs().max()).item() for x, y in zip(*results, strict=True)]


def compare_losses() -> Iterator[tuple[str, list[float]]]:
    a, b = ((3 * torch.randn(64, 31)).requires_grad_() for _ in "ab")
    p, q = (x.detach().softmax(1).requires_grad_() for x in (a, b))
    yield (
        "tllib classifier_discrepancy",
        measure_errors(lambda: tllib.classifier_discrepancy(p, q), lambda: classifier_discrepancy(p, q), (p, q)),
    )
    yield "tllib entropy", measure_errors(lambda: tllib.entropy(p), lambda: entropy(p), (p,))

    def compare_layer(
        name: str, arguments: Callable[[], tuple], leaves: Sequence[Tensor], **options: Any
    ) -> tuple[str, list[float]]:
        actual, expected = (getattr(library, name)(**options) for library in (pytorch_adapt, layers))
        return f"{name} {options or ''}", measure_errors(
            lambda: actual(*arguments()), lambda: expected(*arguments()), leaves
        )

    yield compare_layer("MCDLoss", lambda: (a, b), (a, b))
    yield compare_layer("EntropyLoss", lambda: (a,), (a,))
    yield compare_layer("EntropyLoss", lambda: (p,), (p,), after_softmax=True, return_mean=False)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
    images = torch.randn(32, 3, 8, 8)
    for options in ({}, {"num_power_iterations": 2, "xi": 0.1}):
        yield compare_layer(
            "VATLoss", lambda: (images, model.eval()(images), model), list(model.parameters()), **options
        )


def create_domains() -> dict[str, Tensor]:
    """Four Gaussian classes, shifted in the target."""
    centres, labels = 2 * torch.randn(4, 16), torch.arange(64) % 4
    return {
        "src_imgs": centres[labels] + torch.randn(64, 16),
        "target_imgs": centres[labels] + torch.randn(64, 16) + 1,
        "src_labels": labels,
        "src_domain": torch.zeros(64),
        "target_domain": torch.ones(64),
    }


def train_vada(library: Any, models: dict[str, nn.Module], data: dict[str, Tensor]) -> tuple[list[float], Tensor]:
    """Train pytorch-adapt's VADA with `library`'s losses. Return the cross-entropy history and the final weights."""
    torch.manual_seed(2)
    models = copy.deepcopy(models)
    g, c, d = (torch.optim.SGD(models[name].parameters(), 0.05) for name in "GCD")
    vat, conditional_entropy = library.VATLoss(epsilon=1.0, xi=0.1), library.EntropyLoss()
    hook = hooks.VADAHook(g_opts=[g, c], d_opts=[d], vat_loss_fn=vat, entropy_loss_fn=conditional_entropy)
    combined = nn.Sequential(models["G"], models["C"])
    history = [
        hook({**models, **data, "combined_model": combined})[1]["g_loss"]["src_c_loss"] for _ in range(STEP_COUNT)
    ]
    return history, nn.utils.parameters_to_vector(combined.parameters()).detach()


def main() -> None:
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    rows = list(compare_losses())
    data, features = create_domains(), nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Tanh())
    heads = layers.MultipleModels(nn.Linear(32, 4), nn.Linear(32, 4))

    def bind_discrepancy_hook(library: Any) -> Callable[[], Tensor]:
        return lambda: hooks.MCDLossHook(loss_fn=library.MCDLoss())({"G": features, "C": heads, **data})[1][
            "discrepancy_loss"
        ]

    rows.append(
        (
            "MCDLossHook",
            measure_errors(
                bind_discrepancy_hook(pytorch_adapt), bind_discrepancy_hook(layers), list(heads.parameters())
            ),
        )
    )
    print(f"{'largest relative difference':<64}{'value':>9}{'gradient':>10}")
    for name, (value, gradient) in rows:
        print(f"{name:<64}{value:>9.1e}{gradient:>10.1e}")

    models: dict[str, nn.Module] = {
        "G": features,
        "C": nn.Linear(32, 4),
        "D": nn.Sequential(nn.Linear(32, 1), nn.Flatten(0)),
    }
    (actual, actual_weights), (expected, expected_weights) = (
        train_vada(lib, models, data) for lib in (pytorch_adapt, layers)
    )
    drift = ((actual_weights - expected_weights).abs().max() / expected_weights.abs().max()).item()
    print(f"VADAHook, {STEP_COUNT} steps: cross-entropy {actual[0]:.5f} to {actual[-1]:.5f} with fastda's losses,")
    print(f"{expected[0]:.5f} to {expected[-1]:.5f} with pytorch-adapt's; the weights differ by {drift:.1e}")
    if not all(difference < 1e-4 for difference in (drift, *(d for _, pair in rows for d in pair))):
        raise SystemExit("a relative difference exceeds the tolerance of 1e-4")


if __name__ == "__main__":
    main()

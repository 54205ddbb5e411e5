"""The fused losses in a plain PyTorch loop: from two moons to the same moons, rotated by 30 degrees."""

import math

import torch
from sklearn.datasets import make_moons
from torch import Tensor, nn

from fastda.losses import cross_entropy, entropy, vat_loss


def make_rotated_moons(seed: int, degrees: float) -> tuple[Tensor, Tensor]:
    points, labels = make_moons(300, noise=0.05, random_state=seed)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return torch.tensor(points - (0.5, 0.25)).float() @ torch.tensor([[cos, sin], [-sin, cos]]), torch.tensor(labels)


def train_model(source: Tensor, labels: Tensor, target: Tensor | None) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(400):
        loss = cross_entropy(model(source), labels)
        if target is not None:  # entropy minimisation and VAT on the unlabelled target
            logits = model(target)
            loss = loss + 0.1 * entropy(logits) + vat_loss(model, target, logits, radius=0.15)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


def main() -> None:
    (source, labels), (target, target_labels) = make_rotated_moons(0, degrees=0), make_rotated_moons(1, degrees=30)
    for name, unlabelled in (("Without adaptation", None), ("With it", target)):
        predicted = train_model(source, labels, unlabelled)(target).argmax(1)
        print(f"{name}: {(predicted == target_labels).float().mean():.1%} of the target")


if __name__ == "__main__":
    main()

"""Co-DA on your own modules and Datasets: from scikit-learn's digits to faded ones. It needs no download."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import fastda


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    faded = 0.3 * images + 0.5 + 0.05 * torch.randn_like(images)
    source = TensorDataset(images[0::2], labels[0::2])
    target = TensorDataset(faded[1::2], labels[1::2])  # these labels are optional, and used only for evaluation

    features = nn.Sequential(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten())
    head = nn.Linear(16 * 6 * 6, 10)
    run = fastda.train("coda_bn", model=(features, head), source=source, target=target, steps=300, baseline=True)

    model = fastda.load(run, model=(features, head))  # a run stores weights, and no code
    print("Predicted", model.predict(faded[1:20:2]), "for", labels[1:20:2].tolist())


if __name__ == "__main__":
    main()

"""Label-free metrics for selecting a grid point. Higher is better, and none rewards a uniform class distribution."""

import numpy as np
import torch
from sklearn.metrics import silhouette_score

from fastda.inference import Examples, Model
from fastda.training.evaluation import compute_label_free_metrics


def compute_selection_metrics(model: Model, examples: Examples) -> dict[str, float]:
    """Return `silhouette`, `information` and `nuclear_norm` of the predictions of `model` on `examples`.

    `silhouette` (Rousseeuw, 1987) measures the separation of the predicted classes, from -1 to 1. It uses the frozen
    input vectors if there are any, since no method can change those, and otherwise the network's features.
    """
    batches = list(model.iter_outputs(examples))
    probabilities = torch.cat([batch.probabilities for batch in batches])
    points = torch.cat([batch.inputs if model.config.vector_size else batch.features for batch in batches])
    labels, metrics = probabilities.argmax(1).numpy(), compute_label_free_metrics(probabilities[None])
    is_defined = 1 < len(np.unique(labels)) < len(labels)
    silhouette = silhouette_score(points - points.mean(0), labels, metric="cosine") if is_defined else -1
    return {"silhouette": float(silhouette)} | {name: metrics[name] for name in ("information", "nuclear_norm")}

"""The teacher of a network that trains on pixels: the ensemble, on the rows of `ImageFeatures`."""

from collections.abc import Mapping

from torch import Tensor

from fastda.adaptation.ensemble import LabelledFeatures, Teacher, fit_teacher
from fastda.adaptation.image_features import GRADIENT_COLUMNS
from fastda.adaptation.self_training import SelfTrainer


class TwoViewSelfTrainer(SelfTrainer):
    """Self-trains on the gradient histograms as far as their neighbours share a class, and otherwise on the network's.

    The network's features cluster by its own errors, and have a homophily near 1 on the source that it trained on.
    """

    def __init__(self, source: LabelledFeatures, target: Tensor, columns: Mapping[str, slice]) -> None:
        self.columns = columns
        super().__init__(source.features[:, columns["gradients"]], source.labels, target[:, columns["gradients"]])
        self.network_trainer = SelfTrainer(
            source.features[:, columns["network"]], source.labels, target[:, columns["network"]]
        )

    def refine(self, target: Tensor, initial: Tensor) -> Tensor:
        on_network = self.network_trainer.refine(target[:, self.columns["network"]], initial)
        return on_network.lerp(super().refine(target[:, self.columns["gradients"]], initial), self.homophily)


def fit_image_teacher(source: LabelledFeatures, target: Tensor, network_skill: float) -> Teacher:
    """Fit the ensemble to both views.

    Args:
        source: Standardised rows [M, D] of `ImageFeatures` without the logits, and their classes.
        target: A random sample [N, D + K] of such rows of the target, with the logits. The teacher classifies these.
        network_skill: The skill of those logits on the source.
    """
    size = source.features.shape[1]
    ranges = {"network": range(size - GRADIENT_COLUMNS), "gradients": range(size - GRADIENT_COLUMNS, size)}
    teacher = fit_teacher(source, target[:, :size], ranges, {}, lambda rows: rows[:, size:], network_skill)
    columns = {name: slice(indices.start, indices.stop) for name, indices in ranges.items()}
    return teacher._replace(self_trainer=TwoViewSelfTrainer(source, target, columns))


def predict_from_gradients(teacher: Teacher, target: Tensor) -> Tensor:
    """Return the classes [N] of `target` according to the hypotheses of `teacher` that read no network."""
    hypotheses = [hypothesis for hypothesis in teacher.hypotheses if hypothesis.view_name == "gradients"]
    return teacher.class_indices[
        Teacher(hypotheses, None, teacher.class_indices).predict(target).probabilities.argmax(1)
    ]

"""The teacher's hypotheses. They differ in their view of the input or in their assumption about the shift.

To add one, subclass `Hypothesis` and append it to `VIEW_HYPOTHESES`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fastda.adaptation.classifiers import (
    FittedClassifier,
    compute_skill,
    fit_kernel_ridge,
    fit_linear_probe,
    fit_logit_scale,
)
from fastda.adaptation.linear_algebra import compute_balanced_weights
from fastda.adaptation.normalization import MomentMatcher, fit_quantile_transform


@dataclass(frozen=True)
class FeatureView:
    """The columns of one encoder, or all columns of a dataset of vectors, with the models that hypotheses share."""

    name: str  # The encoder's name, or "" for a single view.
    columns: slice
    source: Tensor  # [M, C], already restricted to `columns`.
    labels: Tensor  # [M]. Every class from 0 to the maximum occurs.
    target: Tensor  # [N, C], a random sample of the target.

    @cached_property
    def linear_probe(self) -> FittedClassifier:
        return fit_linear_probe(self.source, self.labels)

    @cached_property
    def moment_matcher(self) -> MomentMatcher:
        return MomentMatcher(self.source, self.labels)

    def match_moments(self, target: Tensor) -> Tensor:
        """Return this view's columns of `target`, with the moments of the source under the estimated class prior."""
        return self.moment_matcher.match_moments(target[:, self.columns], self.linear_probe.compute_logits)


class Hypothesis(ABC):
    """A classifier for the target, validated on the labelled source.

    Attributes:
        name: Identifies the class of hypothesis in a run's summary.
        view_name: The name of its `FeatureView`.
        skill: The `compute_skill` on the source.
        vote_count: A factor on its weight in the ensemble.
    """

    name: str
    view_name = ""
    skill: float
    vote_count = 1

    @abstractmethod
    def compute_logits(self, target: Tensor) -> Tensor:
        """Return logits [N, K] for `target` [N, D], a random sample of the target with all columns."""


class ViewHypothesis(Hypothesis):
    """A hypothesis that is fitted once per `FeatureView`."""

    def __init__(self, view: FeatureView) -> None:
        self.view, self.view_name = view, view.name
        self.classify, self.skill = self.fit_classifier()

    def fit_classifier(self) -> FittedClassifier:
        return self.view.linear_probe


class QuantileKernel(ViewHypothesis):
    """Assumes no shift. It is nonlinear, and invariant to monotone transforms of a column."""

    name = "quantile_kernel"

    def fit_classifier(self) -> FittedClassifier:
        self.transform = fit_quantile_transform(torch.cat([self.view.source, self.view.target]))
        return fit_kernel_ridge(self.transform(self.view.source), self.view.labels)

    def compute_logits(self, target: Tensor) -> Tensor:
        return self.classify(self.transform(target[:, self.view.columns]))


class MatchedLinearProbe(ViewHypothesis):
    """Assumes that the shift is an offset and a gain per column, combined with any change of the class prior."""

    name = "matched_linear_probe"

    def compute_logits(self, target: Tensor) -> Tensor:
        return self.classify(self.view.match_moments(target))


class MatchedKernel(MatchedLinearProbe):
    """Assumes the same shift, with nonlinear decision boundaries."""

    name = "matched_kernel"

    def fit_classifier(self) -> FittedClassifier:
        return fit_kernel_ridge(self.view.source, self.view.labels)


VIEW_HYPOTHESES: tuple[type[ViewHypothesis], ...] = (QuantileKernel, MatchedLinearProbe, MatchedKernel)


class ClassNames(Hypothesis):
    """Zero-shot classification by the text embeddings of the class names (Radford et al., 2021).

    The source determines each class's bias and the temperature. Names that carry no meaning have a skill near 0.

    Args:
        view: The view of the image encoder that shares its embedding space with the text.
        embeddings: The class names' embeddings [K, C], as linear functions of the view's standardised columns.
    """

    name = "class_names"
    vote_count = len(VIEW_HYPOTHESES)  # The text is a view of its own.

    def __init__(self, view: FeatureView, embeddings: Tensor) -> None:
        self.view_name, self.columns = view.name, view.columns
        self.mean = compute_balanced_weights(view.labels) @ view.source
        scores = (view.source - self.mean) @ embeddings.T
        self.weights = embeddings.T * fit_logit_scale(scores, view.labels)
        self.skill = compute_skill(scores, view.labels)

    def compute_logits(self, target: Tensor) -> Tensor:
        return (target[:, self.columns] - self.mean) @ self.weights


class TrainedNetwork(Hypothesis):
    """The run's source-only network, or the model that is being refined. It has trained on all of the source.

    Args:
        network: Maps features [N, D] to the logits of all classes.
        class_indices: The classes [K] that the ensemble predicts.
        skill: Its skill on the source.
    """

    name = "network"

    def __init__(self, network: Callable[[Tensor], Tensor], class_indices: Tensor, skill: float) -> None:
        self.network, self.class_indices, self.skill = network, class_indices, skill

    def compute_logits(self, target: Tensor) -> Tensor:
        return self.network(target)[:, self.class_indices]

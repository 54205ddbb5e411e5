"""Metrics of the hypotheses on the target domain, with and without labels."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from fastda.errors import UserError
from fastda.pipelines.datasets.base import DomainDataset
from fastda.pipelines.loaders.data_loader import load_evaluation_batches
from fastda.pipelines.preprocess import Preprocess
from fastda.training.engine_factory import EngineFactory

VALIDATION_SIZE = 1000  # target training samples for model selection, as in the Co-DA paper
MAX_UNLABELLED_SAMPLES = 10_000  # size limit of the final evaluation if the task has no test set
MAX_PROBABILITY_COUNT = 2**22  # limit on the elements of a probability matrix in memory
Metrics = dict[str, Any]  # the keys are documented in `RunSummary`


def choose_batch_size(preprocess: Preprocess, device: torch.device, output_size: int) -> int:
    """Return an inference batch size for `output_size` probabilities per sample. On a CPU it fits the cache."""
    batch_size = min(max((2**21 if device.type == "cuda" else 2**15) // preprocess.pixels, 8), 2048)
    return min(batch_size, max(MAX_PROBABILITY_COUNT // output_size, 1))


class PredictionStatistics(NamedTuple):
    """Statistics of the probabilities [H, N, K] of H hypotheses, N samples and K classes, in less than O(NK) memory."""

    labels: Tensor  # [H, N]: the predicted classes
    probability_sum: Tensor  # [K], of the first hypothesis
    entropy_sum: Tensor  # scalar, of the first hypothesis
    probability_rows: Tensor  # [n, K], of the first hypothesis: all rows or a strided subsample

    @classmethod
    def from_probabilities(cls, probabilities: Tensor, row_slice: slice = slice(None)) -> Self:
        first = probabilities[0].double()
        return cls(probabilities.argmax(-1), first.sum(0), torch.special.entr(first).sum(), first[row_slice])

    @classmethod
    def concatenate(cls, shards: Sequence[Self]) -> Self:
        labels, sums, entropies, rows = zip(*shards, strict=True)
        return cls(torch.cat(labels, 1), torch.stack(sums).sum(0), torch.stack(entropies).sum(), torch.cat(rows))


def compute_label_free_metrics(predictions: PredictionStatistics | Tensor) -> Metrics:
    """Compute the label-free metrics of `RunSummary` from probabilities [H, N, K] or from their statistics.

    All metrics but `agreement` describe the first hypothesis.
    """
    if isinstance(predictions, Tensor):
        predictions = PredictionStatistics.from_probabilities(predictions)
    labels, probability_sum, entropy_sum, rows = predictions
    sample_count, class_count = labels.shape[1], len(probability_sum)
    class_fractions = labels[0].bincount(minlength=class_count) / sample_count
    # Both metrics are divided by their maximum given the predicted marginal, so a uniform marginal is not rewarded.
    marginal_entropy = torch.special.entr(probability_sum / sample_count).sum()
    max_norm = (len(rows) * probability_sum / sample_count).topk(min(rows.shape)).values.sqrt().sum()
    metrics = {
        "information": float((marginal_entropy - entropy_sum / sample_count) / marginal_entropy.clamp(min=1e-3)),
        "nuclear_norm": float((torch.linalg.matrix_norm(rows.nan_to_num(), "nuc") / max_norm).clamp(max=1)),
        "class_balance": float(torch.special.entr(class_fractions).sum()) / math.log(class_count),
        "largest_class_share": 100 * float(class_fractions.max()),
    }
    if pairs := list(itertools.combinations(labels, 2)):
        metrics["agreement"] = 100 * sum(int((a == b).sum()) for a, b in pairs) / (sample_count * len(pairs))
    return metrics


def has_collapsed(metrics: Mapping[str, Any]) -> bool:
    """Return whether one class has over 50% of the predictions and `class_balance` is below 0.5."""
    return bool(metrics["class_balance"] < 0.5 and metrics["largest_class_share"] > 50)


def compute_accuracy(predicted: np.ndarray, labels: np.ndarray) -> float:
    """Return the percentage of `predicted` [N] that equals `labels` [N]."""
    return 100 * int(np.sum(predicted == labels)) / len(labels)


@torch.no_grad()
def compute_outputs(factory: EngineFactory, module: nn.Module, dataset: DomainDataset) -> Tensor:
    """Move `module` to the run's device, and return its outputs [N, ...] for all of `dataset` on the CPU."""
    preprocess, device = factory.architecture.preprocess, factory.device
    batch_size, module = choose_batch_size(preprocess, device, len(factory.task.classes)), module.to(device)
    return torch.cat(
        [module(x).cpu() for x in load_evaluation_batches(dataset, preprocess, batch_size, device, "torch")]
    )


class Evaluator:
    """Evaluates classifiers in fp32, as `predict` does. The samples are sharded across ranks."""

    final_predictions: np.ndarray  # labels [N] from the last `evaluate` call with `final=True`

    def __init__(self, factory: EngineFactory) -> None:
        self.factory, task, config = factory, factory.task, factory.config
        target = task.target.without_labels()
        self.final_dataset = target.sample(MAX_UNLABELLED_SAMPLES) if task.test is None else task.test
        # Evaluating a sample costs about 1/8 of training on one, so this keeps evaluation near 2% of the run time.
        trained_count = 2 * config.batch_size * factory.distributed.world_size * (config.eval_every or config.steps)
        interim_size = config.eval_images or min(max(trained_count // 8, 256), 10_000)
        self.interim_dataset = self.final_dataset.sample(interim_size)
        self.validation_dataset = None
        if config.select == "target_labels":
            if task.target.labels is None:
                raise UserError(f"select=target_labels requires labels, but target={task.target.name} has no labels")
            self.validation_dataset = task.sample_held_out_target(VALIDATION_SIZE)
        elif config.select != "last":
            self.validation_dataset = target.sample(VALIDATION_SIZE)

    def evaluate(self, hypotheses: Sequence[nn.Module], final: bool) -> Metrics:
        """Return the metrics of `hypotheses` on `final_dataset` if `final`, otherwise on `interim_dataset`."""
        dataset = self.final_dataset if final else self.interim_dataset
        statistics = self._collect_statistics(hypotheses, dataset)
        if final:
            self.final_predictions = statistics.labels[0].numpy()
        metrics = {"images_scored": len(dataset)} | compute_label_free_metrics(statistics)
        if dataset.labels is not None:
            accuracies = [compute_accuracy(predicted, dataset.labels) for predicted in statistics.labels.numpy()]
            metrics["target_accuracy"] = accuracies[0]
            if len(hypotheses) > 1:
                metrics |= {f"target_accuracy_{index}": accuracy for index, accuracy in enumerate(accuracies, 1)}
        return metrics

    def predict_labels(self, classifier: nn.Module, dataset: DomainDataset) -> np.ndarray:
        """Move `classifier` to the run's device, and return its class indices [N] for `dataset`."""
        return self._collect_statistics([classifier.to(self.factory.device)], dataset).labels[0].numpy()

    def compute_selection_score(self, classifier: nn.Module) -> float | None:
        """Return the metric that the setting `select` names, on target training samples. Higher is better."""
        if (dataset := self.validation_dataset) is None:
            return None
        statistics = self._collect_statistics([classifier], dataset)
        if dataset.labels is not None:
            return compute_accuracy(statistics.labels[0].numpy(), dataset.labels)
        return float(compute_label_free_metrics(statistics)[self.factory.config.select])

    @torch.no_grad()
    def _collect_statistics(self, hypotheses: Sequence[nn.Module], dataset: DomainDataset) -> PredictionStatistics:
        task, architecture, device, distributed = self.factory
        preprocess, loader = architecture.preprocess, "torch" if architecture.config.loader == "torch" else "auto"
        indices = np.array_split(np.arange(len(dataset)), distributed.world_size)[distributed.rank]
        shard, class_count = dataset if distributed.world_size == 1 else dataset.subset(indices), len(task.classes)
        batch_size = choose_batch_size(preprocess, device, class_count * len(hypotheses))
        stride = -(-len(dataset) * class_count // MAX_PROBABILITY_COUNT)
        # Preallocate: small per-batch results would fragment the heap between the large activations.
        shapes: list[list[int]] = [[class_count], [], [int((indices % stride == 0).sum()), class_count]]
        labels = torch.zeros(len(hypotheses), len(indices), dtype=torch.int64, device=device)
        probability_sum, entropy_sum, rows = (labels.new_zeros(shape, dtype=torch.float64) for shape in shapes)
        offset = row_count = 0
        for x in load_evaluation_batches(shard, preprocess, batch_size, device, loader) if len(indices) else ():
            outputs = {hypothesis: hypothesis(x).softmax(-1) for hypothesis in dict.fromkeys(hypotheses)}
            row_slice = slice(-int(indices[offset]) % stride, None, stride)
            batch = PredictionStatistics.from_probabilities(torch.stack([outputs[h] for h in hypotheses]), row_slice)
            labels[:, offset : offset + len(x)] = batch.labels
            rows[row_count : row_count + len(batch.probability_rows)] = batch.probability_rows
            probability_sum += batch.probability_sum
            entropy_sum += batch.entropy_sum
            offset, row_count = offset + len(x), row_count + len(batch.probability_rows)
        statistics = PredictionStatistics(labels.cpu(), probability_sum.cpu(), entropy_sum.cpu(), rows.cpu())
        return PredictionStatistics.concatenate(distributed.all_gather(statistics))

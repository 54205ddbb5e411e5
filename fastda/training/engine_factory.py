"""`EngineFactory`: creates the engines of a run, for its method, its source-only model and timing."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastda.adaptation.class_prior import ClassPriorEstimator, TeacherGuidance
from fastda.adaptation.distillation import select_top_labels
from fastda.config.schema import Config
from fastda.engine.distributed import DistributedContext
from fastda.engine.memory_estimate import check_step_memory
from fastda.engine.precision import choose_dtype
from fastda.engine.self_test.engine import create_engine
from fastda.engine.step import Engine
from fastda.methods import Method
from fastda.models.architecture import Architecture
from fastda.models.classifier import Classifier
from fastda.pipelines.concatenation import concatenate_datasets, oversample_dataset
from fastda.pipelines.datasets.base import DomainDataset
from fastda.pipelines.loaders.data_loader import (
    DeviceDataLoader,
    ResidentLoader,
    StreamingLoader,
    create_data_loader,
    get_shard,
    load_evaluation_batches,
)
from fastda.pipelines.loaders.pseudo_labels import PseudoLabelMixer
from fastda.pipelines.loaders.vectors import FeatureLoader
from fastda.pipelines.task import Task
from fastda.storage.checkpoint import StateDict, copy_tensors

IGNORE_INDEX = -100  # the label that the cross-entropy ignores
_TARGET_BATCH_PIXELS = 500 * 32 * 32


class TargetLabels(NamedTuple):
    """The supervision on the target, which the source-only model does not get."""

    labelled: DomainDataset | None = None  # samples with true labels
    soft_targets: StateDict | None = None  # from `compute_soft_targets`


NO_TARGET_LABELS = TargetLabels()


class EngineFactory(NamedTuple):
    """The datasets, architecture and devices that all engines of one run share."""

    task: Task
    architecture: Architecture
    device: torch.device
    distributed: DistributedContext

    @property
    def config(self) -> Config:
        return self.architecture.config

    @contextlib.contextmanager
    def open_engine(
        self,
        method_class: type[Method],
        method_settings: Any,
        target_labels: TargetLabels = NO_TARGET_LABELS,
        schedule_length: int | None = None,
        start_step: int = 0,
    ) -> Iterator[Engine]:
        """Yield an engine with its data loader. The initial weights depend only on the seed, so all ranks agree.

        Args:
            method_class: The method to train.
            method_settings: An instance of `method_class.Settings`.
            target_labels: The true labels and soft targets of target samples.
            schedule_length: The number of steps that the schedules span. The default is `config.steps`.
            start_step: The index of the data loader's first batch.
        """
        config = self.config
        torch.default_generator.manual_seed(config.seed)
        method = method_class(method_settings, self.architecture.copy_for_method())
        dtype, schedule_length = choose_dtype(config.amp, self.device)[0], schedule_length or config.steps
        check_step_memory(method, self.architecture, self.device, dtype)
        with contextlib.closing(self._open_loader(method_class, target_labels, start_step)) as loader:
            method, estimator = method.to(self.device), self._create_prior_estimator(loader, target_labels.soft_targets)
            engine = create_engine(method, loader, config, dtype, schedule_length, self.distributed, estimator)
            with contextlib.closing(engine):
                yield engine

    def load_classifier(self, weights: StateDict) -> Classifier:
        """Return one hypothesis with `weights`, on the CPU and in evaluation mode. The RNG state is preserved."""
        with torch.random.fork_rng(devices=[]):
            classifier = self.architecture.copy_for_method().build()
        copy_tensors(classifier.state_dict(), weights)
        return classifier.eval()

    def sample_target_batch(self) -> Tensor:
        """Return one batch of target samples on the device, preprocessed as for inference."""
        preprocess = self.architecture.preprocess
        samples = self.task.target.without_labels().sample(max(_TARGET_BATCH_PIXELS // preprocess.pixels, 8))
        return torch.cat([*load_evaluation_batches(samples, preprocess, len(samples), self.device, "torch")])

    def _create_prior_estimator(
        self, loader: DeviceDataLoader, soft_targets: StateDict | None
    ) -> ClassPriorEstimator | None:
        if not (isinstance(loader, ResidentLoader | StreamingLoader) and loader.resampling_pool):
            return None
        teacher, world_size = None, self.distributed.world_size
        if soft_targets:
            labels, margins = select_top_labels(soft_targets["labels"])
            error_rate = float((soft_targets["labels"] != labels[:, None]).float().mean())
            shard = torch.from_numpy(get_shard(len(labels), self.distributed.rank, world_size))
            labels, margins = labels[shard].to(self.device), margins[shard].to(self.device)
            mixer = PseudoLabelMixer(labels, margins, self.config.lambda_b, loader.sizes[0])
            teacher = TeacherGuidance(soft_targets["shares"].to(self.device), error_rate, mixer)
        return ClassPriorEstimator(loader.resampling_pool, self.config.batch_size * world_size, teacher)

    def _open_loader(
        self, method_class: type[Method], target_labels: TargetLabels, start_step: int
    ) -> DeviceDataLoader:
        config, preprocess, uses_source = self.config, self.architecture.preprocess, method_class.uses_source
        primary, target = self.task.source, self.task.target.without_labels()
        labelled_target = target_labels.labelled
        if labelled_target is not None and uses_source and not config.vector_size:
            primary = concatenate_datasets([primary, *oversample_dataset(labelled_target, len(primary))], preprocess)
        if (soft_targets := target_labels.soft_targets) and not config.vector_size:
            target = target.subset(soft_targets["rows"].numpy())
        if soft_targets and not (uses_source or config.vector_size):
            primary = target.with_labels(soft_targets["labels"].mode(1).values.long().numpy(), self.task.classes)
            if labelled_target:
                primary = concatenate_datasets(
                    [primary, *oversample_dataset(labelled_target, len(primary))], preprocess
                )
        elif not uses_source:  # a data loader requires labels for its first domain
            primary = dataclasses.replace(target, labels=np.full(len(target), IGNORE_INDEX))
        domains = (primary, target) if uses_source and method_class.uses_target else (primary,)
        if config.vector_size:
            balance_source = config.estimate_shares and uses_source
            noise = 0.0 if method_class.uses_target else config.source_noise
            return FeatureLoader(domains, config.batch_size, self.device, *target_labels, balance_source, noise)
        return create_data_loader(
            primary,
            domains[1] if len(domains) > 1 else None,
            preprocess,
            batch_size=config.batch_size,
            device=self.device,
            loader=config.loader,
            seed=config.seed,
            rank=self.distributed.rank,
            world_size=self.distributed.world_size,
            start=start_step,
            keep_resampling_pool=config.estimate_shares,
        )

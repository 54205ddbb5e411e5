"""Builds an engine on random images and random weights, for benchmarks, traces and tests."""

from typing import Any

import numpy as np
import torch

from fastda.config import recipes
from fastda.engine.distributed import SINGLE_PROCESS, DistributedContext
from fastda.engine.self_test.engine import create_engine
from fastda.engine.step import Engine
from fastda.methods import Method, get_method_class
from fastda.models.architecture import build_architecture
from fastda.models.vada_net import WIDTHS
from fastda.pipelines.datasets.base import DomainDataset
from fastda.pipelines.loaders.data_loader import create_data_loader
from fastda.pipelines.task import Task
from fastda.training.request import split_objects


def create_random_task(image_size: int, classes: int = 10) -> Task:
    """Return a task of random square RGB images with side `image_size`, and `classes` random source classes."""
    image_count = 512 if image_size <= 64 else 64
    generator, names = np.random.default_rng(0), tuple(map(str, range(classes)))
    source, target = generator.integers(256, size=(2, image_count, image_size, image_size, 3), dtype=np.uint8)
    labels = generator.integers(classes, size=image_count)
    return Task(DomainDataset("source", source, labels, names), DomainDataset("target", target), None, names)


def build_synthetic_engine(
    method: str | type[Method],
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    classes: int = 10,
    distributed: DistributedContext = SINGLE_PROCESS,
    **settings: Any,
) -> Engine:
    """Build an engine with a resident loader and no augmentation. `settings` are those of `fastda.train`."""
    explicit, objects = split_objects({"method": method, "model": "small", "image_size": 32} | settings)
    if explicit["model"] in WIDTHS:  # use the papers' step instead of the defaults for user data
        explicit = {"optimizer": "adam", "baseline": False} | explicit
    method_class = get_method_class(method) if isinstance(method, str) else method
    task = create_random_task(int(explicit["image_size"]), classes)
    explicit = {"source": "random", "steps": 80_000, "augment": False, **explicit}
    validated = recipes.validate_settings(explicit, method_class, explicit["method"])
    config, method_settings = recipes.apply_recipes(validated, method_class, task)
    torch.default_generator.manual_seed(config.seed)
    architecture = build_architecture(config, classes, objects.get("model"), pretrained=False)
    loader = create_data_loader(
        task.source,
        task.target if method_class.uses_source and method_class.uses_target else None,
        architecture.preprocess,
        batch_size=config.batch_size,
        device=device,
        loader="resident",
        seed=config.seed,
    )
    module = method_class(method_settings, architecture).to(device, torch.promote_types(dtype, torch.float32))
    return create_engine(module, loader, config, dtype, config.steps, distributed)

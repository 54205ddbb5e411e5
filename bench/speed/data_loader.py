"""Measures the throughput of each streaming loader on Office-31, and the stall time of a ResNet-50 step.

    python -m bench.speed.data_loader [--data-root DIR] [--json FILE]

Each batch is 224-pixel random resized crops of amazon and webcam, copied to the device. The baseline is torchvision's
transforms in a DataLoader with a worker for each core, pinned memory and uint8 batches. Without --data-root, synthetic
JPEGs of Office-31's sizes are used. The ResNet-50 part runs on a GPU only.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, RandomSampler
from torchvision import datasets, models, transforms

from bench.speed.variants import Captured
from fastda.engine.graph import capture_step
from fastda.kernels.images import Images, load
from fastda.pipelines.loaders.data_loader import Batch, DeviceDataLoader, create_data_loader, has_dali
from fastda.pipelines.preprocess import Preprocess
from fastda.pipelines.task import open_task
from fastda.pipelines.workers import count_cores

IMAGE_SIZE = 224
BASELINE = "torchvision"
DOMAINS = {"amazon": 300, "webcam": 550}  # domain -> typical image size in pixels


class TorchvisionLoader:
    description = "torchvision's transforms in a DataLoader"

    def __init__(self, root: Path, rows: int, device: torch.device) -> None:
        crop = [transforms.RandomResizedCrop(IMAGE_SIZE), transforms.RandomHorizontalFlip(), np.array]
        domains = [datasets.ImageFolder(root / "office31" / d / "images", transforms.Compose(crop)) for d in DOMAINS]
        combined: ConcatDataset[Any] = ConcatDataset(domains)
        # Half of each batch comes from each domain, as in the other loaders, because their image sizes differ.
        first, second = (RandomSampler(domain, replacement=True, num_samples=10**9) for domain in domains)
        order = itertools.chain.from_iterable((a, b + len(domains[0])) for a, b in zip(first, second, strict=True))
        workers, pin = min(count_cores(), 16), device.type == "cuda"
        self.batches: Any = iter(DataLoader(combined, rows, sampler=order, num_workers=workers, pin_memory=pin))
        self.pool = torch.zeros(rows, IMAGE_SIZE, IMAGE_SIZE, 3, dtype=torch.uint8, device=device)
        self.labels = torch.zeros(rows // 2, dtype=torch.int64, device=device)

    def advance(self) -> None:
        pixels, labels = next(self.batches)
        self.pool.copy_(pixels, non_blocking=True)
        self.labels.copy_(labels[: len(self.labels)], non_blocking=True)

    def draw(self, state: Tensor) -> Batch:
        return Batch(Images(self.pool), self.labels)

    def close(self) -> None:
        del self.batches


def write_synthetic_photos(root: Path) -> None:
    random = np.random.default_rng(0)
    for (domain, size), i in itertools.product(DOMAINS.items(), range(310)):
        directory = root / "office31" / domain / "images" / f"class_{i % 31}"
        directory.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(random.integers(0, 256, (size // 16, size // 16, 3), dtype=np.uint8))
        coarse.resize((size, size), Image.Resampling.BICUBIC).save(directory / f"{i}.jpg")


def measure_seconds(work: Callable[[], object], count: int, device: torch.device) -> float:
    """Return the seconds per call of `work`, after a warm-up that drains the prefetched batches."""
    times = []
    for calls in (2 * min(count_cores(), 16) + 4, count):
        for _ in range(calls):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter())
    return (times[1] - times[0]) / count


def capture_resnet_step(batch: Batch) -> Callable[[], object]:
    """Capture a bf16 step on the loader's buffers. No method has a shorter step, so this is the worst case."""
    model = models.resnet50(num_classes=31).to(batch.labels.device, memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def step() -> None:
        optimiser.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            logits = model(load(batch.images))
        torch.nn.functional.cross_entropy(logits[: len(batch.labels)].float(), batch.labels).backward()
        optimiser.step()

    return Captured(capture_step(step, []), step)


def measure_stall_percent(loader: DeviceDataLoader, steps: int, device: torch.device) -> float:
    step = capture_resnet_step(loader.draw(torch.zeros(3, dtype=torch.int64, device=device)))

    def load_and_step() -> None:
        loader.advance()
        step()

    return 100 * (1 - measure_seconds(step, steps, device) / measure_seconds(load_and_step, steps, device))


def measure_loaders(
    root: Path, batch_size: int, steps: int, rounds: int, device: torch.device
) -> dict[str, dict[str, float]]:
    task = open_task("office31:amazon", "office31:webcam", None, root)
    preprocess = Preprocess(IMAGE_SIZE, crop_fraction=0.875, augment=True)
    rates: dict[str, list[float]] = {name: [] for name in (BASELINE, "torch", *["dali"] * has_dali())}
    stalls = {}
    for round_index, name in itertools.product(
        range(rounds), rates
    ):  # interleaved, so that background load affects all equally
        loader: DeviceDataLoader
        if name == BASELINE:
            loader = TorchvisionLoader(root, 2 * batch_size, device)
        else:
            loader = create_data_loader(
                *task[:2], preprocess, batch_size=batch_size, device=device, loader=name, seed=round_index
            )
        rates[name].append(2 * batch_size / measure_seconds(loader.advance, steps, device))
        if device.type == "cuda" and round_index == 0:
            stalls[name] = {"resnet50_waiting_percent": round(measure_stall_percent(loader, steps, device), 1)}
        loader.close()
    median = {name: statistics.median(values) for name, values in rates.items()}
    return {
        name: {"images_per_second": round(rate), "ratio": round(rate / median[BASELINE], 2), **stalls.get(name, {})}
        for name, rate in median.items()
    }


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-root", type=Path)
    parser.add_argument("--batch-size", type=int, default=32, help="images per domain")
    parser.add_argument("--steps", type=int, default=200 if device.type == "cuda" else 40)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the result to this file")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    with tempfile.TemporaryDirectory() as scratch:
        if options.data_root is None:
            write_synthetic_photos(Path(scratch))
        loaders = measure_loaders(
            options.data_root or Path(scratch), options.batch_size, options.steps, options.rounds, device
        )
    result = {
        "data": "Office-31" if options.data_root else "made-up JPEGs",
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        "cores": count_cores(),
        "batch_size": options.batch_size,
        "feeds": loaders,
    }
    print(text := json.dumps(result, indent=2))
    if options.json:
        options.json.write_text(text + "\n")


if __name__ == "__main__":
    main()

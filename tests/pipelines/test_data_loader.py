import contextlib
import dataclasses
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, TensorDataset

from fastda.errors import UserError
from fastda.kernels.images import load
from fastda.pipelines.datasets.base import DomainDataset
from fastda.pipelines.loaders import data_loader as loader_module
from fastda.pipelines.loaders.data_loader import create_data_loader, load_evaluation_batches
from fastda.pipelines.preprocess import Preprocess
from fastda.pipelines.task import open_task, open_unlabelled
from tests.pipelines.files import load_pixel_values, write_class_directories

AUGMENTED = Preprocess(24, crop_fraction=0.875, augment=True)


def create_indexed_dataset(count, first=0):
    """Return a dataset in which every pixel of image i has the value `first + i`."""
    pixels = np.arange(first, first + count, dtype=np.uint8).repeat(64).reshape(count, 8, 8, 1)
    return DomainDataset("numbered", pixels, np.arange(count) % 3, ("a", "b", "c"))


def load_batches(
    source, target, preprocess, device, loader, steps=3, start=0, seed=0, rank=0, world_size=1, batch_size=8
):
    """Images [steps, rows, 3, S, S] and labels [steps, B]."""
    options = {"seed": seed, "rank": rank, "world_size": world_size, "start": start}
    data_loader = create_data_loader(
        source, target, preprocess, batch_size=batch_size, device=device, loader=loader, **options
    )
    images, labels = [], []
    with contextlib.closing(data_loader):
        for step in range(start, start + steps):
            data_loader.advance()
            state = torch.tensor([seed, step, rank], device=device)
            data_loader.draw(state)  # as a warm-up does
            batch = data_loader.draw(state)
            images.append(load(batch.images).clone())
            labels.append(batch.labels.clone())
    return torch.stack(images).cpu(), torch.stack(labels).cpu()


def decode_indices(images):
    return (images[:, :, 0, 0, 0] * 127.5 + 127.5).round().long()


@pytest.fixture
def photo_datasets(tmp_path):
    return open_task(
        write_class_directories(tmp_path / "s"),
        write_class_directories(tmp_path / "t", per_class=1, seed=9),
        None,
        tmp_path,
    )[:2]


def test_batch_has_labelled_source_then_target_samples(device):
    images, labels = load_batches(
        create_indexed_dataset(20), create_indexed_dataset(3, 100), Preprocess(8), device, "resident", steps=30
    )
    source, target = decode_indices(images).split(8, dim=1)
    assert source.unique().tolist() == list(range(20))
    assert target.unique().tolist() == [100, 101, 102]  # fewer than a batch
    assert torch.equal(labels, source % 3)


@pytest.mark.parametrize("target", [create_indexed_dataset(5, 100), None])
def test_streaming_loaders_match_resident_loader(device, streamed, target):
    options = {"seed": 3, "rank": 1, "world_size": 2, "start": 10**9}
    expected = load_batches(create_indexed_dataset(20), target, Preprocess(12), device, "resident", **options)
    torch.testing.assert_close(
        load_batches(create_indexed_dataset(20), target, Preprocess(12), device, streamed, **options), expected
    )


def test_ranks_sample_disjoint_shards(device):
    domains = create_indexed_dataset(9), create_indexed_dataset(1, 100)
    rank_batches = [
        load_batches(*domains, Preprocess(8), device, "resident", steps=9, rank=rank, world_size=2)[0]
        for rank in (0, 1)
    ]
    assert [decode_indices(images).unique().tolist() for images in rank_batches] == [
        [0, 2, 4, 6, 8, 100],
        [1, 3, 5, 7, 100],
    ]


def test_resuming_repeats_the_augmented_batches(photo_datasets, device, streamed):
    images, labels = load_batches(*photo_datasets, AUGMENTED, device, streamed, steps=5)
    resumed = load_batches(*photo_datasets, AUGMENTED, device, streamed, steps=2, start=3)
    torch.testing.assert_close(resumed, (images[3:], labels[3:]), rtol=0, atol=0)
    assert len(images.flatten(0, 1).unique(dim=0)) == 5 * 16  # from nine files
    assert not torch.equal(load_batches(*photo_datasets, AUGMENTED, device, streamed, steps=1, seed=1)[0][0], images[0])


@pytest.mark.skipif(not loader_module.has_dali(), reason="needs the [dali] extra")
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_dali_and_torch_loaders_apply_same_augmentation(photo_datasets, device, interpolation):
    preprocess = dataclasses.replace(AUGMENTED, interpolation=interpolation)
    (dali_images, labels), (torch_images, torch_labels) = (
        load_batches(*photo_datasets, preprocess, device, name) for name in ("dali", "torch")
    )
    assert torch.equal(labels, torch_labels)
    assert (dali_images - torch_images).abs().mean((2, 3, 4)).max() * 127.5 < 1


def test_target_labels_do_not_affect_batches(device):
    target = create_indexed_dataset(20, 100)
    others = target.without_labels(), dataclasses.replace(target, labels=target.labels[::-1])
    expected = load_batches(create_indexed_dataset(9), target, Preprocess(8), device, "resident")
    for other in others:
        torch.testing.assert_close(
            load_batches(create_indexed_dataset(9), other, Preprocess(8), device, "resident"), expected
        )


class RandomTransformDataset(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, i):
        return torch.randn(3, 8, 8) + np.random.rand() + random.random(), i % 2


def test_dataset_random_transforms_are_reproduced_on_resume(device):
    task = open_task(RandomTransformDataset(), RandomTransformDataset(), None, "")
    images, _ = load_batches(*task[:2], Preprocess(8), device, "auto")
    assert torch.equal(load_batches(*task[:2], Preprocess(8), device, "auto", steps=1, start=2)[0][0], images[2])
    assert len(images.flatten(0, 1).unique(dim=0)) == 3 * 16


@pytest.mark.parametrize("loader", ["resident", "torch"])
def test_float_images_are_unchanged_in_mixed_dtype_batch(device, loader):
    floats = torch.randn(2, 3, 8, 8) * 9
    source = open_task(TensorDataset(floats, torch.arange(2)), TensorDataset(floats), None, "").source
    images, labels = load_batches(source, create_indexed_dataset(1, 51), Preprocess(8), device, loader)
    assert torch.equal(images[:, :8], floats[labels])
    torch.testing.assert_close(images[:, 8:], torch.full_like(images[:, 8:], -0.6))
    assert torch.equal(next(load_evaluation_batches(source, Preprocess(8), 5, device, loader)).cpu(), floats)


def test_evaluation_gives_each_image_once_map_in_workers(device, streamed):
    preprocess = Preprocess(4, mean=(0, 0.5, 1), std=(1 / 255, 1, 2))
    batches = list(load_evaluation_batches(create_indexed_dataset(23), preprocess, 5, device, streamed))
    assert [len(batch) for batch in batches] == [5, 5, 5, 5, 3]
    assert all(batch.is_contiguous(memory_format=torch.channels_last) for batch in batches)
    values = torch.arange(23.0)
    expected = torch.stack([values, values / 255 - 0.5, (values / 255 - 1) / 2], 1)
    torch.testing.assert_close(torch.cat(batches)[:, :, 1, 2].cpu(), expected)


def test_evaluation_prefetch_is_bounded(tmp_path, device, streamed):
    images = open_unlabelled(write_class_directories(tmp_path), tmp_path).subset([0] * 5000 + [1])
    batches = load_evaluation_batches(images, Preprocess(8), 2, device, streamed)
    next(batches)
    os.unlink(images.get_path(0))
    batch_count = 0
    with pytest.raises(UserError, match="missing"):
        for _ in batches:
            batch_count += 1
    assert batch_count < 50


@pytest.mark.skipif(not loader_module.has_dali(), reason="needs the [dali] extra")
@pytest.mark.parametrize("domain", ["amazon", "webcam"])
@pytest.mark.slow
def test_dali_matches_torch_loader_on_office31(real_data, device, domain):
    images = open_unlabelled(f"office31:{domain}", real_data)
    images, preprocess = images.subset(range(0, len(images), 25)), Preprocess(224, crop_fraction=0.875)
    difference = (
        load_pixel_values(images, preprocess, device, "dali") - load_pixel_values(images, preprocess, device, "torch")
    ).abs()
    assert difference.mean((1, 2, 3)).max() < 1


def test_auto_selects_loader_and_reports_reason(photo_datasets, monkeypatch):
    def select_loader(preprocess, device):
        return loader_module._select_loader("auto", photo_datasets, preprocess, torch.device(device))

    monkeypatch.setattr(loader_module, "has_dali", lambda: True)
    monkeypatch.setattr(loader_module, "_get_dali_error", lambda device: None)
    assert select_loader(Preprocess(32), "cuda") == ("resident", "the images are small")
    assert select_loader(Preprocess(224), "cuda")[0] == select_loader(AUGMENTED, "cuda")[0] == "dali"
    assert select_loader(Preprocess(224), "cpu") == ("torch", "there is no GPU to decode on")
    monkeypatch.setattr(loader_module, "MAX_RESIDENT_BYTES", 1000)
    assert select_loader(Preprocess(32), "cuda")[0] == "dali"
    monkeypatch.setattr(loader_module, "has_dali", lambda: False)
    assert "DALI is not installed" in select_loader(Preprocess(224), "cuda")[1]
    for loader, message in (
        ("dali", "not installed"),
        ("resident", "does not support augment=true"),
        ("torc", "did you mean 'torch'"),
    ):
        with pytest.raises(UserError, match=message):
            load_batches(*photo_datasets, AUGMENTED, "cpu", loader)


def test_preprocess_round_trips_through_json():
    assert Preprocess(**json.loads(json.dumps(dataclasses.asdict(AUGMENTED)))) == AUGMENTED


def test_close_terminates_workers(photo_datasets):
    before = set(multiprocessing.active_children())
    data_loader = create_data_loader(*photo_datasets, AUGMENTED, batch_size=2, device="cpu", loader="torch", seed=0)
    data_loader.advance()
    assert set(multiprocessing.active_children()) > before
    data_loader.close()
    assert set(multiprocessing.active_children()) <= before


TRAINER_SCRIPT = """
import multiprocessing, signal, sys
from fastda.pipelines.workers import map_in_workers
results = map_in_workers(abs, range(10**9), 2)
next(results), next(results)
signal.signal(signal.SIGINT, lambda *_: None)
print(*(child.pid for child in multiprocessing.active_children()), flush=True)
sys.stdin.readline()
print([next(results) for _ in range(20)][-1], flush=True)
sys.stdin.readline()
"""


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_workers_ignore_sigint_and_exit_with_parent():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", TRAINER_SCRIPT], start_new_session=True, **pipes) as trainer:
        workers = trainer.stdout.readline().split()
        os.killpg(trainer.pid, signal.SIGINT)
        print(file=trainer.stdin, flush=True)
        assert trainer.stdout.readline() == "21\n"
        assert [is_running(pid) for pid in workers] == [True, True]
        trainer.kill()
    deadline = time.monotonic() + 20
    while any(map(is_running, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, workers))


@pytest.mark.gpu
@pytest.mark.parametrize("loader", ["resident", "torch", "dali"])
def test_captured_draw_replays_consecutive_batches(device, loader):
    if loader == "dali" and not loader_module.has_dali():
        pytest.skip("needs the [dali] extra")
    domains, preprocess = (create_indexed_dataset(20), create_indexed_dataset(9, 100)), Preprocess(8)
    state, graph = torch.zeros(3, dtype=torch.int64, device=device), torch.cuda.CUDAGraph()
    data_loader = create_data_loader(*domains, preprocess, batch_size=8, device=device, loader=loader, seed=0)
    data_loader.advance()
    load(data_loader.draw(state).images)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        images = load(data_loader.draw(state).images)
        state[1:2] += 1
    replayed = []
    for _ in range(12):
        graph.replay()
        replayed.append(images.clone())
        data_loader.advance()
    data_loader.close()
    torch.testing.assert_close(
        torch.stack(replayed).cpu(), load_batches(*domains, preprocess, "cpu", "resident", steps=12)[0]
    )

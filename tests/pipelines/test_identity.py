"""Samples that trained with their labels are excluded from every evaluation."""

import collections
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import fastda
from fastda.analysis import ask_labels
from fastda.errors import UserError
from fastda.pipelines.datasets.base import DomainDataset
from fastda.pipelines.datasets.identity import add_identities, exclude_samples, match_samples
from fastda.pipelines.task import open_labelled
from fastda.training.preparation import open_datasets
from fastda.training.request import create_training_request
from tests.pipelines.files import write_class_directories
from tests.support.clusters import create_clusters

CLASSES = ("cat", "dog", "fox")


def create_table(rows, dtype="f4"):
    """Return a one-hot dataset from (category, label) pairs."""
    categories, labels = np.array(rows, int).reshape(-1, 2).T
    return DomainDataset("table", np.eye(3, dtype=dtype)[categories], labels, CLASSES)


def find_matches(labelled, data):
    labelled_dataset, dataset = (open_labelled(argument, "", CLASSES) for argument in (labelled, data))
    return np.flatnonzero(match_samples(dataset, add_identities(None, labelled_dataset))).tolist()


@given(
    st.lists(st.tuples(st.tuples(st.integers(0, 2), st.integers(0, 2)), st.booleans()), min_size=1),
    st.sampled_from(["f4", "f8", "i8", "?"]),
)
def test_exactly_the_labelled_rows_are_excluded(entries, dtype):
    labelled = create_table([row for row, is_labelled in entries if is_labelled], dtype)
    identities = add_identities(add_identities(None, labelled), labelled)  # as after a resume
    remaining = exclude_samples(create_table([row for row, _ in entries]), identities)
    actual = zip(remaining.array.argmax(1).tolist(), remaining.labels.tolist(), strict=True)
    assert collections.Counter(actual) == collections.Counter(row for row, is_labelled in entries if not is_labelled)


def test_row_with_corrected_label_or_negative_zero_is_matched():
    labelled = DomainDataset("few", np.array([[-0.0, 1.0, 0.0]]), np.array([2]), CLASSES)
    is_matched = match_samples(create_table([(0, 2), (1, 0), (1, 1)]), add_identities(None, labelled))
    assert is_matched.tolist() == [False, True, False]


def test_images_are_matched_across_files_arrays_and_datasets(tmp_path):
    directory = write_class_directories(tmp_path / "target")
    augmented = ImageFolder(directory, transforms.Compose([transforms.RandomCrop(16), transforms.ToTensor()]))
    assert find_matches(Subset(augmented, [4, 1]), directory) == [1, 4]
    pixels = np.asarray(Image.open(directory / "dog/1.jpg"))
    np.savez(tmp_path / "few.npz", images=pixels.transpose(2, 0, 1)[None].astype("f8"), labels=["dog"])
    assert find_matches(tmp_path / "few.npz", directory) == [3]
    assert find_matches(directory, tmp_path / "few.npz") == [0]
    shutil.copytree(directory / "fox", tmp_path / "copy/fox")
    assert find_matches(tmp_path / "copy", augmented) == [4, 5]


def test_randomly_transformed_dataset_is_matched_without_consuming_random_numbers():
    class NoisyDataset(TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index] + torch.rand(3, 4, 4), CLASSES[index % 3]

    dataset = NoisyDataset(torch.randn(6, 3, 4, 4))
    labelled, target = (open_labelled(data, "", CLASSES) for data in (Subset(dataset, [5, 2]), dataset))
    state = torch.get_rng_state()
    assert np.flatnonzero(match_samples(target, add_identities(None, labelled))).tolist() == [2, 5]
    assert torch.equal(state, torch.get_rng_state())


def test_labelled_samples_stay_excluded_after_training(train_on_clusters, save_arrays, tmp_path):
    arrays = create_clusters([10] * 8, 2)
    labelled = TensorDataset(torch.tensor(arrays["features"][::4]).double(), torch.tensor(arrays["labels"][::4]))
    run, copy = train_on_clusters(arrays, labelled_target=labelled, steps=4), save_arrays("copy", arrays)
    overlapping = save_arrays("more", {name: array[:8] for name, array in arrays.items()})
    refined = fastda.refine(run, target=copy, labelled_target=overlapping, out=tmp_path / "refined", quiet=True)
    metrics = fastda.evaluate(fastda.load(run), copy)
    assert (metrics["images"], metrics["accuracy"]) == (60, run.summary["target_accuracy"])
    assert run.summary["images_scored"] == ask_labels(run, out=tmp_path / "a.csv").images == 60
    assert refined.summary["images_scored"] == fastda.evaluate(fastda.load(refined))["images"] == 54
    assert fastda.train(resume=refined, steps=3, quiet=True).summary["images_scored"] == 54
    request = ask_labels(run, refined, out=tmp_path / "b.csv", target=copy, count=80)
    rows = [int(line.split(",")[1]) for line in request.csv.read_text().splitlines()[1:]]
    assert request.images == 54 and all(row % 4 and row >= 8 for row in rows)
    with pytest.raises(UserError, match="no evaluation samples remain"):
        fastda.evaluate(fastda.load(run), labelled)


def test_run_without_stored_hashes_opens_its_labelled_target(train_on_clusters, save_arrays, caplog):
    arrays = create_clusters([10] * 8, 2)
    labelled = save_arrays("few", {name: array[::4] for name, array in arrays.items()})
    run = train_on_clusters(arrays, "source_only", labelled_target=labelled, steps=2)
    path = run.path / "checkpoint.pt"
    torch.save(torch.load(path) | {"trained_samples": None}, path)  # as the migration of format 2 leaves it
    assert fastda.evaluate(fastda.load(run), save_arrays("copy", arrays))["images"] == 60
    labelled.unlink()
    assert fastda.evaluate(fastda.load(run))["images"] == 80 and "cannot exclude labelled_target" in caplog.text


def test_model_selection_excludes_labelled_samples(save_arrays):
    arrays = create_clusters([4, 4], 2)
    data, few = save_arrays("data", arrays), save_arrays("few", {name: array[:3] for name, array in arrays.items()})
    task = open_datasets(create_training_request({"source": data, "target": data, "labelled_target": few}, None, None))
    np.testing.assert_array_equal(task.sample_held_out_target(100).array, arrays["features"][3:])

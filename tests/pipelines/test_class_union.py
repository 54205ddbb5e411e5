"""The classes of several sources, and their independence from the target's labels."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import TensorDataset
from torchvision.datasets import ImageFolder

import fastda
from fastda.errors import UserError
from fastda.pipelines.task import add_labelled_target, open_task
from fastda.storage.checkpoint import read_checkpoint
from tests.pipelines.files import list_label_names, write_class_directories, write_images
from tests.support.clusters import create_clusters
from tests.support.runs import find_differing_tensors, resolve_run_settings


def create_source(classes, labels=None):
    """Return a feature Dataset with the class names `classes`, or with only ids if it is None."""
    labels = torch.tensor(range(len(classes)) if labels is None else labels)
    dataset = TensorDataset(torch.ones(len(labels), 2), labels)
    dataset.classes = classes
    return dataset


def open_sources(sources, target=None, **options):
    target = TensorDataset(torch.ones(2, 2)) if target is None else target
    return open_task(sources[0], target, None, "", further_sources=sources[1:], **options)


@given(
    st.lists(st.lists(st.sampled_from(["cat", "dog", "bus", "car"]), min_size=2, unique=True), min_size=2, max_size=3)
)
def test_union_is_independent_of_source_order(class_lists):
    unions = set()
    for permutation in itertools.permutations(class_lists):
        sources = list(map(create_source, permutation))
        task = open_sources(sources)
        resumed = open_sources(sources, classes=task.classes, class_ids=task.source.class_ids or ())
        for opened in (task, resumed):
            assert tuple(map(list_label_names, opened.sources)) == permutation
        unions.add((task.classes, task.source.class_ids))
    ((classes, _),) = unions
    assert sorted(classes) == sorted(set().union(*class_lists))


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("sources", "expected_labels", "expected_classes"),
    [
        ([(["cat"],), (["dog"],)], [["cat"], ["dog"]], ("cat", "dog")),
        ([(["dog", "cat"],), (None, [1, 2])], [["dog", "cat"], ["cat", "2"]], ("dog", "cat", "2")),
        ([(None, [10, 2]), (None, [2, 1])], [["10", "2"], ["2", "1"]], ("1", "2", "10")),
        ([(["Cat", "dog"],), (["cat"], [0, 0])], [["cat", "dog"], ["cat", "cat"]], ("cat", "dog")),
    ],
)
def test_union_of_ids_spellings_and_single_classes(sources, expected_labels, expected_classes, step):
    task = open_sources([create_source(*arguments) for arguments in sources[::step]])
    assert (list(map(list_label_names, task.sources)), task.classes) == (expected_labels[::step], expected_classes)


def test_directory_manifest_and_imagefolder_sources_are_matched_by_name(tmp_path):
    write_class_directories(tmp_path, ("bus", "car"), per_class=1)
    (tmp_path / "list.txt").write_text("car/0.jpg 0\nbus/0.jpg 1\n")
    directory = write_class_directories(tmp_path / "a", ("cat", "dog"), per_class=1)
    image_folder = ImageFolder(write_class_directories(tmp_path / "b", ("car", "dog"), per_class=1))
    task = open_sources([tmp_path / "list.txt", directory, image_folder], directory)
    assert list(map(list_label_names, task.sources)) == [["car", "bus"], ["cat", "dog"], ["car", "dog"]]
    assert (task.classes, task.test.labels.tolist()) == (("bus", "car", "cat", "dog"), [2, 3])
    with pytest.raises(UserError, match="If 'cat', 'dog' are the classes"):
        open_sources([directory, write_images(tmp_path / "c", "pets/cat/0.png", "pets/dog/0.png")], directory)


def test_ids_are_ambiguous_if_sources_number_classes_differently(caplog):
    sources, ids = [create_source(["cat", "dog"]), create_source(["dog", "cat"])], create_source(None, [0, 1])
    task = open_sources(sources, ids)
    assert task.test is None and "no common numbering" in caplog.text
    with pytest.raises(UserError, match="mapping is ambiguous"):
        open_sources([*sources, ids])
    with pytest.raises(UserError, match="mapping is ambiguous"):
        add_labelled_target(task, ids, "", False, False)


def test_only_stored_runs_match_different_names_by_id(save_arrays):
    animals, vehicles, swapped = (
        save_arrays(names[0], {"features": np.eye(2), "labels": [0, 1], "classes": names})
        for names in (["cat", "dog"], ["bus", "car"], ["dog", "cat"])
    )
    for classes, second in ((("cat", "dog"), vehicles), (("0", "1"), swapped)):
        task = open_sources([animals, second], animals, classes=classes, class_ids=("0", "1"))
        assert task.classes == classes
        assert [dataset.labels.tolist() for dataset in task.list_datasets()] == [[0, 1]] * 4
    task = open_sources([animals])
    assert add_labelled_target(task, vehicles, "", False, is_stored=True).labelled_target.labels.tolist() == [0, 1]
    with pytest.raises(UserError, match="lacks: 'bus', 'car'"):
        add_labelled_target(task, vehicles, "", False, is_stored=False)


def test_defaults_are_independent_of_source_order(save_arrays):
    def save_images(name, count, size):
        return save_arrays(name, {"images": np.zeros((count, size, size, 3), "u1"), "labels": np.arange(count) % 2})

    few, many = save_images("few", 4, 12), save_images("many", 3000, 8)
    for sources, minimum_steps in (([few, many], 4700), (["digits", few], 2000)):
        first, second = (vars(resolve_run_settings({"source": sources[::step], "target": many})[0]) for step in (1, -1))
        assert {name for name in first if first[name] != second[name]} == {"source", "further_sources"}
        assert first["steps"] >= minimum_steps


@settings(max_examples=8)
@given(
    st.permutations(["cat", "dog", "fox"]),
    st.lists(st.integers(0, 2), min_size=18, max_size=18),
    st.sampled_from(["ids", "names", "named ids"]),
)
def test_no_labelling_of_the_target_changes_a_weight(second_classes, labels, label_format):
    target, labels = create_clusters([6] * 3, 2)["features"], np.array(labels)
    labellings = {
        "ids": {"labels": labels},
        "names": {"labels": np.array(["fox", "cat", "dog"])[labels]},
        "named ids": {"labels": labels, "classes": ["fox", "cat", "dog"]},
    }
    with tempfile.TemporaryDirectory() as directory:
        first, second, few = (Path(directory, f"{name}.npz") for name in ("first", "second", "few"))
        np.savez(first, **create_clusters([8] * 3, 0), classes=["cat", "dog", "fox"])
        np.savez(second, **create_clusters([8] * 3, 1), classes=second_classes)
        np.savez(few, features=target[:3], labels=[0, 1, 2], classes=["dog", "fox", "cat"])
        runs, options = [], {"source": [first, second], "labelled_target": few, "steps": 3, "width": 8, "quiet": True}
        for name, arrays in (("unlabelled", {}), ("labelled", labellings[label_format])):
            np.savez(path := Path(directory, f"{name}.npz"), features=target, **arrays)
            runs.append(fastda.train(target=path, out=Path(directory, name), **options))
        assert find_differing_tensors(*runs) == []
        assert read_checkpoint(runs[0].path)["classes"] == read_checkpoint(runs[1].path)["classes"]

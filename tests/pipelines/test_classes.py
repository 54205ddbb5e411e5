"""Class extraction from directories, manifests and PyTorch Datasets, and class alignment between datasets."""

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision.datasets import MNIST, ImageFolder

from fastda.errors import UserError
from fastda.pipelines.task import apply_stored_classes, open_labelled, open_task
from tests.pipelines.files import list_label_names, write_class_directories, write_images

PIXELS = torch.zeros(4, 8, 8, 3, dtype=torch.uint8)


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write_images(tmp_path, "flat/0.png", "flat/1.png", "flat/2.png"))


def write_nested_directories(root, outer, inner):
    return write_images(root, *(f"{a}/{b}/0.png" for a in outer for b in inner))


def write_manifest(path, *lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


class NamedClassDataset(TensorDataset):
    def __init__(self, classes, labels=(0, 1, 1, 0), examples=PIXELS):
        super().__init__(examples, torch.tensor(labels))
        self.classes = classes


@pytest.mark.parametrize("open_data", [str, ImageFolder])
@pytest.mark.parametrize("outer", [("Training", "Testing"), ("seg_train", "seg_test"), ("fold1", "fold2", "fold3")])
def test_split_directories_are_rejected_as_classes(tmp_path, outer, open_data):
    root = write_nested_directories(tmp_path / "s", outer, ("cat", "dog"))
    with pytest.raises(UserError, match=f"{outer[0]}.*not classes"):
        open_task(open_data(root), open_data(root), None, "")
    task = open_task("s::level=2", open_data(root), None, "")
    assert (task.classes, task.test) == (("cat", "dog"), None)
    assert open_task("s::level=1", "flat", None, "").classes == tuple(sorted(outer))
    with pytest.raises(UserError, match="not classes"):
        open_labelled(open_data(root), "", task.classes)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("train/cat/0.png", "train/dog/0.png", "test/0.png", "extra/0.png"), "not classes"),
        (("TrainImages/0.png", "TestImages/0.png"), "not classes"),
        (("cat/0.png", "dog/0.png", "pets/cat/0.png", "pets/dog/0.png"), "nested copy .* in pets"),
        (("cat/images/0.png", "cat/masks/0.png", "dog/images/0.png", "dog/masks/0.png"), "masks as well"),
        (("pets/cat/0.png", "pets/dog/0.png"), "If 'cat', 'dog' are the classes"),
    ],
)
def test_non_class_directories_are_rejected(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        open_task(write_images(tmp_path / "s", *names), "flat", None, "")


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        (("bus", "train"), ("",)),
        (("freight train", "passenger train"), ("",)),
        (("bottle", "cable"), ("train", "test")),
        (("cat", "dog"), ("images",)),
        (tuple("abcdef"), ("front", "side")),
    ],
)
def test_class_names_resembling_splits_are_accepted(tmp_path, outer, inner):
    assert open_task(write_nested_directories(tmp_path / "s", outer, inner), "flat", None, "").classes == outer


def test_labelled_target_or_stored_classes_confirm_nested_classes(tmp_path):
    source = write_nested_directories(tmp_path / "s", ("cat", "dog"), ("front", "side"))
    assert open_task(source, write_class_directories(tmp_path / "t", ("cat", "dog")), None, "").classes == (
        "cat",
        "dog",
    )
    assert open_task(source, "flat", None, "", classes=["cat", "dog"]).classes == ("cat", "dog")


@pytest.mark.parametrize(
    "names",
    [
        ("cat", "Cat"),
        ("cat", "cat "),
        ("caf\u00e9", "cafe\u0301"),
        ("sea_lion", "Sea lion"),
        ("07", "7"),
        ("ox", "\uff4f\uff58"),
    ],
)
def test_class_spellings_merge_under_most_frequent_name(tmp_path, names):
    source = write_images(tmp_path / "s", f"{names[0]}/0.png", f"{names[0]}/1.png", f"{names[1]}/2.png", "zebra/0.png")
    task = open_task(source, source, None, "")
    assert task.classes == (names[0], "zebra")
    assert np.bincount(task.source.labels).tolist() == np.bincount(task.test.labels).tolist() == [3, 1]


def test_single_letters_and_signs_remain_distinct_classes(tmp_path):
    names = ("A", "B+", "B-", "a")
    source = write_manifest(tmp_path / "s.csv", *(f"flat/0.png,{name}" for name in names))
    assert list_label_names(open_task(source, source, None, "").test) == list(names)


@pytest.mark.parametrize("directory_names", [("1", "2", "3"), ("2", "0", "1"), ("fox", "cat", "dog")])
def test_class_ids_match_regardless_of_directory_names(tmp_path, directory_names):
    write_class_directories(tmp_path / "s", directory_names, per_class=1)
    nested_manifest = write_manifest(
        tmp_path / "deep.txt", *(f"s/{directory}/0.jpg {i}" for i, directory in enumerate(directory_names))
    )
    flat = write_manifest(tmp_path / "numbers.txt", "flat/0.png 2", "flat/1.png 1")
    task = open_task(nested_manifest, flat, None, "")
    assert (task.classes, task.source.labels.tolist(), task.test.labels.tolist()) == (
        directory_names,
        [0, 1, 2],
        [2, 1],
    )
    stored = open_task(nested_manifest, flat, None, "", classes=list("012"))
    assert (stored.source.labels.tolist(), stored.test.labels.tolist()) == ([0, 1, 2], [2, 1])
    task = open_task(
        write_manifest(tmp_path / "all.txt", *(f"flat/{i}.png {i}" for i in range(3))), nested_manifest, None, ""
    )
    assert task.test.labels.tolist() == [0, 1, 2]
    assert open_labelled(nested_manifest, "", task.classes, class_ids=task.source.class_ids).labels.tolist() == [
        0,
        1,
        2,
    ]
    assert open_task(nested_manifest, flat, None, "", classes=directory_names).source.labels.tolist() == [0, 1, 2]
    task = open_task(nested_manifest, "s", None, "")
    assert list_label_names(task.test) == sorted(directory_names)
    assert open_labelled(flat, "", task.classes, class_ids=task.source.class_ids).labels.tolist() == [2, 1]


@pytest.mark.slow
def test_placeholder_labels_are_dropped(tmp_path):
    source = ImageFolder(write_class_directories(tmp_path / "s", ("cat", "dog")))
    for target in (
        ImageFolder(write_class_directories(tmp_path / "t", ("unlabeled",))),
        ImageFolder(write_class_directories(tmp_path / "u", ("day", "night"))),
        NamedClassDataset(["fox", "owl"]),
        TensorDataset(PIXELS, torch.zeros(4)),
        write_manifest(tmp_path / "zeros.txt", "flat/0.png 0", "flat/1.png 0"),
        write_manifest(tmp_path / "words.txt", "flat/0.png unknown", "flat/1.png unknown"),
    ):
        for source_dataset in (source, NamedClassDataset(["cat", "dog"])):
            task = open_task(source_dataset, target, None, "")
            assert (task.classes, task.test) == (("cat", "dog"), None)
    assert open_task("digits", "zeros.txt", None, "").test is None
    assert open_task("digits", "zeros.txt", "zeros.txt", "").test.labels.tolist() == [0, 0]


def test_imagefolder_labels_follow_samples_and_class_to_idx(tmp_path):
    dataset = ImageFolder(write_class_directories(tmp_path / "s", per_class=1))
    dataset.samples = [(path, 7 - 2 * label) for path, label in dataset.samples]
    dataset.class_to_idx = {"cat": 7, "dog": 5, "fox": 3}
    task = open_task(dataset, "s", None, "")
    assert list_label_names(task.source) == list_label_names(task.test) == ["cat", "dog", "fox"]
    dataset.class_to_idx = {"cat": 7, "dog": 5}
    with pytest.raises(UserError, match="the label 3"):
        open_task(dataset, "s", None, "")


def test_wrapped_imagefolders_match_by_class_name(tmp_path):
    source = ImageFolder(
        write_class_directories(tmp_path / "s", (".ipynb_checkpoints", "cat", "dog", "fox"), per_class=1)
    )
    target = write_class_directories(tmp_path / "t", ("dog", "fox"), per_class=1)
    concatenated = Subset(ConcatDataset([ImageFolder(target), source]), [0, 1, 3])
    for dataset in (ImageFolder(target, target_transform=change) for change in (torch.tensor, lambda k: k + 1)):
        task = open_task(source, dataset, concatenated, "")
        assert (len(task.source), task.classes) == (3, ("cat", "dog", "fox"))
        assert (list_label_names(task.target), list_label_names(task.test)) == (["dog", "fox"], ["dog", "fox", "cat"])
    with pytest.raises(UserError, match="has class ids"):
        open_task(source, TensorDataset(PIXELS, torch.tensor([0, 1, 1, 0])), None, "")
    with pytest.raises(UserError, match="lacks: 'fox', 'owl'"):
        open_task(NamedClassDataset(["cat", "dog"]), "flat", NamedClassDataset(["fox", "owl"]), "")


def test_feature_datasets_match_by_class_name():
    source, target = (NamedClassDataset(names, examples=torch.ones(4, 3)) for names in (["cat", "dog"], ["fox", "owl"]))
    assert open_task(source, target, None, "").test is None


def test_torchvision_mnist_matches_numeric_labels():
    mnist = MNIST.__new__(MNIST)
    vars(mnist).update(data=PIXELS[..., 0], targets=torch.tensor([7, 2, 1, 0]), transform=None, target_transform=None)
    for target in (
        TensorDataset(PIXELS, torch.tensor([1, 7, 7, 2])),
        NamedClassDataset(list("0123456789"), [1, 7, 7, 2]),
    ):
        task = open_task(mnist, target, None, "")
        assert (task.source.labels.tolist(), task.test.labels.tolist()) == ([7, 2, 1, 0], [1, 7, 7, 2])
    assert list_label_names(open_task("digits", mnist, None, "").test) == list("7210")


def test_stored_class_names_are_preserved(tmp_path):
    source = write_manifest(tmp_path / "s.txt", "flat/0.png 00123", "flat/1.png 04500", "flat/2.png 00123")
    task = apply_stored_classes(open_task(source, source, None, ""), ["4500", "123"])
    assert task.test is task.target
    assert list_label_names(task.source) == list_label_names(task.test) == ["123", "4500", "123"]
    assert open_labelled(source, "", ("123", "4500")).labels.tolist() == [0, 1, 0]
    for stored_classes in (["123"], ["123", "4501"], ["123", "4500", "9"]):
        with pytest.raises(UserError, match="not those that the run was trained on"):
            apply_stored_classes(task, stored_classes)

    mixed_case = write_manifest(tmp_path / "both.txt", "flat/0.png cat", "flat/1.png Cat", "flat/2.png dog")
    assert open_task(mixed_case, mixed_case, None, "", classes=["Cat", "cat", "dog"]).test.labels.tolist() == [1, 0, 2]
    directory, numbered = (
        ImageFolder(write_class_directories(tmp_path / "f")),
        TensorDataset(PIXELS, torch.tensor([0, 2, 1, 0])),
    )
    assert open_task(directory, numbered, None, "", classes=["0", "1", "2"]).test.labels.tolist() == [0, 2, 1, 0]

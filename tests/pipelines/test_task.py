import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset, TensorDataset

from fastda.errors import UserError
from fastda.pipelines.datasets.manifests import parse_manifest
from fastda.pipelines.task import open_labelled, open_task, open_unlabelled
from tests.pipelines.files import list_label_names, write_class_directories, write_images

ENTRIES = [("fox/a b.jpg", 0), ("cat/Ünï.PNG", 1), ("dog/x, y.jpg", 2), ("cat/1 2.jpg", 1)]


def list_relative_paths(images, root):
    return [os.path.relpath(images.get_path(i), root) for i in range(len(images))]


def write_manifest(root, text, name="list.txt"):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_bytes(text.encode())
    return root / name


def format_entries(template, entries=ENTRIES):
    return "".join(template.format(path, label, windows=path.replace("/", "\\")) for path, label in entries)


def test_directory_reader_skips_system_files_and_follows_symlinks(tmp_path):
    source = write_images(tmp_path / "s", "images/Cat/a.JPG", "images/Cat/deep/b.png", "images/собака/c d.png")
    write_images(source, "images/Cat/._a.JPG", "images/.git/e.png", "__MACOSX/images/f.png", "images/Cat/Thumbs.db")
    write_manifest(source, "notes", "images/Cat/notes.txt")
    (source / "images/Cat/loop").symlink_to(source / "images")
    (source / "images/linked").symlink_to(write_images(tmp_path / "elsewhere", "g.png"))
    task = open_task(source, write_images(tmp_path / "t", "1.png", "2021/2.png"), None, tmp_path)
    assert list_relative_paths(task.source, source / "images") == [
        "Cat/a.JPG",
        "Cat/deep/b.png",
        "linked/g.png",
        "собака/c d.png",
    ]
    assert list_label_names(task.source) == ["Cat", "Cat", "linked", "собака"]
    assert (len(task.target), task.target.labels, task.test) == (2, None, None)


def test_target_may_omit_classes_and_vary_spelling(tmp_path):
    source = write_class_directories(tmp_path / "s", ("ant", "caf\u00e9", "dog"))
    task = open_task(
        source, write_class_directories(tmp_path / "t", ("cafe\u0301", "Dog"), per_class=1), None, tmp_path
    )
    assert task.test.labels.tolist() == [2, 1]


def test_unknown_target_class_is_reported(tmp_path):
    with pytest.raises(UserError, match="lacks: 'dogs'; did you mean 'dog'"):
        open_task(
            write_class_directories(tmp_path / "s"),
            write_class_directories(tmp_path / "t", ("cat", "dogs")),
            None,
            tmp_path,
        )


@pytest.mark.parametrize("names", [("2021/a.jpg", "2022/b.jpg"), ("cat/a.jpg", "stray.jpg")])
def test_spurious_target_labels_are_dropped_with_warning(tmp_path, caplog, names):
    task = open_task(write_class_directories(tmp_path / "s"), write_images(tmp_path / "t", *names), None, tmp_path)
    assert (len(task.target), task.test) == (2, None)
    assert "is treated as unlabelled" in caplog.text


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("cat/a.jpg", "dog/b.jpg", "stray.jpg"), "no label for .*stray.jpg"),
        (("cat/a.jpg",), "one class"),
        (("train/cat/a.jpg", "val/cat/b.jpg"), "train and val, not classes"),
        ((".hidden.jpg",), "contains no images"),
    ],
)
def test_invalid_source_directory_is_rejected(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        open_task(write_images(tmp_path, *names), "digits", None, tmp_path)


def test_numeric_directories_sort_numerically(tmp_path):
    task = open_task(
        write_class_directories(tmp_path / "s", ("10", "2", "1")),
        write_class_directories(tmp_path / "t", ("02",)),
        None,
        "",
    )
    assert (task.classes, list_label_names(task.test)) == (("1", "2", "10"), ["2", "2"])


@pytest.mark.parametrize(
    "text",
    [
        format_entries("{} {}\n"),
        "\ufeff" + format_entries("{windows} {1}\r\n"),
        format_entries("{} {}\r"),
        "\n# by hand\n" + format_entries("  ./{}   {} \n\n"),
        format_entries("{}\t{}\n").rstrip(),
        format_entries("{};{}.0\n"),
        format_entries('"{}" {}\n'),
        format_entries('"{}", {}.00e+00\n'),
        "Path Label\n" + format_entries("{} {}\n"),
        "\ufeffsep=;\r\nPATH;LABEL;\r\n" + format_entries("{};{};\r\n") + ";;\r\n",
        "My photos,,\n,Class,File Name\n" + format_entries('7,{1},"{0}"\n'),
        "photo\tlabel\n" + format_entries("{}\t{}\n"),
        "image|path|label\n" + format_entries("3|{}|{}\n"),
        format_entries("{} {}\n") + "cat/._1.jpg 1\n",
    ],
)
def test_manifest_dialects_parse_identically(tmp_path, text):
    write_images(tmp_path, *(path for path, _ in ENTRIES))
    source = open_task(write_manifest(tmp_path, text), tmp_path, None, "nowhere").source
    assert list(zip(list_relative_paths(source, tmp_path), source.labels.tolist(), strict=True)) == ENTRIES
    assert source.classes == ("fox", "cat", "dog")


names = st.text("abcXYZ019 _-éя猫", min_size=1, max_size=8).map(lambda text: f"n{text}z")


@given(st.lists(st.tuples(names, names), min_size=1, max_size=5), st.sampled_from(" \t,;"), st.booleans())
def test_arbitrary_names_round_trip_through_manifest(tmp_path, entries, delimiter, header):
    text = f"path{delimiter}label\n" * header + "".join(f"{a}.jpg{delimiter}{b}\n" for a, b in entries)
    images = parse_manifest(write_manifest(tmp_path, text), "list")
    assert list(zip(images.images.iterate_names(), list_label_names(images), strict=True)) == [
        (f"{a}.jpg", b) for a, b in entries
    ]


@pytest.mark.parametrize("text", [format_entries("{}\n"), "path\n" + format_entries("{}\n"), format_entries("{} -1\n")])
def test_unlabelled_manifest_resolves_against_data_root(tmp_path, text):
    root = write_images(tmp_path / "root", *(path for path, _ in ENTRIES))
    task = open_task(root, write_manifest(tmp_path, text), None, root)
    assert (list_relative_paths(task.target, root), task.test) == ([path for path, _ in ENTRIES], None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cat/0.jpg 0\ndog/0.jpg\n", "line 2: no label"),
        ("path,label\ncat/0.jpg,0\ndog/0.jpg,NaN\n", "line 3: no label"),
        ("path,label\n", "lists no images"),
        ("/home/ann/cat/0.jpg 0\n", "such as /home/ann/cat/0.jpg; to re-root them, delete '/home/ann/' from"),
        ("C:\\pets\\cow\\0.jpg 0\n", "such as C:/pets/cow/0.jpg; .*--data-root"),
        ("pets/cat/0.jpg 0\n", "lists pets/cat/0.jpg, which is not under .*--data-root"),
        ("cat/0.jpg 0\ndog/9.jpg 1\n", r"dog/9.jpg: missing"),
    ],
)
def test_invalid_manifest_is_rejected(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        open_task(write_manifest(write_class_directories(tmp_path), text), tmp_path / "cat", None, tmp_path)


def test_manifest_and_directory_match_by_class_name(tmp_path):
    id_manifest = write_manifest(
        write_images(tmp_path / "a", *(path for path, _ in ENTRIES)), format_entries("{} {}\n")
    )
    directory = write_class_directories(tmp_path / "b", per_class=1)
    assert list_label_names(open_task(id_manifest, directory, None, "").test) == ["cat", "dog", "fox"]
    assert list_label_names(open_task(directory, id_manifest, None, "").test) == ["fox", "cat", "dog", "cat"]
    renumbered = write_manifest(directory, "cat/0.jpg 0\ndog/0.jpg 1\nfox/0.jpg 2\n")
    assert list_label_names(open_task(id_manifest, renumbered, None, "").test) == ["cat", "dog", "fox"]


def test_class_ids_match_ids_but_not_names(tmp_path, caplog):
    id_manifest = write_manifest(
        write_images(tmp_path / "a", *(path for path, _ in ENTRIES)), format_entries("{} {}\n")
    )
    flat = write_manifest(write_images(tmp_path / "b", "p.jpg", "q.jpg"), "p.jpg 2\nq.jpg 0\n")
    task = open_task(id_manifest, flat, None, "")
    assert (task.source.labels.tolist(), task.test.labels.tolist()) == ([0, 1, 2, 1], [2, 0])
    assert "matched by number" in caplog.text
    assert open_labelled(id_manifest, "", task.classes).labels.tolist() == [0, 1, 2, 1]
    with pytest.raises(UserError, match="has class ids"):
        open_task(tmp_path / "a", flat, None, "")


def test_dataset_name_takes_precedence_over_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write_class_directories(tmp_path / "digits").parent)
    assert [open_unlabelled(data, "").name for data in ("./digits", "Digits")] == ["./digits", "digits"]


def test_open_unlabelled_accepts_single_file_and_ignores_labels(tmp_path):
    write_class_directories(tmp_path)
    assert list_relative_paths(open_unlabelled(tmp_path / "cat/1.jpg", ""), tmp_path) == ["cat/1.jpg"]
    assert open_unlabelled(tmp_path, "").labels is None
    assert len(open_unlabelled(write_manifest(tmp_path, "cat/0.jpg 0\ndog/0.jpg\n"), "")) == 2


PIXELS = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), dtype=np.uint8)


@pytest.mark.parametrize("images", [PIXELS, PIXELS.transpose(0, 3, 1, 2), PIXELS / 255, PIXELS.astype(np.int64)])
def test_npz_layouts_and_dtypes_are_normalised(tmp_path, images):
    np.savez(tmp_path / "s.npz", images=images, labels=[1, 0, 1, 1], classes=["dog", "cat"])
    np.savez(tmp_path / "t.npz", images=PIXELS[..., 0], labels=["cat", "cat", "dog", "cat"])
    task = open_task("s.npz", "t.npz", None, tmp_path)
    np.testing.assert_array_equal([task.source.load_image(i) for i in range(4)], PIXELS)
    assert (task.source.labels.tolist(), task.test.labels.tolist()) == ([1, 0, 1, 1], [1, 1, 0, 1])
    assert (task.target.shapes.tolist(), task.target.get_path(3)) == ([[1, 8, 8]], "3")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": PIXELS}, "an array 'images' .* has x"),
        ({"images": PIXELS * np.nan}, "NaN or infinite"),
        ({"images": PIXELS.reshape(4, -1)}, "non-empty"),
        ({"images": PIXELS, "labels": [0, 1]}, "4 samples and labels of shape"),
        ({"images": PIXELS, "labels": [0, 1, 0.5, 1]}, "integers"),
        ({"images": PIXELS, "labels": [0, 1, -1, 1]}, "row 2"),
        ({"images": np.array([{}])}, "pickle"),
        ({"images": PIXELS, "labels": [-1, 1, -1, 1]}, "label -1 in row 0.*-1 and \\+1 become 0 and 1"),
        ({"images": PIXELS, "labels": ["+1", "-1", "-1", "+1"]}, "row 1.*become 0 and 1"),
        ({"images": PIXELS, "labels": [0, 1, np.nan, 1]}, "label nan in row 2.*--labelled-target"),
        ({"images": PIXELS, "labels": np.eye(4)}, "argmax"),
        ({"images": PIXELS, "labels": np.array(list("abab"), object)}, r"labels\).astype\(str\)"),
        ({"images": PIXELS, "labels": [0, 1, 0, 1], "classes": np.array(["a", "b"], object)}, r"classes\).astype"),
        ({"features": np.ones((4, 2), object)}, r"features\).astype\(float\)"),
    ],
)
def test_invalid_npz_is_rejected(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=message):
        open_task("a.npz", "a.npz", None, tmp_path)


def test_open_task_accepts_torch_datasets(tmp_path):
    from torchvision.datasets import ImageFolder

    source = Subset(ImageFolder(write_class_directories(tmp_path / "s")), [5, 0, 2])
    task = open_task(source, ImageFolder(write_class_directories(tmp_path / "t", ("fox",))), None, "")
    assert (list_label_names(task.source), task.test.labels.tolist()) == (["fox", "cat", "dog"], [2, 2])
    pairs = [(image, torch.tensor(label)) for image, label in zip(PIXELS, [3, 1, 3, 3], strict=True)]
    task = open_task(pairs, TensorDataset(torch.from_numpy(PIXELS)), None, "")
    assert (list_label_names(task.source), task.source.load_image(0).size, task.test) == (
        ["3", "1", "3", "3"],
        (8, 8),
        None,
    )
    with pytest.raises(UserError, match="not str"):
        open_task([("a.jpg", 0)], pairs, None, "")


@pytest.mark.parametrize(("name", "nearest"), [("svnh", "svhn"), ("office31:webcan", "office31:webcam")])
def test_names_are_checked_before_anything_is_downloaded(tmp_path, name, nearest):
    with pytest.raises(UserError, match=f"did you mean '{nearest}'"):
        open_task("mnist", "usps", name, tmp_path)


def test_utf8_byte_labels_are_decoded_and_nan_labels_are_missing(tmp_path):
    np.savez(tmp_path / "s.npz", images=PIXELS, labels=[name.encode() for name in ("thé", "猫") * 2])
    np.savez(tmp_path / "t.npz", images=PIXELS, labels=np.full(4, np.nan))
    task = open_task("s.npz", "t.npz", None, tmp_path)
    assert (task.classes, task.test) == (("thé", "猫"), None)


def test_partly_labelled_torch_dataset_is_rejected():
    pairs = list(zip(PIXELS, ["cat", "dog", None, "cat"], strict=True))
    with pytest.raises(UserError, match=r"row 2, which means no label.*--labelled-target"):
        open_task(pairs, pairs, None, "")

"""Reads directory trees of images, with or without class directories."""

import collections
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from fastda.errors import UserError
from fastda.pipelines.datasets.base import DomainDataset, FileList
from fastda.pipelines.datasets.classes import encode_labels, format_names, normalize_class_name
from fastda.pipelines.datasets.formats import is_image_file

_SYSTEM_FILES = (
    "thumbs.db",
    "__macosx",
    "@eadir",
    "#recycle",
    "$recycle.bin",
    "system volume information",
    "lost+found",
)
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "testset", "eval", "evaluation", "holdout", "pred"), "test"),
}
_MASK_DIRECTORIES = {"masks", "mask", "annotations", "labels", "segmentations"}
_FILE_TYPE_DIRECTORIES = {"images", "imgs", *_MASK_DIRECTORIES}  # directories that group files by type


def is_ignored(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def read_directory(directory: Path, name: str, level: int | None = None) -> DomainDataset:
    """Read all images under `directory`, sorted by path.

    If every image is inside a subdirectory at depth `level` (by default the first), its name is the label.
    """
    files = FileList.pack(directory, _walk_images(os.fspath(directory), "", frozenset()))
    if not len(files):
        raise UserError(f"{directory} contains no images")
    depth = level - 1 if level else _get_class_depth(files.iterate_names())
    if any(path.count(os.sep) <= depth for path in files.iterate_names()):
        return DomainDataset(name, files)
    return DomainDataset(name, files, *encode_labels(path.split(os.sep)[depth] for path in files.iterate_names()))


def build_directory_tree(paths: Iterable[str]) -> dict[str, set[str]]:
    """Map each candidate class directory to its subdirectories. An image directly inside it adds ""."""
    directories = {os.path.dirname(path) + os.sep for path in paths}
    depth, tree = _get_class_depth(directories), collections.defaultdict(set)
    for directory in sorted(directories):
        parent, child = [*directory.split(os.sep), "", ""][depth : depth + 2]
        if parent:
            tree[parent].add(child)
    return dict(tree)


def diagnose_class_directories(tree: dict[str, set[str]]) -> str | None:
    """Return why the directories in `tree` appear to be splits, domains or file types, or None if they do not."""
    splits = {name: split for name in tree if (split := _parse_split(name))}
    reason = f"contains {' and '.join(tree) if len(tree) == 2 else format_names(tree)}, not classes"
    all_reserved = all(name.lower() in _FILE_TYPE_DIRECTORIES or name.lower() in _SPLIT_WORDS for name in tree)
    has_multiple_splits = len(set(splits.values())) > 1  # "freight train" and "passenger train" are classes
    if all_reserved or (
        has_multiple_splits and (len(splits) == len(tree) or any(len(tree[name]) > 1 for name in splits))
    ):
        return reason

    nested = {
        name: set(map(normalize_class_name, child_names))
        for name, child_names in tree.items()
        if len(child_names - {""}) > 1
    }
    parent_names = set(map(normalize_class_name, tree))
    for name, child_names in nested.items():
        if len((child_names & parent_names) - {normalize_class_name(name)}) > max(1, (len(parent_names) - 1) / 2):
            return f"contains a nested copy of its class directories in {name}"
    if (
        len(
            masked := [
                name
                for name, child_names in nested.items()
                if child_names & _MASK_DIRECTORIES and "images" in child_names
            ]
        )
        > 1
    ):
        return f"contains masks as well as images, in {format_names(masked)}; list only the images in a manifest file"

    # Few directories with the same subdirectories suggest domains. Many classes with a few views or splits do not.
    counts = collections.Counter(name for child_names in nested.values() for name in child_names)
    shared = {name for name, count in counts.items() if count > 1 and name != "" and not _parse_split(str(name))}
    similar = [name for name, child_names in nested.items() if len(child_names & shared) > max(1, len(child_names) / 2)]
    if len(similar) > max(1, len(tree) / 2) and len(tree) <= max(len(shared), 5):
        return f"{reason}: they contain the same subdirectories ({format_names(sorted(tree[similar[0]] - {''}))})"
    return None


def _parse_split(name: str) -> str | None:
    """Return the split in a directory name, such as "train" for Training, seg_train, TrainSet and train2017."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return next((_SPLIT_WORDS[word.lower()] for word in words if word.lower() in _SPLIT_WORDS), None)


def _get_class_depth(paths: Iterable[str]) -> int:
    return int(all(path.lower().startswith("images" + os.sep) for path in paths))


def _walk_images(directory: str, prefix: str, parents: frozenset[str]) -> Iterator[str]:
    real_path = os.path.realpath(directory)
    if real_path in parents:  # symlink cycle
        return
    names, directories = [], set()
    try:
        with os.scandir(directory) as entries:
            for entry in entries:
                if is_ignored(entry.name):
                    continue
                if entry.is_dir():
                    directories.add(entry.name)
                elif not is_image_file(entry.path):
                    if "." not in entry.name and not os.path.exists(entry.path):  # possibly a class directory
                        raise UserError(f"{entry.path} is a symlink to {os.readlink(entry.path)}, which does not exist")
                    continue
                names.append(entry.name)
    except OSError as error:
        raise UserError(f"cannot list {directory}: {error.strerror}") from None
    names.sort()
    for name in names:
        if name in directories:
            yield from _walk_images(os.path.join(directory, name), prefix + name + os.sep, parents | {real_path})
        else:
            yield prefix + name

"""Resolves a manifest's entries to files: finds the root directory and adds missing extensions."""

import collections
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path, PureWindowsPath

from fastda.errors import UserError
from fastda.pipelines.datasets.base import DomainDataset, FileList
from fastda.pipelines.datasets.columns import has_image_filename
from fastda.pipelines.datasets.formats import SUFFIXES
from fastda.pipelines.datasets.location import Location

_MAX_SAMPLED_PATHS = 64  # paths tested against each candidate root


def list_adjacent_roots(path: Path) -> list[Path]:
    """Return the manifest's directory and its subdirectories named after it, such as train_images/ for train.csv."""
    stem = path.stem.removesuffix("_labels").removesuffix("_list")
    names = (stem, f"{stem}_images", f"{stem}_imgs", f"images/{stem}", f"{stem}/{stem}", f"{stem}/images")
    return [path.parent, *(path.parent / name for name in names if (path.parent / name).is_dir())]


def list_candidate_roots(path: Path, data_root: Path) -> list[Path]:
    """Return the candidate roots for a manifest without a `root` option, in order of precedence."""
    return [*list_adjacent_roots(path), data_root, *filter(Path.is_dir, [path.parent / "images"])]


def resolve_files(path: Path, files: FileList, roots: Sequence[Path]) -> FileList:
    """Return the `files` of the manifest at `path`, rooted at the one of `roots` that contains most of them."""
    add_extension, sampled_paths = create_extension_resolver(path), _sample_paths(files)
    match_counts = [
        sum(os.path.isfile(os.path.join(root, add_extension(root, sampled_path))) for sampled_path in sampled_paths)
        for root in roots
    ]
    if not any(match_counts):
        raise _create_not_found_error(path, sampled_paths[0], roots)
    root = roots[match_counts.index(max(match_counts))]
    if all(name.lower().endswith(SUFFIXES) for name in sampled_paths):
        return dataclasses.replace(files, root=os.fspath(root))
    return FileList.pack(root, (add_extension(root, name) for name in files.iterate_names()))


def check_distinct_files(source: DomainDataset, other: DomainDataset, manifest: Location) -> None:
    """Raise if `other`, read from `manifest`, resolved to the files of `source` only because their names coincide."""
    source_files, other_files, path = source.images, other.images, manifest.path
    if (
        not isinstance(source_files, FileList)
        or not isinstance(other_files, FileList)
        or os.path.isabs(other_files.get_name(0))
    ):
        return
    if "root" in manifest.options or os.path.realpath(other_files.root) in map(
        os.path.realpath, list_adjacent_roots(path)
    ):
        return
    if os.path.realpath(other_files.root) != os.path.realpath(source_files.root):
        return
    smaller, larger = sorted((source_files, other_files), key=len)
    sampled_paths = set(map(os.path.normpath, _sample_paths(smaller)))
    if len(sampled_paths.intersection(map(os.path.normpath, larger.iterate_names()))) > len(sampled_paths) / 2:
        raise UserError(
            f"{path} and the source, {source.name}, resolve to the same files in {other_files.root}; "
            f"set the manifest's root directory, as in {path}::root=DIRECTORY"
        )


def _sample_paths(files: FileList) -> list[str]:
    return [files.get_name(i) for i in range(0, len(files), len(files) // _MAX_SAMPLED_PATHS + 1)]


def create_extension_resolver(path: Path) -> Callable[[Path, str], str]:
    """Return a function that appends the matching image file's extension to an id. Directory listings are cached."""

    @functools.cache
    def index_extensions(directory: str) -> dict[str, list[str]]:
        extensions = collections.defaultdict(list)
        for name in os.listdir(directory) if os.path.isdir(directory) and os.access(directory, os.R_OK) else ():
            stem, suffix = os.path.splitext(name)
            if suffix.lower() in SUFFIXES:
                extensions[stem].append(suffix)
        return extensions

    def add_extension(root: Path, name: str) -> str:
        if name.lower().endswith(SUFFIXES) or os.path.isfile(os.path.join(root, name)):
            return name
        directory, stem = os.path.split(os.path.join(root, name))
        extensions = index_extensions(directory).get(stem, [""])
        if len(extensions) > 1:
            alternatives = " or ".join(name + suffix for suffix in sorted(extensions))
            raise UserError(f"{path} lists {name}, which may be {alternatives}; add the extensions to the manifest")
        return name + extensions[0]

    return add_extension


def _create_not_found_error(path: Path, first_path: str, roots: Sequence[Path]) -> UserError:
    words = first_path.split()
    if len(words) > 1 and any(has_image_filename(word) and (root / word).is_file() for word in words for root in roots):
        return UserError(f"{path} has {first_path!r} where a path should be; put the path first, or add a header")
    if "://" in first_path:
        return UserError(f"{path} lists URLs, such as {first_path}; download the images, and list the files")
    if not (first_path.startswith("/") or PureWindowsPath(first_path).is_absolute()):
        searched = " or ".join(str(root) for root in dict.fromkeys(roots))
        extension = "" if has_image_filename(first_path) else ", with any image extension"
        return UserError(
            f"{path} lists {first_path}, which is not under {searched}{extension}; "
            f"set the root directory: {path}::root=DIRECTORY for this manifest, or --data-root for all"
        )
    parts = first_path.split("/")
    for prefix_length, root in itertools.product(range(1, len(parts)), roots):
        if os.path.exists(root.joinpath(*parts[prefix_length:])):
            suggestion = (
                f"delete {'/'.join(parts[:prefix_length]) + '/'!r} from each line, and they are found under {root}"
            )
            break
    else:
        suggestion = "delete the leading directories from each line, and set the root with ::root= or --data-root"
    return UserError(
        f"{path} lists absolute paths that are not on this machine, such as {first_path}; to re-root them, {suggestion}"
    )

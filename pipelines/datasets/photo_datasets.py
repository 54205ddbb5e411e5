"""Readers for Office-31, ImageCLEF-DA, Office-Home and VisDA-2017. Each takes the data root and a domain.

None has a reliable download URL. As in the papers, evaluation uses all images of the target domain.
"""

import dataclasses
from pathlib import Path

from fastda.errors import UserError
from fastda.pipelines.datasets.base import DomainDataset, FileList
from fastda.pipelines.datasets.classes import align_labels, use_class_ids
from fastda.pipelines.datasets.directories import read_directory
from fastda.pipelines.datasets.manifests import parse_manifest, read_manifest
from fastda.pipelines.datasets.registry import register_dataset

IMAGECLEF_CLASSES = (
    *("aeroplane", "bike", "bird", "boat", "bottle", "bus"),
    *("car", "dog", "horse", "monitor", "motorbike", "people"),
)
VISDA_CLASSES = (
    *("aeroplane", "bicycle", "bus", "car", "horse", "knife"),
    *("motorcycle", "person", "plant", "skateboard", "train", "truck"),
)


@register_dataset("office31", domains=("amazon", "dslr", "webcam"))
def read_office31(root: Path, domain: str) -> DomainDataset:
    name = f"office31:{domain}"
    candidates = [root / "office31" / domain, root / "domain_adaptation_images" / domain]
    homepage = "https://faculty.cc.gatech.edu/~judy/domainadapt/"
    return read_directory(_find_dataset_path(name, candidates, homepage, "/images/CLASS/*.jpg"), name)


@register_dataset("office_home", domains=("art", "clipart", "product", "real_world"))
def read_office_home(root: Path, domain: str) -> DomainDataset:
    """Accept the published layout, tllib's (office-home/Real_World) and pytorch-adapt's (officehome/real).

    `root` may also be the dataset's directory itself, as in tllib.
    """
    name, title = f"office_home:{domain}", domain.title()
    directories = (title.replace("_", " "), title, domain.removesuffix("_world"))
    parents = ("OfficeHomeDataset_10072016", "office_home", "office-home", "officehome")
    candidates = [root / parent / directory for parent in parents for directory in directories]
    if (root / "image_list" / f"{title}.txt").exists():
        candidates.append(root / title)
    homepage = "https://www.hemanthdv.org/officeHomeDataset.html"
    return read_directory(_find_dataset_path(name, candidates, homepage, "/CLASS/*.jpg"), name)


@register_dataset("imageclef", domains=("b", "c", "i", "p"))
def read_imageclef(root: Path, domain: str) -> DomainDataset:
    """Use only the filenames, because the published manifests contain their author's absolute paths."""
    name = f"imageclef:{domain}"
    candidates = [root / parent / "list" / f"{domain}List.txt" for parent in ("image_CLEF", "imageclef")]
    homepage = "https://www.imageclef.org/2014/adaptation, in the form that Long et al. (2017) published"
    manifest = _find_dataset_path(name, candidates, homepage, f", with the images in {root / 'image_CLEF' / domain}")
    dataset = parse_manifest(manifest, name)
    assert isinstance(dataset.images, FileList)
    files = FileList.pack(
        manifest.parent.parent / domain, (path.rpartition("/")[2] for path in dataset.images.iterate_names())
    )
    return _apply_class_names(dataclasses.replace(dataset, images=files), IMAGECLEF_CLASSES)


@register_dataset("visda", domains=("train", "validation", "test"))
def read_visda(root: Path, split: str) -> DomainDataset:
    name = f"visda:{split}"
    candidates = [root / parent / split for parent in ("visda", "visda-2017")]
    homepage = "https://github.com/VisionLearningGroup/taskcv-2017-public"
    directory = _find_dataset_path(name, candidates, homepage, "/image_list.txt, beside the image directories")
    if (directory / "image_list.txt").exists():
        return _apply_class_names(read_manifest(directory / "image_list.txt", name, [directory]), VISDA_CLASSES)
    return read_directory(directory, name).without_labels() if split == "test" else read_directory(directory, name)


def _find_dataset_path(name: str, candidates: list[Path], homepage: str, layout: str) -> Path:
    for candidate in candidates:
        if candidate.exists():
            return candidate
    raise UserError(
        f"{name} has no stable download URL; download it from {homepage} and extract it as {candidates[0]}{layout}"
    )


def _apply_class_names(dataset: DomainDataset, classes: tuple[str, ...]) -> DomainDataset:
    """Map the class ids of `dataset` to the benchmark's published `classes`."""
    if dataset.labels is None:
        return dataset
    class_ids = tuple(map(str, range(len(classes))))
    return dataclasses.replace(align_labels(use_class_ids(dataset), class_ids), classes=classes, class_ids=class_ids)

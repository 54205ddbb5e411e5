"""Requests labels for a random sample of a population, as a CSV and an HTML page."""

import base64
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastda.analysis import templates, thumbnails
from fastda.config.schema import PYTHON_OBJECT
from fastda.errors import UserError
from fastda.inference import Model
from fastda.labelling import annotation_file
from fastda.labelling.population import Population
from fastda.labelling.random_sample import Labels, check_random_sample, match_entries, select_sample
from fastda.pipelines.datasets.base import SMALL_IMAGE_SIZE, FileList
from fastda.pipelines.datasets.classes import normalize_class_name
from fastda.pipelines.datasets.identity import match_samples
from fastda.pipelines.task import Data
from fastda.storage.atomic_write import escape_csv_formula, open_atomic
from fastda.training.request import StrPath

DEFAULT_SAMPLE_COUNT = 30
MAX_SAMPLE_COUNT = 2000  # per request
PREVIEW_SIZE = 320  # pixels
_GENERATOR = "compare, of fastda"  # identifies the pages that may be replaced, including those of earlier versions


class AnnotationRequest(NamedTuple):
    csv: Path
    page: Path | None  # None if the CSV went to a pipe or a device
    added_count: int  # new rows
    unlabelled_count: int  # rows without a label, including the new ones
    eligible_count: int  # samples that could be drawn
    images: int  # samples of the target, without those whose labels trained a model


def open_population(models: Sequence[Model], target: Data | None, data_root: StrPath | None) -> Population:
    """Open `target`, by default the common target of `models`. Every sample that trained none is eligible."""
    if target is None:
        if PYTHON_OBJECT in (targets := list(dict.fromkeys(model.config.target for model in models))):
            raise UserError("a run's target was a Dataset, which is not stored; pass --target DATA or target=")
        if len(targets) > 1:
            raise UserError(f"the runs have different targets, {' and '.join(targets)}; select one with --target")
        target = targets[0]
    root = None if data_root is None else os.fspath(data_root)
    images = models[0].open_dataset(target, root)
    # Runs on tables may convert the same rows to different vectors.
    inputs = [images if m.table_schema == models[0].table_schema else m.open_dataset(target, root) for m in models]
    trained_samples = (model.read_trained_samples(root) for model in models)
    is_trained = np.any(list(map(match_samples, inputs, trained_samples)), axis=0)
    if is_trained.all():
        raise UserError(f"every sample of {images.name} trained as part of labelled_target; pass another --target")
    return Population(models[0].classes, models[0].class_ids, images, is_trained, ~is_trained, tuple(inputs))


def check_request(out: Path, count: int) -> None:
    """Raise UserError unless `count` samples can be requested in the file `out`."""
    if not 1 <= count <= MAX_SAMPLE_COUNT:
        raise UserError(f"count must be from 1 to {MAX_SAMPLE_COUNT:,}, not {count}")
    if page := _get_page_path(out):
        if out.is_dir() or out.suffix.lower() != ".csv":
            raise UserError(f"--out {out} must be a file that ends in .csv")
        templates.check_replaceable(page, _GENERATOR, "page of images to label")


def write_request(population: Population, out: Path, count: int, seed: int) -> AnnotationRequest:
    """Extend the CSV `out` until `count` rows after its last label are blank, and write the page beside it."""
    order, page = population.get_sampling_order(seed), _get_page_path(out)
    labels: Labels = {}
    layout = None
    if out.is_file() and out.stat().st_size:
        try:
            entries, layout = annotation_file.read_entries(out, population.classes, population.class_ids)
            check_random_sample(out, labels := match_entries(out, entries, population, order), population, order)
        except UserError as error:
            raise UserError(f"{str(error).rstrip('.')}. Correct the file, or choose another --out") from None
    listed_count = max(np.flatnonzero(np.isin(order, list(labels))) + 1, default=0)
    requested = order[: max(select_sample(order, labels).size + count, listed_count)].tolist()
    new_rows = [(number, population.images.get_path(i)) for number, i in enumerate(requested, 1) if i not in labels]
    out.parent.mkdir(parents=True, exist_ok=True)
    if page:
        with open_atomic(page) as file:
            file.write(_render_page(out, population, requested, labels))
    if new_rows or not layout:
        annotation_file.append_rows(out, layout, new_rows)
    unlabelled_count = sum(labels.get(index) is None for index in requested)
    return AnnotationRequest(out, page, len(new_rows), unlabelled_count, len(order), population.held_out_count)


def _get_page_path(out: Path) -> Path | None:
    return None if out.exists() and not (out.is_file() or out.is_dir()) else out.with_suffix(".html")


def _render_page(out: Path, population: Population, requested: Sequence[int], labels: Labels) -> bytes:
    """Render the annotation page. It omits the predictions, which would bias the annotator."""
    images, classes = population.images, population.classes
    class_keys = set(map(normalize_class_name, classes))
    no_class_names = [name for name in annotation_file.NO_CLASS_LABELS if name not in class_keys][:1]
    choices = [{"name": name, "cell": escape_csv_formula(name)} for name in (*classes, *no_class_names)]
    rows, items = [list(annotation_file.HEADER)], []
    numbers = {index: str(number) for number, index in enumerate(requested, 1)}
    for index in numbers | labels:  # the saved file keeps the labelled rows that are not eligible
        label = labels.get(index)
        cell = "" if label is None else choices[label]["cell"]  # -1 is the last choice
        rows.append([numbers.get(index, ""), escape_csv_formula(images.get_path(index), "./"), cell])
        if label is None and index in numbers:
            location = images.get_path(index) if isinstance(images.images, FileList) else f"row {index}"
            picture = None if images.vector_size else thumbnails.encode_image(images.load_image(index), PREVIEW_SIZE)
            items.append({"row": len(rows) - 1, "number": numbers[index], "location": location, "picture": picture})
    script = Path(__file__).with_suffix(".js").read_text("utf-8")
    return templates.render_template(
        "annotation.html",
        generator=_GENERATOR,
        csv=out.name,
        rows=rows,
        images=items,
        choices=choices,
        has_no_class_choice=bool(no_class_names),
        is_small=not images.vector_size and images.shapes[:, 1:].max() <= SMALL_IMAGE_SIZE,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )

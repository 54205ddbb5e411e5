"""The real domain shifts of the accuracy benchmarks, and the label shifts that are applied to their targets."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from fastda import encoders
from fastda.encoders import model, run_encoder
from fastda.engine.device import choose_device
from fastda.pipelines.task import open_task

# By split and family. "core" and "development" were scored while the teacher was designed, and the others only
# afterwards. "held_out" has other pairs of the same families; "unseen" has other families.
PAIRS = {
    "core": {
        "activity_positions": "right_arm>left_arm torso>right_arm",
        "amazon_reviews": "books>kitchen electronics>dvd",
        "bearing_vibration": "drive_end_0hp>drive_end_3hp drive_end_0hp>fan_end_1hp",
        "coil_viewpoints": "coil1>coil2 coil2>coil1",
        "gas_sensors": "batch1>batch2 batch1>batch9",
        "heart_disease": "cleveland>hungary hungary>long_beach",
        "aerial_scenes": "eurosat>rsscn7_fine rsscn7_fine>eurosat",
        "plant_leaves": "lab>field field>lab",
        "traffic_signs": "china>germany germany>china",
    },
    "development": {"pacs": "photo>sketch cartoon>photo sketch>cartoon", "office31": "amazon>webcam webcam>amazon"},
    "held_out": {
        "activity_positions": "left_arm>right_leg right_leg>torso",
        "amazon_reviews": "dvd>electronics kitchen>books",
        "bearing_vibration": "fan_end_1hp>fan_end_2hp fan_end_2hp>drive_end_3hp",
        "gas_sensors": "batch2>batch6 batch6>batch8",
        "heart_disease": "cleveland>switzerland long_beach>cleveland",
        "pacs": "photo>cartoon cartoon>sketch sketch>photo",
        "office31": "amazon>dslr dslr>amazon dslr>webcam webcam>dslr",
    },
    "unseen": {
        "digit_pixels": "usps>mnist mnist>usps",
        "emg_gestures": "male0>male1 male1>female0",
        "sentence_sentiment": "imdb>yelp yelp>imdb",
        "spoken_digits": "speakers_a>speakers_b speakers_b>speakers_c",
        "wine_quality": "red>white white>red",
        "digit_photos": "mnist_m>svhn svhn>mnist_m",
    },
}
BINARY_FAMILIES = ("amazon_reviews", "heart_disease", "sentence_sentiment", "wine_quality")
MIXES = ("full", "half", "dominant")


class Domain(NamedTuple):
    features: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...]
    image_paths: np.ndarray | None = None  # of the images that `features` encode

    def select_rows(self, rows: np.ndarray) -> "Domain":
        image_paths = None if self.image_paths is None else self.image_paths[rows]
        return Domain(self.features[rows], self.labels[rows], self.classes, image_paths)

    def apply_label_shift(self, mix: str, seed: int) -> "Domain":
        """Keep all rows, half of the classes, or a tenth of the classes (at least one) as up to 70% of the rows."""
        if mix == "full":
            return self
        random, class_count = np.random.default_rng(seed), len(self.classes)
        selected_count = class_count // 2 if mix == "half" else max(class_count // 10, 1)
        mask = np.isin(self.labels, random.permutation(class_count)[:selected_count])
        if mix == "dominant":
            mask[random.permutation(np.flatnonzero(~mask))[: round(mask.sum() * 3 / 7)]] = True
        return self.select_rows(mask)

    def save_features(self, path: Path) -> Path:
        """Write an .npz file, which has no labels if `classes` is empty."""
        labels: dict[str, Any] = {"labels": np.array(self.classes)[self.labels]} if self.classes else {}
        np.savez(path, features=self.features, **labels)
        return path

    def save_samples(self, path_stem: Path) -> Path:
        """Write the input that a user has: a manifest of the images, or else the features."""
        if self.image_paths is None:
            return self.save_features(path_stem.with_suffix(".npz"))
        rows = (f"{path},{self.classes[label]}\n" for path, label in zip(self.image_paths, self.labels, strict=True))
        path_stem.with_suffix(".csv").write_text("path,label\n" + "".join(rows))
        return path_stem.with_suffix(".csv")


class Case(NamedTuple):
    split: str
    family: str
    source: str
    target: str
    mix: str

    def get_directory(self, root: Path) -> Path:
        return root.absolute() / "-".join(self)

    def load_domains(self, data_root: Path, encoder: str) -> tuple[Domain, Domain]:
        """Return the source and the shifted target. The pair's index in `PAIRS` seeds the label shift."""
        source, target = (load_domain(data_root, self.family, name, encoder) for name in (self.source, self.target))
        seed = PAIRS[self.split][self.family].split().index(f"{self.source}>{self.target}")
        return source, target.apply_label_shift(self.mix, seed)


def iterate_cases() -> Iterator[Case]:
    for split, families in PAIRS.items():
        for family, pairs in families.items():
            # Half of two classes is no classification task.
            mixes = [mix for mix in MIXES if not (family in BINARY_FAMILIES and mix == "half")]
            yield from (Case(split, family, *pair.split(">"), mix) for pair in pairs.split() for mix in mixes)  # type: ignore[call-arg]


@functools.cache
def load_domain(data_root: Path, family: str, name: str, encoder: str) -> Domain:
    """Read office31/NAME/images, pacs/NAME, shifts/FAMILY/NAME or shifts/FAMILY/NAME.npz, and encode any images."""
    directories = {"office31": data_root / family / name / "images", "pacs": data_root / family / name}
    path = directories.get(family, data_root / "shifts" / family / name).absolute()
    if not path.is_dir():
        with np.load(path.with_suffix(".npz")) as archive:
            classes, labels = np.unique(archive["labels"], return_inverse=True)
            return Domain(archive["features"], labels, tuple(map(str, classes)))
    images = open_task(path, path, None, data_root).source
    features = encoders.encode_dataset(_open_encoder(encoder), images, choose_device("auto"))
    image_paths = np.array([images.get_path(index) for index in range(len(images))])
    return Domain(features, np.asarray(images.labels), images.classes or (), image_paths)


@functools.cache
def _open_encoder(name: str) -> encoders.Encoder:
    encoder = model.open_encoder(name, (encoders.DEFAULT_IMAGE_SIZE, encoders.DEFAULT_IMAGE_SIZE))
    encoder.embed_class_names = functools.cache(encoder.embed_class_names)  # type: ignore[method-assign]
    return encoder


@contextlib.contextmanager
def reuse_encoders() -> Iterator[None]:
    """Make runs share one instance of each encoder, and skip writing its weights. No prediction changes."""

    def get_stored_encoder(_directory: Path, checkpoint: Any) -> encoders.Encoder:
        return _open_encoder(checkpoint["config"]["encoder"])

    with (
        mock.patch.object(encoders, "open_encoder", lambda name, *_: _open_encoder(name)),
        mock.patch.object(run_encoder, "store_run_encoder"),
        mock.patch.object(run_encoder, "load_run_encoder", get_stored_encoder),
        mock.patch.object(run_encoder, "restore_run_encoder", get_stored_encoder),
    ):
        yield

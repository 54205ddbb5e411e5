"""The defaults for photos and for the DADA paper's tasks."""

import numpy as np
import pytest

from fastda.config import recipes
from fastda.config.schema import flatten_settings
from fastda.methods import get_method_class
from fastda.pipelines.datasets.base import DomainDataset
from fastda.pipelines.task import Task


def resolve_defaults(method, source="user_source", target="user_target", count=1000, image_side=300, **explicit):
    pixels = np.broadcast_to(np.zeros(1, np.uint8), (count, image_side, image_side, 3))
    images = DomainDataset(source, pixels, np.arange(count) % 2, ("a", "b"))
    task, explicit = (
        Task(images, images, None, ("a", "b")),
        {"method": method, "source": source, "target": target} | explicit,
    )
    return flatten_settings(*recipes.apply_recipes(explicit, get_method_class(method), task))


@pytest.mark.parametrize(
    ("source", "target", "dsc", "svat", "te"),
    [
        ("amazon", "webcam", 1, 1, 0.1),
        ("dslr", "webcam", 1, 1, 0.1),
        ("webcam", "dslr", 1, 1, 0.1),
        ("amazon", "dslr", 1, 1, 0.1),
        ("dslr", "amazon", 0.5, 0, 1),
        ("webcam", "amazon", 1, 1, 1),
    ],
)
def test_dada_defaults_match_paper_table_3(source, target, dsc, svat, te):
    actual = resolve_defaults("dada", f"office31:{source}", f"office31:{target}")
    weights = {name.removeprefix("lambda_"): value for name, value in actual.items() if name.startswith("lambda_")}
    assert weights == {"b": 0, "dsc": dsc, "dtc": 1, "d": 1, "svat": svat, "tvat": 1, "te": te, "dsa": 0.1, "dta": 0.1}
    assert (actual["model"], actual["image_size"], actual["vat_radius"]) == ("resnet50.tv_in1k", 224, 0.5)


def test_photo_defaults_scale_steps_with_dataset_size():
    small_dataset, large_dataset = (
        resolve_defaults("coda_bn", count=count, model="resnet50.tv_in1k") for count in (1600, 16_000)
    )
    assert (small_dataset["model"], small_dataset["augment"], small_dataset["instance_norm"]) == (
        "resnet50.tv_in1k",
        True,
        False,
    )
    assert (small_dataset["steps"], large_dataset["steps"]) == (2000, 20_000)
    assert resolve_defaults("coda_bn", device="cpu") | {"device": "cuda"} == resolve_defaults("coda_bn", device="cuda")


def test_augmentation_is_disabled_for_digits():
    assert not resolve_defaults("dada", "usps", "mnist", image_side=16, model="resnet18.a1_in1k")["augment"]


def test_vada_lambda_d_default_does_not_apply_to_dada():
    actual = {
        method: resolve_defaults(method, "cifar9", "stl9", image_side=32)["lambda_d"] for method in ("vada", "dada")
    }
    assert actual == {"vada": 0, "dada": 1}


@pytest.mark.parametrize(
    ("has_shapes", "shape", "explicit", "expected"),
    [
        (False, (40, 16, 16), {}, "mlp"),
        (True, (40, 16, 16), {}, "small"),
        (False, (40, 8, 8), {}, "small"),
        (False, (5000, 16, 16), {}, "small"),
        (False, (40, 16, 16), {"width": 8}, "small"),
        (False, (40, 16, 16), {"method": "fixmatch"}, "fast"),
    ],
)
def test_few_small_images_get_encoders_unless_shape_separates_classes(has_shapes, shape, explicit, expected):
    pixels, labels = np.random.default_rng(0).integers(50, size=(*shape, 3), dtype=np.uint8), np.arange(shape[0]) % 2
    if has_shapes:
        pixels[labels == 0, 8:] += 200
        pixels[labels == 1, :, 8:] += 200
    images, explicit = DomainDataset("user_data", pixels, labels, ("a", "b")), {"method": "coda_bn"} | explicit
    config, _ = recipes.apply_recipes(explicit, get_method_class(explicit["method"]), Task(images, images, None, "ab"))
    assert (config.model, bool(config.encoder)) == (expected, expected == "mlp")

"""Times the default encoders on a CPU against bench/baselines/photos.py, eager and under torch.compile.

Each variant is timed from file names and a warmed-up model to features, in interleaved rounds. fastda's cache starts
empty, so its time includes validating every file and storing the features. The 12-megapixel photos are mosaics of those
in DIRECTORY.
"""

import functools
import itertools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import pillow_heif
import torch
from PIL import Image

from bench.baselines.photos import IMAGE_SIZE, PlainEncoder, encode_photos
from bench.record import RESULTS, record_results
from bench.speed.timing import measure_seconds, use_empty_cache
from fastda.encoders import DEFAULT_ENCODER, Encoder, encode_dataset, get_precision, open_encoder
from fastda.engine.device import configure_device
from fastda.engine.precision import choose_dtype
from fastda.pipelines.datasets.base import DomainDataset, FileList
from fastda.pipelines.workers import count_cores

CPU = torch.device("cpu")
MOSAIC_SIZE, TILE_SIZE = (4032, 3024), 504
LARGE_PHOTO_COUNTS = {"JPEG": 16, "HEIF": 8}
Variant = Callable[[list[Path]], object]


def write_large_photos(tiles: list[Path], directory: Path, image_format: str) -> list[Path]:
    """Write copies of one mosaic of `tiles`. The cache is read before any is encoded, so each is encoded."""
    pillow_heif.register_heif_opener()
    mosaic = Image.new("RGB", MOSAIC_SIZE)
    corners = itertools.product(*(range(0, length, TILE_SIZE) for length in MOSAIC_SIZE))
    for (left, top), path in zip(corners, itertools.cycle(tiles)):
        mosaic.paste(Image.open(path).resize((TILE_SIZE, TILE_SIZE)), (left, top))
    paths = [directory / f"{index}.{image_format.lower()}" for index in range(LARGE_PHOTO_COUNTS[image_format])]
    options = {"quality": 50, "enc_params": {"preset": "ultrafast"}} if image_format == "HEIF" else {"quality": 92}
    mosaic.save(paths[0], image_format, **options)
    for path in paths[1:]:
        path.hardlink_to(paths[0])
    return paths


def encode_cold(encoder: Encoder, paths: list[Path]) -> None:
    with use_empty_cache():
        encode_dataset(encoder, DomainDataset("photos", FileList.pack("", map(str, paths))), CPU, quiet=True)


def create_variants(paths: list[Path], compiling: bool) -> tuple[dict[str, Variant], dict[str, float]]:
    """Return the variants, and the seconds of each one's first call. The baselines get their fastest batch size."""
    plain = PlainEncoder(choose_dtype(True, CPU)[0])
    encode_photos(plain, paths[:1], 1, 0)
    batch_size = min((4, 8, 16), key=lambda size: measure_seconds(encode_photos, plain, paths[:16], size, 0))
    encode_plain = functools.partial(
        functools.partial, encode_photos, batch_size=batch_size, worker_count=count_cores()
    )
    variants: dict[str, Variant] = {
        "fastda": functools.partial(encode_cold, open_encoder(DEFAULT_ENCODER, (IMAGE_SIZE, IMAGE_SIZE))),
        "eager": encode_plain(plain),
    }
    if compiling:
        torch._inductor.config.freezing = True
        variants["compiled"] = encode_plain(torch.compile(plain, dynamic=False))
    return variants, {name: measure_seconds(variant, paths[:batch_size]) for name, variant in variants.items()}


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, path_type=Path))
@click.option("--images", "image_count", default=160, type=click.IntRange(16), help="Rounded down to a multiple of 16.")
@click.option("--rounds", default=3, type=click.IntRange(1))
@click.option("--compile/--no-compile", "compiling", default=True, help="Time torch.compile too.")
@click.option("--out", default=RESULTS / "encoding_cpu.json", type=click.Path(path_type=Path))
def main(directory: Path, image_count: int, rounds: int, compiling: bool, out: Path) -> None:
    paths = sorted(path for path in directory.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if len(paths) < (image_count := image_count // 16 * 16):
        raise click.UsageError(f"{directory} has {len(paths)} JPEG or PNG images; expected at least {image_count}")
    paths = paths[:: len(paths) // image_count][:image_count]
    with configure_device(CPU), tempfile.TemporaryDirectory() as name:
        variants, first_call_seconds = create_variants(paths, compiling)
        results: dict[str, Any] = {
            "setup": {"precision": get_precision(CPU)},
            "first_call_seconds": first_call_seconds,
            "seconds": {},
        }
        cases = {"1 photo": (paths[:1], 3 * rounds), f"{image_count} photos": (paths, rounds)}
        for image_format, count in LARGE_PHOTO_COUNTS.items():
            cases[f"{count} {image_format} photos of 12 MP"] = write_large_photos(paths, Path(name), image_format), 1
        for case, (case_paths, round_count) in cases.items():
            # torch.compile would compile again for a smaller batch.
            selected = {key: variant for key, variant in variants.items() if key != "compiled" or len(case_paths) >= 16}
            timings = [[measure_seconds(f, case_paths) for f in selected.values()] for _ in range(round_count)]
            results["seconds"][case] = dict(
                zip(selected, map(statistics.median, zip(*timings, strict=True)), strict=True)
            )
            print(case, timings, flush=True)
            record_results(out, CPU, results)


if __name__ == "__main__":
    main()

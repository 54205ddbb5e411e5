"""`fastda encode`."""

from pathlib import Path
from typing import Any

import click

import fastda
from fastda.cli.options import FILE_PATH, data_root_option, device_option, drop_unset, skip_bad_images_option


@click.command()
@click.argument("data")
@click.option("--out", metavar="FILE.npz", required=True, type=FILE_PATH)
@click.option("--encoder", metavar="NAME", help="Frozen timm or open_clip networks, joined by +.  [DINOv2-S and CLIP]")
@click.option("--weights", metavar="FILE", help="Local weights for each network, joined by +.")
@click.option("--image-size", metavar="N", type=int, help="The side that images are resized to.  [224]")
@click.option("--loader", metavar="NAME", help="torch disables DALI.  [auto]")
@data_root_option
@device_option
@skip_bad_images_option
def encode(data: str, out: Path, **flags: Any) -> None:
    """Write the encoder's vector of each image in DATA, with its path and any label."""
    features = fastda.encode(data, out=out, **drop_unset(flags))
    click.echo(f"Wrote {len(features):,} vectors of {features.shape[1]:,} values to {out}")

"""`fastda train` and `fastda refine`."""

import ast
from pathlib import Path
from typing import Any

import click

import fastda
from fastda.cli.options import (
    data_root_option,
    device_option,
    drop_unset,
    labelled_target_option,
    minutes_option,
    output_directory_option,
    overrides_option,
    steps_option,
)


def _read_method_names() -> list[str]:
    """Parse the keys of `fastda.methods.METHODS` from its source, so that `--help` does not import PyTorch."""
    module = ast.parse((Path(__file__).parents[1] / "methods" / "__init__.py").read_bytes())
    (registry,) = (node for node in ast.walk(module) if isinstance(node, ast.Dict))
    return [ast.literal_eval(key) for key in registry.keys if key]


@click.command()
@click.option(
    "--method", metavar="NAME", help=f"{', '.join(_read_method_names())}  [coda_bn]. For dirt_t, see `refine`."
)
@click.option("--amp/--no-amp", default=None, help="Mixed precision: bf16, or fp16 on a GPU without it.")
@click.option("--source", metavar="DATA", multiple=True, help="Labelled images; may be repeated.")
@click.option(
    "--target", metavar="DATA", help="Images to adapt to. Their labels, if any, are used only for evaluation."
)
@click.option("--target-test", metavar="DATA", help="Labelled target images to score on.")
@labelled_target_option
@data_root_option
@click.option(
    "--encoder", metavar="NAME", help="Frozen timm or open_clip networks.  [DINOv2-S and CLIP, for your own photos]"
)
@click.option("--model", metavar="NAME", help="The network that trains: small, large, mlp or a timm name.")
@click.option("--width", metavar="N", help="Channels in the first block of small or large.")
@click.option("--image-size", metavar="N", help="The longer side that images are resized to.")
@click.option("--batch-size", metavar="N", help="Images per domain and step.")
@steps_option
@minutes_option
@click.option("--seed", metavar="N", help="Seed of all random numbers.  [0]")
@device_option
@click.option("--loader", metavar="NAME", help="auto, resident, dali or torch.")
@click.option("--config", metavar="FILE.toml", help="Settings, such as a run's config.toml. Flags override it.")
@overrides_option
@output_directory_option
@click.option("--resume", metavar="RUN", help="Resume a run; a larger --steps extends it.")
def train(overrides: dict[str, str], **flags: Any) -> None:
    """Train a classifier for the target domain.

    DATA is a name (mnist, svhn, usps, mnist_m, office31:amazon, ...), a directory, a manifest file, an .npz,
    or a CSV or Parquet table.
    Without DATA, a small embedded pair serves as a demonstration. Defaults depend on the method and the data.
    """
    fastda.train(**_merge_overrides(flags, overrides))


@click.command()
@click.argument("run")
@click.option("--target", metavar="DATA", help="A new target to adapt to. The source is not needed.")
@click.option("--labels", metavar="FILE.csv", help="Labelled target samples to train on, such as those of `sample`.")
@click.option("--sample-seed", metavar="N", type=int, help="With --labels: the seed that `sample` was given.  [0]")
@click.option("--target-test", metavar="DATA", help="Labelled target images to score on.")
@labelled_target_option
@steps_option
@minutes_option
@device_option
@data_root_option
@overrides_option
@output_directory_option
def refine(run: str, overrides: dict[str, str], **flags: Any) -> None:
    """Refine a trained run with DIRT-T, and with any target labels, into a new run."""
    fastda.refine(run, **_merge_overrides(flags, overrides))


def _merge_overrides(flags: dict[str, Any], overrides: dict[str, str]) -> dict[str, Any]:
    if reserved := overrides.keys() & {"callback", "quiet", "run", "sample_seed"}:
        raise click.BadParameter(f"{reserved.pop()} is not a setting", param_hint="--set")
    return drop_unset(flags) | overrides

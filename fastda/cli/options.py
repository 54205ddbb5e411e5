"""Options that several commands share."""

from pathlib import Path
from typing import Any

import click

from fastda.storage.paths import expand_path


class _ExpandedPath(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(expand_path(value), param, ctx)


FILE_PATH = _ExpandedPath(dir_okay=False, path_type=Path)


def drop_unset(flags: dict[str, Any]) -> dict[str, Any]:
    """Return `flags` without the options that were not passed."""
    return {name: value for name, value in flags.items() if value not in (None, ())}


def _parse_overrides(_context: click.Context, _option: click.Parameter, items: tuple[str, ...]) -> dict[str, str]:
    for item in items:
        if "=" not in item:
            raise click.BadParameter(f"{item!r} is not KEY=VALUE")
    return {key: value.strip() for key, _, value in (item.partition("=") for item in items)}


steps_option = click.option("--steps", metavar="N", help="Number of training steps.")
minutes_option = click.option("--minutes", metavar="N", help="Time budget of the run, instead of --steps.")
labelled_target_option = click.option("--labelled-target", metavar="DATA", help="Labelled target images to train on.")
device_option = click.option("--device", metavar="D", help="auto, cpu, cuda or cuda:N.")
data_root_option = click.option("--data-root", metavar="DIR", help="Directory of the named datasets.  [data]")
output_directory_option = click.option("--out", metavar="RUN", help="New run directory.  [runs/METHOD-SOURCE-TARGET]")
loader_option = click.option("--loader", metavar="NAME", help="torch disables DALI.  [auto, or the run's torch]")
skip_bad_images_option = click.option("--skip-bad-images", is_flag=True, help="Skip unreadable files, and list them.")
overrides_option = click.option(
    "--set", "overrides", metavar="KEY=VALUE", multiple=True, callback=_parse_overrides, help="Any setting; repeatable."
)

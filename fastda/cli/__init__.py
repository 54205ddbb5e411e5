"""The command line: a thin layer on the Python interface. Commands import PyTorch only once they run."""

import collections
import io
import logging
import os
import shlex
import sys

import click

from fastda.cli.artifacts import export, report
from fastda.cli.compare import compare
from fastda.cli.doctor import doctor
from fastda.cli.encode import encode
from fastda.cli.inference import evaluate, predict
from fastda.cli.sample import sample
from fastda.cli.sweep import sweep
from fastda.cli.train import refine, train
from fastda.errors import Interrupted, UserError
from fastda.version import __version__


class StrictGroup(click.Group):
    """Rejects a repeated single-valued option, of which click would silently keep the last value."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, command_args = super().resolve_command(ctx, args)
        if command:
            *_, parsed_options = command.make_parser(click.Context(command, ctx, name)).parse_args(list(command_args))
            for option, count in collections.Counter(parsed_options).items():
                if count > 1 and not option.multiple and not getattr(option, "is_flag", False):
                    raise click.UsageError(f"{option.opts[0]} is given {count} times, and takes one value")
        return name, command, command_args


@click.group(
    cls=StrictGroup,
    commands=[train, refine, sample, evaluate, predict, encode, export, report, compare, sweep, doctor],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="fastda")
def cli() -> None:
    """Unsupervised domain adaptation: labelled source images and unlabelled target images in, a classifier out."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # file names may contain invalid Unicode
    handler = logging.StreamHandler()
    handler.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    logging.getLogger("fastda").addHandler(handler)
    logging.getLogger("fastda").setLevel(logging.INFO)
    try:
        cli.main(prog_name="fastda", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _exit_with_error(error.format_message(), error.exit_code)
    except (UserError, OSError) as error:
        _exit_with_error(str(error), 1)
    except click.Abort as error:  # click wraps KeyboardInterrupt in Abort
        if not isinstance(interruption := error.__cause__, Interrupted):
            sys.exit(130)
        if interruption.path:
            resume_command = f"fastda train --resume {shlex.quote(str(interruption.path))}"
            step = f"step {interruption.step:,}" + " of the source-only model" * interruption.is_baseline
            click.echo(f"Stopped after {step}, and saved. To resume: {resume_command}", err=True)
        sys.exit(128 + interruption.signal)


def _exit_with_error(message: str, exit_code: int) -> None:
    click.echo(f"Error: {message}", err=True)
    sys.exit(exit_code)

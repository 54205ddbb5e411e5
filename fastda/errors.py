"""Exception types, and helpers for error messages."""

import difflib
from collections.abc import Iterable
from pathlib import Path


class UserError(ValueError):
    """Invalid input. The command line prints the message, without a traceback."""


class DataLoaderError(UserError):
    """Loading a batch failed. The preceding steps are complete, so a checkpoint can be saved."""


def create_unknown_name_error(category: str, name: str, valid_names: Iterable[str]) -> UserError:
    """Return the error for a `name` that is not in `valid_names`. Its message suggests the closest match."""
    names = sorted(valid_names)
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0)[0]
    listing = f" Valid: {', '.join(names)}." if len(names) <= 16 else ""
    return UserError(f"unknown {category} {name!r}; did you mean {nearest!r}?{listing}")


def get_first_line(error: BaseException) -> str:
    """Return the first non-blank line of the message of `error`, or its class name if the message is empty.

    A line that ends with a colon is joined with the next one. The result is truncated to 200 characters.
    """
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return " ".join(lines[: 2 if lines[0].endswith(":") else 1])[:200]


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after its checkpoint was written. `path` is None on all ranks but the first."""

    def __init__(self, step: int, signal: int, path: Path | None, is_baseline: bool = False) -> None:
        super().__init__(step, signal, path, is_baseline)
        self.step, self.signal, self.path = step, signal, path
        self.is_baseline = is_baseline  # `step` counts the steps of the source-only model

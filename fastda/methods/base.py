"""The interface between a method, which defines the losses, and the engine, which executes them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import Tensor, nn

from fastda.models.architecture import Architecture
from fastda.models.ensemble import Ensemble
from fastda.pipelines.loaders.data_loader import Batch


@dataclass(frozen=True)
class Term:
    """A loss term, which contributes `weight * count * value`.

    Terms with the same `name` are logged as their mean. A term with `weight` 0 is logged but not optimised.
    """

    name: str
    value: Tensor  # a scalar
    weight: float = 1.0
    count: int = 1  # number of hypotheses that `value` averages over


# Maps a parameter group, or a tuple of groups, to its loss terms. All gradients are computed before any update.
Update = Mapping[Any, Sequence[Term]]


class Runner(Protocol):
    """The engine's services to a method during a step."""

    @property
    def progress(self) -> Tensor:
        """The completed fraction of the run, in [0, 1], for schedules."""

    def map[Item, Output](
        self, work: Callable[[Item], Output], items: Sequence[Item], *, aside: bool = False
    ) -> list[Output]:
        """Apply `work` to `items`, possibly concurrently. With `aside`, the results may only be used as loss terms."""


class Phase(NamedTuple):
    """A part of a run with its own step function.

    Attributes:
        share: The fraction of the run's steps.
        step: The step function. Each update is applied before the generator resumes.
        rate: The learning-rate multiplier.
    """

    share: float
    step: Callable[[Batch, Runner], Iterator[Update]]
    rate: float = 1.0


class Method(nn.Module):
    """Base class of all methods. `network` holds the hypotheses; the first one is used for prediction."""

    @dataclass(frozen=True)
    class Settings:
        """Method-specific settings, in addition to those of `Config`."""

    uses_source: ClassVar[bool] = True  # a batch contains only the domains that the method uses
    uses_target: ClassVar[bool] = True
    network: Ensemble

    @classmethod
    def check(cls, architecture: Architecture) -> None:
        """Raise a UserError if the method does not support this model or input. Called before training."""

    def __init__(self, settings: Any, architecture: Architecture) -> None:
        super().__init__()
        self.settings = settings

    def groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        """Return the parameter groups, keyed by the names that updates use. Each has a separate optimiser."""
        return {"all": self.parameters()}

    def phases(self) -> list[Phase]:
        """Return the run's consecutive phases. Each is captured as a separate CUDA graph."""
        return [Phase(1.0, self.step)]

    def take_baseline(self, weights: Mapping[str, Tensor], target: Callable[[], Tensor]) -> None:
        """Receive the source-only model's `state_dict` before the first step. `target()` returns a batch of images."""

    def step(self, batch: Batch, run: Runner) -> Iterator[Update]:
        """Yield the step's updates. Each maps a parameter group, or a tuple of groups, to the terms that it minimises.

        All gradients of an update are computed before any weight changes.
        """
        raise NotImplementedError

    def before_step(self, step: int, averaged: Callable[[], AbstractContextManager[None]]) -> None:
        """Hook between steps; may modify tensors in place. Within `averaged()`, parameters hold the EMA weights."""

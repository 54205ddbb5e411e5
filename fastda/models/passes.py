"""The context of the current forward pass of a training step.

The pass is a context variable, not an argument, so that fastda's layers also work inside third-party modules. Outside a
training step no pass is active, and every layer behaves as a standard PyTorch module.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from fastda.kernels.random import Draw

SOURCE, TARGET, BOTH = range(1), range(1, 2), range(2)  # domain index ranges, in batch order
# pass ids, which select random streams; id 0 samples the batch
CLEAN, POWER_ITERATION, ADVERSARIAL, MIXUP = range(1, 5)


@dataclass
class Tape:
    """Per-step record of the parameters that were read and the batch statistics that were computed."""

    state: Tensor  # int64 [3]: seed, step, rank
    dtype: torch.dtype
    low_precision_copies: Mapping[Tensor, Tensor]  # parameter -> its copy in `dtype`, updated by the optimiser
    leaves: dict[Tensor, list[Tensor]] = field(default_factory=dict)  # parameter -> one autograd leaf per use
    statistics: dict[Tensor, Tensor] = field(default_factory=dict)  # running-statistics buffer -> batch statistic
    predictions: list[Tensor] | None = None  # unless None, collects the predicted classes [D, B] of each clean pass
    # Unless None, the labelled rows give the running statistics of every layer that they pass, which this collects.
    labelled_layers: set[nn.Module] | None = None


@dataclass
class SavedBackward:
    """Backward functions from a layer's output to the images, which VAT reuses instead of rerunning the layers."""

    images: Tensor | None = None
    pullbacks: list[Callable[[Tensor, range], Tensor]] = field(default_factory=list)

    def backpropagate(self, grad: Tensor, groups: range) -> Tensor:
        """Map `grad`, the output gradient of the rows in `groups`, to the gradient of their input images."""
        for pullback in reversed(self.pullbacks):
            grad = pullback(grad, groups)
        return grad


class Pass(NamedTuple):
    """One forward pass over a batch of equally sized groups, one group per hypothesis and domain."""

    tape: Tape
    pass_id: int = CLEAN
    hypotheses: range = range(1)
    domains: range = BOTH
    statistics_domain: range | None = None  # the domain whose batch statistics update the running statistics
    frozen: bool = False  # if true, parameters receive no gradient
    saved_backward: SavedBackward | None = None
    peers: Mapping[nn.Module, Sequence[nn.Module]] = MappingProxyType({})  # layer -> its instance per hypothesis

    @property
    def group_count(self) -> int:
        return len(self.hypotheses) * len(self.domains)

    def get_random_stream(self, layer: int) -> Draw:
        return Draw(self.tape.state, 256 * self.pass_id + layer, self.hypotheses, self.domains)

    def select_statistics_domain(self, layer: nn.Module) -> range | None:
        """Return the domain whose batch statistics in this pass update the running statistics of `layer`, if any."""
        if (labelled_layers := self.tape.labelled_layers) is None:
            return self.statistics_domain
        if self.pass_id == CLEAN and SOURCE.start in self.domains and not self.frozen:
            labelled_layers.add(layer)
            return SOURCE
        return None if layer in labelled_layers else self.statistics_domain

    def get_layer_instances[Layer: nn.Module](self, layer: Layer) -> list[Layer]:
        """Return the instance of `layer` in each hypothesis of this pass, or `[layer]` if they share it."""
        stacked = len(self.hypotheses) > 1 and layer in self.peers
        return [cast(Layer, self.peers[layer][h]) for h in self.hypotheses] if stacked else [layer]

    def read_weight(self, parameter: Tensor, *, low_precision: bool = False) -> Tensor:
        """Return `parameter` for one use: in fp32, or with `low_precision` in the step's dtype.

        Each use is a separate autograd leaf. Autograd then accumulates no gradients, which would cost one kernel launch
        per parameter and use and would synchronise the streams; the optimiser sums them in a few launches.
        """
        leaf = parameter.detach()
        if low_precision and leaf.dtype != self.tape.dtype:
            leaf = self.tape.low_precision_copies.get(parameter, parameter).detach().to(self.tape.dtype)
        if parameter.requires_grad and not self.frozen:
            self.tape.leaves.setdefault(parameter, []).append(leaf.requires_grad_())
        return leaf

    def autocast(self) -> torch.autocast:
        """Autocast third-party layers to the step's dtype, without the weight cache, which would outlive a capture."""
        dtype = None if self.tape.dtype in (torch.float32, torch.float64) else self.tape.dtype
        return torch.autocast(self.tape.state.device.type, dtype, enabled=dtype is not None, cache_enabled=False)


_active_pass: ContextVar[Pass | None] = ContextVar("pass", default=None)


def get_additional_pass_ids(count: int) -> range:
    """Return `count` pass ids after the predefined ones, e.g. for the later updates of a step."""
    return range(MIXUP + 1, MIXUP + 1 + count)


def get_current_pass() -> Pass:
    context = _active_pass.get()
    assert context is not None, "get_current_pass() was called outside a training step"
    return context


def report_predictions(logits: Tensor) -> None:
    """Record `logits` [2, B, K] for class prior estimation, in a method that runs no clean pass."""
    if (predictions := get_current_pass().tape.predictions) is not None:
        predictions.append(logits.argmax(-1))


def get_training_pass(layer: nn.Module) -> Pass | None:
    """Return the active pass, or None if `layer` is in evaluation mode or no training step is running."""
    return _active_pass.get() if layer.training else None


@contextlib.contextmanager
def activate_pass(context: Pass) -> Iterator[Pass]:
    token = _active_pass.set(context)
    try:
        yield context
    finally:
        _active_pass.reset(token)


def forward_pass(pass_id: int, **changes: Any) -> contextlib.AbstractContextManager[Pass]:
    """Activate the pass `pass_id` of the current step. `changes` override fields of the enclosing `Pass`."""
    return activate_pass(get_current_pass()._replace(pass_id=pass_id, **changes))

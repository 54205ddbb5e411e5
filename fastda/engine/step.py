"""The training step of any method: sample a batch, run forward and backward, and apply the update if it is finite."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fastda.config.schema import Config
from fastda.engine.distributed import SINGLE_PROCESS, DistributedContext
from fastda.engine.flat import create_counter
from fastda.engine.graph import capture_step
from fastda.engine.host_state import HostState
from fastda.engine.mode import ExecutionMode
from fastda.engine.optimizers import Optimizer, build_optimizers
from fastda.engine.precision import LossScale
from fastda.engine.running_statistics import RunningStatistics
from fastda.engine.schedule import compute_lr_multiplier, compute_progress
from fastda.engine.streams import SequentialMapper, StreamMapper
from fastda.kernels import backend, conv
from fastda.methods.base import Method, Term, Update
from fastda.models.passes import Pass, Tape, activate_pass
from fastda.pipelines.loaders.batches import Batch
from fastda.pipelines.loaders.data_loader import DeviceDataLoader


class LoggedTerms(NamedTuple):
    names: list[str]
    counts: list[int]
    values: Tensor


class PriorEstimator(Protocol):
    """Estimates the target's class prior during training, and resamples the source rows of each batch to match it."""

    running_prior: Tensor  # [K]: all of its mutable state
    # Whether one class dominates the initial estimate. The labelled rows then give the running statistics: those of the
    # target rows would spread that class over the others wherever the estimate is too low.
    uses_labelled_statistics: bool

    def resample_batch(self, batch: Batch, state: Tensor, progress: Tensor, /) -> Batch: ...

    def step(self, predictions: Tensor, labels: Tensor, is_finite: Tensor, context: DistributedContext, /) -> None: ...

    def get_prior(self) -> Tensor: ...


class Engine:
    """Executes training steps, eagerly until `activate_mode` captures a graph.

    Construct it with `fastda.engine.self_test.engine.create_engine`, which adds the self-test and the graph on a GPU.

    Args:
        method: The method to train, already on its device.
        loader: The source of batches.
        config: The run's settings.
        dtype: The dtype of activations, and of the weights that the forward pass reads.
        schedule_length: The number of steps that schedules and phases span. They are constant afterwards.
        distributed: The ranks over which gradients and statistics are averaged.
        prior_estimator: Resamples the source batch, if the run estimates the target's class prior.
    """

    def __init__(
        self, method: Method, loader: DeviceDataLoader, config: Config, dtype: torch.dtype, schedule_length: int,
        distributed: DistributedContext = SINGLE_PROCESS, prior_estimator: PriorEstimator | None = None,
    ) -> None:  # fmt: skip
        self.method, self.loader, self.config, self.dtype = method, loader, config, dtype
        self.schedule_length, self.distributed, self.prior_estimator = schedule_length, distributed, prior_estimator
        self.device = next(method.parameters()).device
        self.step_count = 0
        self.rng_state = torch.tensor([config.seed, 0, distributed.rank], device=self.device)  # seed, step, rank
        self.applied_step_count = create_counter(self.rng_state)  # steps in which all updates were finite
        self.last_applied_step = create_counter(self.rng_state)
        self.groups = build_optimizers(method, config, dtype)
        self.optimizers = [optimizer for group in self.groups.values() for optimizer in group]
        self.statistics = RunningStatistics(method, config.statistics_decay)
        self.loss_scale = LossScale(self.device) if dtype == torch.float16 else None
        self.logged_terms: list[LoggedTerms] = []

        self.mode = ExecutionMode(False, self.device.type == "cuda" and config.streams, config.conv, kernels=True)
        self._active_mode = self.mode  # differs from `mode` during trial steps
        self._mapper = StreamMapper(self.device) if self.mode.streams else SequentialMapper()
        self._low_precision_views = {
            parameter: view
            for o in self.optimizers
            if o.low_precision_weights is not None
            for parameter, view in zip(o.flat.tensors, o.flat.get_views(o.low_precision_weights), strict=True)
        }
        self._term_weights: dict[tuple[float, ...], Tensor] = {}
        self._phases = method.phases()
        self._phase_ends = [round(schedule_length * end) for end in accumulate(p.share for p in self._phases[:-1])]
        self._replay: Callable[[], None] | None = None
        self._captured_state: HostState | None = None  # keeps alive the lazily created tensors that the graph reads

    @property
    def progress(self) -> Tensor:
        return compute_progress(self.rng_state[1], self.schedule_length)

    @property
    def phase(self) -> int:
        return sum(end <= self.step_count for end in self._phase_ends)

    @property
    def uses_graph(self) -> bool:
        return self.mode.graph

    @property
    def needs_self_test(self) -> bool:
        """Whether the next step includes a self-test and a capture, so that it must be excluded from timings."""
        return False

    def step(self) -> None:
        """Load the next batch and train on it."""
        self.method.before_step(self.step_count, self.use_ema_weights)
        self.loader.advance()
        self._select_mode()
        if not self.uses_graph and len(self._term_weights) > 1000:  # a scheduled term weight adds one entry per step
            self._term_weights.clear()
        self.execute_step(self.step_count)
        self.step_count += 1

    def _select_mode(self) -> None:
        """Hook in which a subclass may change the mode, after the batch is loaded and before the step executes."""

    def get_available_mode(self) -> ExecutionMode:
        """Return `mode`, with the Triton kernels disabled if they cannot run on this device."""
        has_kernels = self.mode.kernels and backend.uses_triton(self.statistics.staged)
        return self.mode if has_kernels else self.mode._replace(conv="cudnn", kernels=False)

    def get_execution_report(self) -> dict[str, Any]:
        """Return the `execution` entry of the run summary. All values are JSON-serialisable."""
        mode = self.get_available_mode()
        return {
            "graph": mode.graph,
            "streams": mode.streams,
            "kernels": "triton" if mode.kernels else "torch",
            "conv": mode.conv,
            "checked_against": None,
            "stepped_down": [],
        }

    def close(self) -> None:
        """Release the graph. NCCL cannot shut down while a graph references its collectives."""
        self._replay = self._captured_state = None

    def activate_mode(self, mode: ExecutionMode) -> None:
        """Execute subsequent steps in `mode`, capturing a graph if `mode.graph` is set."""
        if mode == self._active_mode and mode.graph == (self._replay is not None):
            return
        if self._replay and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # queued replays still use the graph's memory
        self._replay = self._captured_state = None
        self._active_mode, self._mapper = mode, StreamMapper(self.device) if mode.streams else SequentialMapper()
        if mode.graph:
            self._replay = capture_step(self.compute_step, self.get_state_tensors())
            self._captured_state = HostState(self.method)

    def execute_step(self, step: int) -> None:
        """Seed PyTorch's generator for `step`, then replay the graph or compute the step eagerly."""
        # Third-party layers sample from PyTorch's generator, whose seed a graph replay also reads.
        on_gpu = self.device.type == "cuda"
        generator = torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator
        generator.manual_seed(hash((self.config.seed, step, self.distributed.rank)) % 2**63)
        (self._replay or self.compute_step)()

    def map[Item, Output](
        self, work: Callable[[Item], Output], items: Sequence[Item], *, aside: bool = False
    ) -> list[Output]:
        return self._mapper.map(work, items, aside=aside)

    @contextlib.contextmanager
    def select_kernels(self, mode: ExecutionMode) -> Iterator[None]:
        """Restrict operations to the kernels that `mode` enables."""
        with backend.force_reference(not mode.kernels), conv.select_mode(mode.conv):
            yield

    def compute_step(self) -> None:
        """Enqueue the step's device work. It never synchronises with the host, so it can be captured."""
        estimator = self.prior_estimator
        tape = Tape(self.rng_state, self.dtype, self._low_precision_views, predictions=[] if estimator else None)
        tape.labelled_layers = set() if estimator and estimator.uses_labelled_statistics else None
        self.logged_terms = []
        is_finite = None
        try:
            with activate_pass(Pass(tape)), self.select_kernels(self._active_mode), torch.enable_grad():
                batch = self.loader.draw(self.rng_state)
                if estimator:
                    batch = estimator.resample_batch(batch, self.rng_state, self.progress)
                for update in self._phases[self.phase].step(batch, self):
                    is_finite = self._apply_update(update, tape, is_finite)
        finally:
            self._mapper.end_step()
        assert is_finite is not None, "Method.step must yield at least one update"
        if estimator and tape.predictions:
            estimator.step(tape.predictions[0], batch.labels, is_finite, self.distributed)
        if self.loss_scale:
            self.loss_scale.update(is_finite)
        self.rng_state[1].add_(1)
        self.applied_step_count += is_finite
        torch.where(is_finite, self.rng_state[1], self.last_applied_step, out=self.last_applied_step)

    def _apply_update(self, update: Update, tape: Tape, previous_finite: Tensor | None) -> Tensor:
        """Apply `update` if it and the step's previous updates are finite, and return that condition."""
        optimizers: list[Optimizer] = []
        grads: dict[Tensor, list[Tensor]] = {}
        for i, (names, terms) in enumerate(update.items(), 1):
            selected = [o for name in ([names] if isinstance(names, str) else names) for o in self.groups[name]]
            grads |= self._compute_gradients(terms, selected, tape, retain_graph=i < len(update))
            optimizers += selected
        self._mapper.join()
        with torch.no_grad():
            for optimizer in optimizers:
                optimizer.accumulate_grads(grads)
            terms = [term for terms in update.values() for term in terms]
            values = torch.stack([term.value for term in terms]).to(self.statistics.staged.dtype)
            self.logged_terms.append(LoggedTerms([term.name for term in terms], [term.count for term in terms], values))
            results = [values, *(optimizer.grads for optimizer in optimizers)]
            if tape.statistics:
                self.statistics.stage(tape.statistics)
                results.append(self.statistics.staged)
            self.distributed.all_reduce_mean(results)
            # A norm is non-finite if any element is, or if a square would overflow Adam's second moment.
            # `_foreach_norm` would add a host-to-device copy to the graph.
            is_finite = torch.stack([torch.linalg.vector_norm(result) for result in results]).sum() < math.inf
            if previous_finite is not None:
                is_finite &= previous_finite
            phase = self._phases[self.phase]
            lr_multiplier = compute_lr_multiplier(self.config, self.rng_state[1], self.schedule_length, phase.rate)
            for optimizer in optimizers:
                optimizer.step(is_finite, self.loss_scale.value if self.loss_scale else None, lr_multiplier)
            if tape.statistics:
                self.statistics.step(is_finite)
                tape.statistics.clear()
        return is_finite

    def _compute_gradients(
        self, terms: Sequence[Term], optimizers: list[Optimizer], tape: Tape, retain_graph: bool
    ) -> dict[Tensor, list[Tensor]]:
        """Return each parameter's gradients, one per use. The term weights are passed as `grad_outputs`."""
        terms = [term for term in terms if term.weight and term.value.requires_grad]
        leaves = [(p, leaf) for o in optimizers for p in o.flat.tensors for leaf in (p, *tape.leaves.get(p, ()))]
        if not terms or not leaves:
            return {}
        weights = tuple(term.weight * term.count for term in terms)
        if weights not in self._term_weights:
            self._term_weights[weights] = torch.tensor(weights, dtype=leaves[0][0].dtype, device=self.device)
        scaled = self._term_weights[weights] * self.loss_scale.value if self.loss_scale else self._term_weights[weights]
        values, inputs = [term.value for term in terms], [leaf for _, leaf in leaves]
        leaf_grads = torch.autograd.grad(values, inputs, scaled.unbind(), retain_graph=retain_graph, allow_unused=True)
        grads = defaultdict(list)
        for (parameter, _), grad in zip(leaves, leaf_grads, strict=True):
            if grad is not None:
                grads[parameter].append(grad)
        return grads

    def get_losses(self) -> dict[str, float]:
        """Return the unweighted loss terms of the last step. Synchronises with the device."""
        totals: dict[str, float] = defaultdict(float)
        counts: dict[str, int] = defaultdict(int)
        for logged in self.logged_terms:
            for name, count, value in zip(logged.names, logged.counts, logged.values.tolist(), strict=True):
                totals[name] += count * value
                counts[name] += count
        return {name: total / counts[name] for name, total in totals.items()}

    def get_class_prior(self) -> Tensor | None:
        """Return the current estimate [K] of the target's class prior on the CPU, or None without an estimator."""
        return self.prior_estimator.get_prior().cpu() if self.prior_estimator else None

    def refresh_low_precision_weights(self) -> None:
        """Update the low-precision copies. Required after any write to the parameters outside a step."""
        for optimizer in self.optimizers:
            if optimizer.low_precision_weights is not None:
                optimizer.low_precision_weights.copy_(optimizer.weights)

    def get_counters(self) -> dict[str, Tensor]:
        """Return the counters, loss scale and class prior that a step mutates, by their checkpoint keys."""
        counters = {
            "step": self.rng_state[1],
            "commits": self.applied_step_count,
            "last_commit": self.last_applied_step,
            "statistics": self.statistics.update_count,
        }
        for name, group in self.groups.items():
            counters |= {f"{name}.{i}": optimizer.update_count for i, optimizer in enumerate(group)}
        if self.prior_estimator:
            counters["class_shares"] = self.prior_estimator.running_prior
        if self.loss_scale:
            counters |= {"loss_scale": self.loss_scale.value, "loss_streak": self.loss_scale.growth_tracker}
        return counters

    def get_state_tensors(self) -> list[Tensor]:
        """Return all tensors that a step mutates."""
        buffers = [(o.weights, o.ema_weights, o.low_precision_weights, *o.state.values()) for o in self.optimizers]
        allocated = [buffer for group in buffers for buffer in group if buffer is not None]
        return [*allocated, *self.get_counters().values(), *self.method.buffers()]

    @contextlib.contextmanager
    def use_ema_weights(self) -> Iterator[None]:
        """Temporarily put the network in evaluation mode and bind its parameters to the EMA weights."""
        training_flags = {module: module.training for module in self.method.network.modules()}
        for optimizer in self.optimizers:
            optimizer.flat.bind_to(optimizer.ema_weights)
        self.method.network.eval()
        try:
            with self.select_kernels(self.mode):
                yield
        finally:
            for optimizer in self.optimizers:
                optimizer.flat.bind_to(optimizer.weights)
            for module, training in training_flags.items():
                module.training = training

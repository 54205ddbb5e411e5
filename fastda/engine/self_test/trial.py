"""Trial steps, whose outputs are recorded and whose effects are rolled back."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastda.engine.distributed import SINGLE_PROCESS
from fastda.engine.host_state import HostState
from fastda.engine.mode import ExecutionMode
from fastda.engine.optimizers import Optimizer
from fastda.engine.self_test.comparison import StepOutputs, TensorSamples, sample_tensors
from fastda.engine.step import Engine


class StepRecord(NamedTuple):
    increments: dict[str, int]  # the change of each integer counter
    outputs: StepOutputs


class Trial:
    """Repeats the engine's next two steps in any mode, and restores the engine's state.

    Two steps are needed because a graph with stale inputs is still correct on its first replay. The second step always
    starts from the state after the first reference step, so that rounding errors do not accumulate.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine, self.host_state, self.cpu_rng_state = engine, HostState(engine.method), torch.get_rng_state()
        trainable = {parameter for optimizer in engine.optimizers for parameter in optimizer.flat.tensors}
        self.frozen = [p for p in engine.method.parameters() if p not in trainable and p.is_floating_point()]
        attributes = [value for module in engine.method.modules() for value in vars(module).values()]
        unregistered = [t for t in attributes if isinstance(t, Tensor) and t.is_leaf and t.is_contiguous()]
        self.tensors = [*engine.get_state_tensors(), *self.frozen, *unregistered]
        self.snapshots = [self._save_tensors()]  # the state before each trial step
        self.loss_scale = float(engine.loss_scale.value) if engine.loss_scale else 1.0

    def restore_state(self) -> None:
        self.host_state.restore()
        torch.set_rng_state(self.cpu_rng_state)
        self._load_tensors(self.snapshots[0])

    def reset(self, mode: ExecutionMode) -> None:
        """Restore the initial state and activate `mode`."""
        self.restore_state()
        self.engine.activate_mode(mode)
        if mode.graph:  # the warm-up before the capture executed steps
            self.restore_state()

    def run_eager_step(self) -> None:
        """Run a step without collectives, so that a failure on one rank does not block the others."""
        engine, distributed = self.engine, self.engine.distributed
        engine.distributed = SINGLE_PROCESS
        try:
            engine.compute_step()
        finally:
            engine.distributed = distributed

    def record_reference_steps(self, mode: ExecutionMode) -> list[StepRecord]:
        """Record both steps, and make the state after the first the starting point of all later second steps."""
        del self.snapshots[1:]
        return self.record_steps(mode)

    def record_steps(self, mode: ExecutionMode, perturbation_seed: int = 0) -> list[StepRecord]:
        """Record both steps. A non-zero `perturbation_seed` first perturbs the weights by about one rounding error."""
        engine, records = self.engine, []
        self.reset(mode)
        for i in range(2):
            if i == len(self.snapshots):
                self.snapshots.append(self._save_tensors())
            elif i:
                self._load_tensors(self.snapshots[i])
            if engine.loss_scale:
                engine.loss_scale.value.fill_(self.loss_scale)
            if perturbation_seed:
                self._perturb_weights(2 * perturbation_seed + i)
            counters, state = self._read_counters(), self._sample_state()
            engine.execute_step(engine.step_count + i)
            outputs = {"value": self._sample_losses(), "gradient": self._sample_buffer(lambda o: o.grads)}
            increments = {name: value - counters[name] for name, value in self._read_counters().items()}
            records.append(StepRecord(increments, outputs | _subtract_outputs(self._sample_state(), state)))
        return records

    def record_optimizer_update(self, mode: ExecutionMode) -> StepOutputs:
        """Record one update from random gradients. In a full step, rounding flips the signs of Adam's updates."""
        engine = self.engine
        outputs: StepOutputs = defaultdict(dict)
        self._load_tensors(self.snapshots[-1])
        generator = torch.Generator(engine.device).manual_seed(0)
        is_finite = torch.ones((), dtype=torch.bool, device=engine.device)
        loss_scale = engine.loss_scale.value if engine.loss_scale else None
        for i, optimizer in enumerate(engine.optimizers):
            buffers = {"weights": optimizer.weights, "EMA weights": optimizer.ema_weights, **optimizer.state}
            optimizer.grads.normal_(0, 1 if loss_scale is None else float(loss_scale), generator=generator)
            before = sample_tensors(buffers)
            lr_multiplier = 0.01 / optimizer.lr.clamp(min=1e-30)  # at a small lr, the weights' rounding would dominate
            with engine.select_kernels(mode), torch.no_grad():
                optimizer.step(is_finite, loss_scale, lr_multiplier)
            optimizer.grads.zero_()  # steps never overwrite the padding between tensors
            for name, after in sample_tensors(buffers).items():
                outputs[f"change in the {name}"][f"optimiser {i}"] = after - before[name]
            if (low_precision := optimizer.low_precision_weights) is not None:
                is_stale = low_precision != optimizer.weights.to(low_precision.dtype)
                outputs["low-precision copy"] |= sample_tensors({f"optimiser {i}": is_stale.any()})
        return outputs

    def _save_tensors(self) -> list[Tensor]:
        return [tensor.detach().to("cpu", copy=True) for tensor in self.tensors]

    @torch.no_grad()
    def _load_tensors(self, snapshot: list[Tensor]) -> None:
        for tensor, value in zip(self.tensors, snapshot, strict=True):
            tensor.copy_(value)

    @torch.no_grad()
    def _perturb_weights(self, seed: int) -> None:
        engine = self.engine
        std = max(torch.finfo(engine.dtype).eps, torch.finfo(torch.float16).eps) / 2  # fp32 convolutions use TF32
        generator = torch.Generator(engine.device).manual_seed(seed)
        for weights in [*(optimizer.weights for optimizer in engine.optimizers), *self.frozen]:
            weights.mul_(torch.empty_like(weights).normal_(1, std, generator=generator))
        engine.refresh_low_precision_weights()

    def _read_counters(self) -> dict[str, int]:
        return {name: int(value) for name, value in self.engine.get_counters().items() if not value.is_floating_point()}

    def _sample_losses(self) -> TensorSamples:
        terms = [pair for logged in self.engine.logged_terms for pair in zip(logged.names, logged.values, strict=True)]
        return sample_tensors({f"term {i} ({name})": value for i, (name, value) in enumerate(terms, 1)})

    def _sample_buffer(self, get_buffer: Callable[[Optimizer], Tensor]) -> TensorSamples:
        """Sample each parameter's slice of one flat buffer of every optimiser, in memory order."""
        slices = {}
        for o in self.engine.optimizers:
            for name, tensor, offset in zip(o.flat.names, o.flat.tensors, o.flat.offsets, strict=False):
                slices[name] = get_buffer(o)[offset : offset + tensor.numel()]
        return sample_tensors(slices)

    def _sample_state(self) -> StepOutputs:
        """The momentum reflects every update of a step, whereas `grads` holds only the last."""
        return {
            "momentum": self._sample_buffer(lambda o: o.state[o.moments[0]]),
            "update": self._sample_buffer(lambda o: o.weights),
            "statistic": sample_tensors(dict(self.engine.method.named_buffers())),
        }


def _subtract_outputs(after: StepOutputs, before: StepOutputs) -> StepOutputs:
    return {
        quantity: {name: value - before[quantity][name] for name, value in samples.items() if name in before[quantity]}
        for quantity, samples in after.items()
    }

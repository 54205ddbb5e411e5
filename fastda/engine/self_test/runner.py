"""Finds the fastest execution mode whose step matches the eager reference within rounding error."""

import gc
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fastda.engine.mode import EAGER_REFERENCE, ExecutionMode
from fastda.engine.self_test.comparison import find_mismatch
from fastda.engine.self_test.replayability import find_replay_hazard
from fastda.engine.self_test.trial import StepRecord, Trial
from fastda.engine.step import Engine
from fastda.errors import UserError, get_first_line
from fastda.kernels import audit
from fastda.kernels.backend import KernelError

INITIAL_PERTURBATIONS = 2
MAX_PERTURBATIONS = 8  # before a mode is rejected: rounding can flip a rare discrete value, such as a pseudo-label


class SelfTestResult(NamedTuple):
    mode: ExecutionMode
    reasons: list[str]  # why `mode` differs from the requested mode
    reference: ExecutionMode


class SelfTest:
    """One self-test of an engine's current phase. All ranks must run it, and all select the same mode."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.trial = engine, Trial(engine)
        self.reference = EAGER_REFERENCE
        self.expected: list[StepRecord] = []
        self.perturbed: list[list[StepRecord]] = []
        self.failures: dict[ExecutionMode, str | None] = {}

    def run(self, has_cached_pass: bool) -> SelfTestResult | None:
        """Activate `engine.mode` or its fastest valid fallback, and restore the engine's state.

        Args:
            has_cached_pass: Whether `engine.mode` passed before. If it did on all ranks, it is only compiled and
                captured, and the comparisons run only if that fails.

        Returns:
            The result, or None if the reference steps are not finite, so that no comparison is possible.

        Raises:
            UserError: The device failed irrecoverably, or no mode passed.
        """
        try:
            mode = self.engine.mode
            if all(self.engine.distributed.all_gather(has_cached_pass)) and self._try_activate(mode):
                return SelfTestResult(mode, [], EAGER_REFERENCE)
            return self._search_modes(mode)
        except (torch.AcceleratorError, KernelError) as error:  # e.g. an illegal address, which corrupts the context
            raise UserError(
                f"{self.engine.device} failed in a trial step: {_describe_error(error)}. Try graph=false, "
                "streams=false or the environment variable FASTDA_KERNELS=torch."
            ) from error

    def _try_activate(self, mode: ExecutionMode) -> bool:
        """Compile and capture `mode`, and return whether that succeeded on all ranks."""
        trial = self.trial
        self.engine.activate_mode(mode._replace(graph=False))
        failure = self._catch_failure(trial.run_eager_step) or self._catch_failure(lambda: trial.reset(mode))
        if failure:
            trial.restore_state()
        return not failure

    def _search_modes(self, mode: ExecutionMode) -> SelfTestResult | None:
        engine, trial, reasons = self.engine, self.trial, []
        engine.activate_mode(EAGER_REFERENCE)
        if self._catch_failure(trial.run_eager_step, torch.OutOfMemoryError):
            self.reference = mode.to_eager()  # the kernels save fewer activations than the reference implementations
            trial.reset(self.reference)
            trial.run_eager_step()
        if mode.graph:
            hazard = find_replay_hazard(trial.run_eager_step, engine.method, engine.device)
            if hazard := self._gather_failure(hazard):
                mode, reasons = mode._replace(graph=False), [hazard]
        if not self._record_expected():
            trial.restore_state()
            return None
        self._record_perturbed(INITIAL_PERTURBATIONS)

        if self._get_failure(mode):  # eager steps isolate a kernel fault from a graph or stream fault
            eager = self._select_first_passing(mode.to_eager().list_kernel_fallbacks(), reasons)
            scheduled = eager._replace(graph=mode.graph, streams=mode.streams)
            mode = self._select_first_passing(scheduled.list_scheduling_fallbacks(), reasons)
        trial.reset(mode)
        return SelfTestResult(mode, reasons, self.reference)

    def _record_expected(self) -> bool:
        """Record the reference steps, and return whether they are finite on all ranks."""
        for _ in range(4 if self.engine.loss_scale else 1):
            self.expected = self.trial.record_reference_steps(self.reference)
            if not self._is_incremented_on_all_ranks("step"):
                raise self._create_device_error("the step counter did not advance")
            if self._is_incremented_on_all_ranks("commits"):
                break
            self.trial.loss_scale /= 16
        else:
            return False
        if self.engine.loss_scale:  # leave headroom, so that rounding does not decide which step overflows
            self.trial.loss_scale /= 4
            self.expected = self.trial.record_reference_steps(self.reference)
        return True

    def _is_incremented_on_all_ranks(self, counter: str) -> bool:
        return all(self.engine.distributed.all_gather(all(step.increments[counter] == 1 for step in self.expected)))

    def _record_perturbed(self, count: int) -> None:
        self.perturbed += [self.trial.record_steps(self.reference, i + 1) for i in range(len(self.perturbed), count)]

    def _select_first_passing(self, modes: list[ExecutionMode], reasons: list[str]) -> ExecutionMode:
        """Return the first of `modes` that passes, and append the failure of its predecessor to `reasons`."""
        failure = None
        for mode in modes:
            previous, failure = failure, self._get_failure(mode)
            if not failure:
                reasons += [previous] if previous else []
                return mode
        raise self._create_device_error(failure)

    def _get_failure(self, mode: ExecutionMode) -> str | None:
        if mode not in self.failures:
            self.failures[mode] = self._test_mode(mode)
        return self.failures[mode]

    def _test_mode(self, mode: ExecutionMode) -> str | None:
        """Return a description of the first failure of `mode` on any rank, or None if it passes."""
        trial = self.trial
        trial.reset(mode._replace(graph=False))
        with audit.enable_audit() as records:
            if failure := self._catch_failure(trial.run_eager_step):  # compiles the kernels
                return failure
        if failure := self._gather_failure(find_audit_mismatch(records)):
            return failure
        updates = trial.record_optimizer_update(mode), trial.record_optimizer_update(self.reference)
        if failure := self._gather_failure(find_mismatch(*updates, [])):
            return failure
        if failure := self._catch_failure(lambda: trial.reset(mode)):  # captures the graph
            return failure
        actual = trial.record_steps(mode)
        failure = self._gather_failure(find_step_mismatch(actual, self.expected, self.perturbed))
        if failure and len(self.perturbed) < MAX_PERTURBATIONS:
            self._record_perturbed(MAX_PERTURBATIONS)
            failure = self._gather_failure(find_step_mismatch(actual, self.expected, self.perturbed))
        return failure

    def _gather_failure(self, failure: str | None) -> str | None:
        """Return the `failure` of the lowest rank that has one."""
        return next(filter(None, self.engine.distributed.all_gather(failure)), None)

    def _catch_failure(self, work: Callable[[], object], error_type: type[Exception] = Exception) -> str | None:
        """Run `work`, and describe the `error_type` that it raised on any rank. Triton raises many error types."""
        failure = None
        try:
            work()
        except error_type as error:
            failure = _describe_error(error)
        if failure:
            gc.collect()  # frees the activations of the failed step
        return self._gather_failure(failure)

    def _create_device_error(self, failure: str | None) -> UserError:
        return UserError(
            f"the self-test failed on {self.engine.device}, even in eager PyTorch: {failure}. Training was stopped. "
            "Check the driver and the PyTorch build, or use --device cpu."
        )


def find_audit_mismatch(records: audit.AuditRecords) -> str | None:
    """Describe the kernel call with the largest relative error, if that error exceeds the tolerance."""
    error, name = audit.get_largest_error(records)
    return f"{name} differs by {error:.0%} from its reference implementation" if error > audit.TOLERANCE else None


def find_step_mismatch(
    actual: Sequence[StepRecord], expected: Sequence[StepRecord], perturbed: Sequence[Sequence[StepRecord]]
) -> str | None:
    """Describe the first trial step in which `actual` differs from `expected` by more than rounding error."""
    for i, (step, expected_step) in enumerate(zip(actual, expected, strict=True)):
        mismatch = find_mismatch(step.outputs, expected_step.outputs, [steps[i].outputs for steps in perturbed])
        if mismatch or step.increments != expected_step.increments:
            return f"in trial step {i + 1}, {mismatch or 'an update was skipped or repeated'}"
    return None


def _describe_error(error: BaseException) -> str:
    return "out of memory" if isinstance(error, torch.OutOfMemoryError) else get_first_line(error).rstrip(".")

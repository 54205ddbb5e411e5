"""The training loop: steps the engine, and logs, evaluates and checkpoints at their intervals."""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from fastda.engine.step import Engine
from fastda.errors import Interrupted, UserError
from fastda.storage.checkpoint import Checkpoint, copy_to_cpu
from fastda.storage.run_directory import RunDirectory
from fastda.training.checkpointing import CheckpointScheduler, save_on_loader_error
from fastda.training.engine_state import capture_predictor, capture_training_state
from fastda.training.evaluation import Evaluator, Metrics, has_collapsed
from fastda.training.signals import defer_signals
from fastda.training.stopwatch import Stopwatch

UNTIMED_STEPS = 5
MAX_CONSECUTIVE_SKIPPED_STEPS = 50  # fp16 skips about 12 steps while its loss scale converges
Callback = Callable[[dict[str, Any]], None]


@dataclass
class Trainer:
    """Trains `engine` to `config.steps`. After `fit`, `stopwatch` and `elapsed_seconds` hold the timings."""

    engine: Engine
    evaluator: Evaluator
    checkpoint: Checkpoint  # updated in place at each save
    directory: RunDirectory | None  # None except on the main process of a stored run
    callback: Callback | None
    quiet: bool
    on_time_estimate: Callable[[float], None]  # called once, with the estimated remaining seconds

    def __post_init__(self) -> None:
        self.stopwatch, self.elapsed_seconds = Stopwatch(self.engine.device), 0.0

    def fit(self) -> Metrics:
        """Run the remaining steps, and return the final metrics of the model that `config.select` selects."""
        engine, config, start_time = self.engine, self.engine.config, time.monotonic()
        interval = 0.3 if sys.stderr.isatty() else 10  # seconds between redraws, each of which adds to a log file
        bar = tqdm(total=config.steps, initial=engine.step_count, unit="step", disable=self.quiet, mininterval=interval)
        with bar, defer_signals() as signals:
            with save_on_loader_error(engine, self.directory, self.save_checkpoint):
                self._run_steps(bar, signals)
            self.save_checkpoint()  # before the evaluation, so that an error there loses no step
            self._log_metrics(metrics := self._evaluate(bar, final=True))
            if self.checkpoint["predictor"]["score"] is not None:
                self.save_checkpoint()
        self.elapsed_seconds = time.monotonic() - start_time
        metrics |= self._evaluate_selected_step()
        if not math.isfinite(metrics["information"]):
            raise UserError(
                f"training diverged: the model's outputs contain NaN or Inf at step {engine.step_count}; "
                f"restart with lr below {config.lr:g}"
            )
        return metrics

    def save_checkpoint(self) -> None:
        """Capture the engine's current state and write it to any run directory, on the main process."""
        if self.engine.distributed.is_main_process:
            if self.checkpoint["predictor"]["score"] is None:
                with self.engine.use_ema_weights():
                    self.checkpoint["predictor"] = capture_predictor(self.engine)
            self.checkpoint["training"] = capture_training_state(self.engine)
        if self.directory:
            self.directory.save_checkpoint(self.checkpoint)

    def _run_steps(self, bar: tqdm, signals: list[int]) -> None:
        engine, config, stopwatch = self.engine, self.engine.config, self.stopwatch
        assert config.eval_every
        start_step, scheduler = engine.step_count, CheckpointScheduler(engine, signals)
        while engine.step_count < config.steps:
            if engine.step_count - start_step < UNTIMED_STEPS or engine.needs_self_test:
                stopwatch.stop(engine.step_count)
            else:
                stopwatch.start(engine.step_count)
            engine.step()
            bar.update()
            if (step := engine.step_count) == config.steps:
                stopwatch.stop(step)
                self._check_skipped_steps(final=True)
                return
            if step - start_step == (3 if engine.device.type == "cpu" else 100) + UNTIMED_STEPS:
                stopwatch.stop(step)
                self.on_time_estimate(stopwatch.seconds / stopwatch.steps * (config.steps - step))
            if not (decision := scheduler.poll()):
                continue
            save_due, stop_signal = decision
            log_due, eval_due = step % config.log_every == 0, step % config.eval_every == 0
            self._check_skipped_steps(final=False)
            if log_due or eval_due or save_due:
                stopwatch.stop(step)
            if log_due or eval_due:
                self._log_metrics(self._evaluate(bar, final=False) if eval_due else {})
            if save_due:
                self.save_checkpoint()
                scheduler.reset_timer()
            if stop_signal:
                raise Interrupted(step, stop_signal, self.directory.path if self.directory else None)

    def _evaluate(self, bar: tqdm, final: bool) -> Metrics:
        """Evaluate the EMA weights, and make them the predictor if their selection score is the highest so far."""
        hypotheses = self.engine.method.network.members
        with self.engine.use_ema_weights():
            metrics = self.evaluator.evaluate(hypotheses, final)
            if (score := self.evaluator.compute_selection_score(hypotheses[0])) is not None:
                metrics["selection_score"], best_score = score, self.checkpoint["predictor"]["score"]
                if best_score is None or score >= best_score:
                    self.checkpoint["predictor"] = capture_predictor(self.engine, score)
        percentages = {"accuracy": metrics.get("target_accuracy"), "agreement": metrics.get("agreement")}
        status = [f"{name} {value:.1f}%" for name, value in percentages.items() if value is not None]
        bar.set_postfix_str(", ".join(status + ["collapsed"] * has_collapsed(metrics)), refresh=False)
        return metrics

    def _evaluate_selected_step(self) -> Metrics:
        """Return the final metrics of the predictor if it is from an earlier step, otherwise an empty dict."""
        predictor, hypothesis = self.checkpoint["predictor"], self.engine.method.network.members[0]
        if predictor["score"] is None or predictor["step"] == self.engine.step_count:
            return {}
        with self.engine.use_ema_weights():
            final_weights = copy_to_cpu(hypothesis.state_dict())
            hypothesis.load_state_dict(predictor["weights"])
            metrics = self.evaluator.evaluate([hypothesis], final=True)
            hypothesis.load_state_dict(final_weights)
        return metrics | {"selection_score": predictor["score"]}

    def _log_metrics(self, metrics: Metrics) -> None:
        record = {"step": self.engine.step_count, "ms_per_step": self.stopwatch.ms_per_step} | metrics
        record |= {f"loss/{name}": value for name, value in self.engine.get_losses().items()}
        if self.directory:
            self.directory.append_metrics(record)
            if self.callback:
                self.callback(record)

    def _check_skipped_steps(self, final: bool) -> None:
        engine, step, last_applied = self.engine, self.engine.step_count, int(self.engine.last_applied_step)
        if step - last_applied >= MAX_CONSECUTIVE_SKIPPED_STEPS or (final and not (last_applied or engine.loss_scale)):
            terms = [name for name, value in engine.get_losses().items() if not math.isfinite(value)]
            cause = f"the loss term {', '.join(terms)}" if terms else "a gradient"
            raise UserError(
                f"every update since step {last_applied + 1} was skipped because of NaN or Inf (at step {step}: "
                f"{cause}). The last checkpoint is intact. Check the data for NaN, or reduce lr={engine.config.lr:g} "
                "or the weight of that term."
            )

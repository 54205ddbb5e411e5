"""The first phase of a run: trains the source-only model, with checkpoints."""

from tqdm import tqdm

from fastda.errors import Interrupted
from fastda.methods import SourceOnly
from fastda.storage.checkpoint import Checkpoint, StateDict
from fastda.storage.run_directory import RunDirectory
from fastda.training import engine_state
from fastda.training.checkpointing import CheckpointScheduler, save_on_loader_error
from fastda.training.engine_factory import EngineFactory
from fastda.training.signals import defer_signals


def train_baseline(
    factory: EngineFactory, checkpoint: Checkpoint, directory: RunDirectory | None, quiet: bool
) -> StateDict:
    """Train `SourceOnly` with the run's config, or resume it, and return its EMA weights.

    Args:
        factory: Creates the engine.
        checkpoint: The run at step 0 of its method. Each save stores it with a new "baseline_training". Its schedule
            length is the number of steps, so a different `steps` on resume does not change the result.
        directory: The run directory, or None except on the main process.
        quiet: Hide the progress bar.
    """
    saved, steps = checkpoint["baseline_training"], checkpoint["training"]["horizon"]
    start_step = saved["step"] if saved else 0
    with factory.open_engine(SourceOnly, SourceOnly.Settings(), schedule_length=steps, start_step=start_step) as engine:
        if saved:
            engine_state.restore_training_state(engine, saved)

        def save_checkpoint() -> None:
            if directory:
                state = engine_state.capture_training_state(engine)
                directory.save_checkpoint(checkpoint | {"baseline_training": state})
                directory.has_trained = engine.step_count > 0

        bar = tqdm(desc="baseline", total=steps, initial=start_step, leave=False, disable=quiet or None, unit="step")
        with bar, defer_signals() as signals, save_on_loader_error(engine, directory, save_checkpoint):
            scheduler = CheckpointScheduler(engine, signals)
            save_checkpoint()
            if directory:
                directory.save_config(checkpoint)
            while engine.step_count < steps:
                engine.step()
                bar.update()
                decision = scheduler.poll()
                if engine.step_count == steps or (decision and decision.should_save):
                    save_checkpoint()
                    scheduler.reset_timer()
                if decision and decision.stop_signal:
                    break
        # Polling after the handlers are restored also catches a signal that arrived during the last save.
        if (decision := scheduler.poll(force=True)) and decision.stop_signal:
            path = directory.path if directory else None
            raise Interrupted(engine.step_count, decision.stop_signal, path, is_baseline=True)
        with engine.use_ema_weights():
            return engine_state.capture_predictor(engine)["weights"]

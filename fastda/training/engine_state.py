"""Copies the state of an `Engine` to and from the checkpoint format."""

import torch

from fastda.engine.step import Engine
from fastda.storage import checkpoint
from fastda.storage.checkpoint import Checkpoint, Predictor, StateDict, TrainingState, copy_tensors, copy_to_cpu


def capture_training_state(engine: Engine) -> TrainingState:
    """Return a CPU copy of the weights, EMA weights, optimiser moments and counters of `engine`."""
    state = _get_state_views(engine)
    state["weights"], state["average"] = copy_to_cpu(state["weights"]), copy_to_cpu(state["average"])
    state["moments"] = {moment: copy_to_cpu(tensors) for moment, tensors in state["moments"].items()}
    state["counters"] = copy_to_cpu(state["counters"])
    return state


def capture_predictor(engine: Engine, selection_score: float | None = None) -> Predictor:
    """Return a CPU copy of the first hypothesis. Call it inside `engine.use_ema_weights()` to get the EMA weights."""
    weights = copy_to_cpu(engine.method.network.members[0].state_dict())
    return Predictor(step=engine.step_count, score=selection_score, weights=weights)


def restore_training_state(engine: Engine, saved: TrainingState) -> None:
    """Copy `saved` into `engine`, so that training resumes at `saved["step"]`."""
    views = _get_state_views(engine)
    copy_tensors(views["weights"], saved["weights"])
    copy_tensors(views["average"], saved["average"])
    for moment, tensors in views["moments"].items():
        copy_tensors(tensors, saved["moments"][moment])
    for name in views["counters"].keys() & saved["counters"].keys():  # only fp16 has a loss scale
        views["counters"][name].copy_(saved["counters"][name])
    engine.step_count = saved["step"]
    engine.refresh_low_precision_weights()


@torch.no_grad()
def restore_network(engine: Engine, parent: Checkpoint) -> None:
    """Copy the hypotheses of `parent` and their EMA weights into `engine`. The optimiser moments are not copied."""
    views, saved = _get_state_views(engine), parent["training"]
    if not checkpoint.uses_final_weights(parent):
        weights = {f"network.members.0.{name}": tensor for name, tensor in parent["predictor"]["weights"].items()}
        saved = saved | {"weights": weights, "average": weights}
    copy_tensors(*({k: v for k, v in state["weights"].items() if k.startswith("network.")} for state in (views, saved)))
    # A parameter that hypotheses share has one EMA tensor, stored under its name in the first hypothesis.
    ema_by_id = {id(saved["weights"][name]): tensor for name, tensor in saved["average"].items()}
    for name, tensor in views["average"].items():
        tensor.copy_(ema_by_id[id(saved["weights"][name])])
    engine.refresh_low_precision_weights()


@torch.no_grad()
def restore_first_hypothesis(engine: Engine, weights: StateDict) -> None:
    """Copy the classifier `weights` into the first hypothesis of `engine` and into its EMA weights."""
    hypothesis = engine.method.network.members[0]
    copy_tensors(hypothesis.state_dict(), weights)
    with engine.use_ema_weights():
        copy_tensors(hypothesis.state_dict(), weights)
    engine.refresh_low_precision_weights()


def _get_state_views(engine: Engine) -> TrainingState:
    """Return the state of `engine` as tensors that share its storage."""
    optimizers = engine.optimizers
    return TrainingState(
        step=engine.step_count,
        horizon=engine.schedule_length,
        weights=engine.method.state_dict(keep_vars=True),
        average={name: view for o in optimizers for name, view in o.flat.get_named_views(o.ema_weights).items()},
        moments={
            moment: {name: view for o in optimizers for name, view in o.flat.get_named_views(o.state[moment]).items()}
            for moment in optimizers[0].moments
        },
        counters=engine.get_counters(),
    )

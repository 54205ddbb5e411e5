"""`RunSummary`: the contents of summary.json and of `Result.summary`."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict, cast

import numpy as np
import torch

from fastda.adaptation.distillation import HypothesisReport
from fastda.adaptation.fallback import Degradation, find_degradation
from fastda.config.fields import get_setting_names
from fastda.methods import Method
from fastda.models.layers import Norm
from fastda.storage.checkpoint import Checkpoint
from fastda.training.assessment import Assessment, ExpectedAccuracy
from fastda.training.evaluation import Metrics, compute_accuracy, has_collapsed
from fastda.training.trainer import Trainer
from fastda.training.verdict import Verdict, create_verdict, diagnose_accuracy

_MAX_LISTED_CHANGES, _MAX_LISTED_CLASSES = 10, 100
_OVERPREDICTION_THRESHOLD = 25  # percentage points above the class's frequency in the source
_TARGET_LOSS_WEIGHTS = ("lambda_ce", "lambda_te", "trade_off", "lambda_fm")  # by priority, for the suggested fix
OptionalAccuracy = float | Any  # None without labels; Any spares callers with labelled data a None check


class RunSummary(TypedDict):
    """The results of a finished run. Accuracies, agreement and the `*_share` values are percentages.

    The metrics describe the model that predicts. With several hypotheses and target labels, there are also the keys
    `target_accuracy_1`, `target_accuracy_2`, ..., one per hypothesis, unless the run fell back.

    Attributes:
        method: The method's name.
        source: The setting `source`.
        target: The setting `target`.
        steps: The number of training steps, including skipped ones.
        ms_per_step: The mean step time since the last resume, or None if no step was timed.
        seconds: The wall time of the training loop since the last resume.
        target_accuracy: The accuracy on the target, or None without target labels.
        expected_accuracy: An estimate of that accuracy with its range, or None without a teacher or a baseline.
        verdict: That estimate, whether to trust the run and the next step, in words.
        images_scored: The number of samples in the final evaluation.
        information: 1 - mean prediction entropy / entropy of the mean prediction.
        nuclear_norm: The nuclear norm of the probability matrix, divided by its maximum given the class marginal.
        class_balance: The entropy of the predicted class frequencies, divided by log(class count).
        largest_class_share: The frequency of the most frequently predicted class.
        agreement: The mean pairwise agreement of the hypotheses. Absent with one hypothesis or after a fallback.
        selection_score: The value of the `select` metric at `selected_step`. Absent for `select="last"`.
        execution: The engine's execution mode and self-test result.
        selected_by: The setting `select`.
        selected_step: The step of the selected adapted model.
        skipped_steps: The number of steps with an update that was skipped because of NaN or Inf.
        adapted_accuracy: The target accuracy of the adapted model. Present only after a fallback.
        baseline_accuracy: The target accuracy of the source-only model, or None without one or without labels.
        changed_share: The predictions that differ from the source-only model's, or None without that model.
        changes: The most frequent of those differences, as [source-only class, predicted class, count].
        source_accuracy: The accuracy on up to 2,000 source training samples, or None if the source is unused.
        class_shares: The target's class prior, estimated or else predicted, for the 100 most frequent classes.
        class_share_ranges: The [low, high] range of each of those. Empty if `expected_accuracy` is None.
        teacher: The hypotheses of the teacher, with their weights and agreement. Empty without a teacher.
        labelled_target: The number of target samples that trained with their true labels.
        collapsed: Whether adaptation concentrated the predictions on one class.
        fell_back: Whether the source-only model predicts instead of the adapted one.
        signs_of_failure: Diagnostic messages, each with a suggested fix.
    """

    method: str
    source: str
    target: str
    steps: int
    ms_per_step: float | None
    seconds: float
    target_accuracy: OptionalAccuracy
    expected_accuracy: ExpectedAccuracy | None
    verdict: Verdict
    images_scored: int
    information: float
    nuclear_norm: float
    class_balance: float
    largest_class_share: float
    agreement: NotRequired[float]
    selection_score: NotRequired[float]
    execution: dict[str, Any]
    selected_by: str
    selected_step: int
    skipped_steps: int
    adapted_accuracy: NotRequired[OptionalAccuracy]
    baseline_accuracy: OptionalAccuracy
    changed_share: float | None
    changes: list[list[Any]]
    source_accuracy: float | None
    class_shares: dict[str, float]
    class_share_ranges: dict[str, list[float]]
    teacher: list[HypothesisReport]
    labelled_target: int
    collapsed: bool
    fell_back: bool
    signs_of_failure: list[str]


def check_degradation(trainer: Trainer, checkpoint: Checkpoint) -> Degradation | None:
    """Return the teacher's estimates if they require a fallback to the source-only model.

    No evaluation label is read. A model that was selected with target labels never falls back.
    """
    factory, config, artifacts = trainer.evaluator.factory, trainer.engine.config, checkpoint["groundwork"]
    has_teacher = "gradient_labels" in (soft_targets := artifacts["guess"])
    if not (config.fall_back and has_teacher and artifacts["baseline"]) or config.select == "target_labels":
        return None
    samples = factory.task.target.without_labels().subset(soft_targets["calibration_rows"].numpy())
    baseline_labels, adapted_labels = (
        torch.from_numpy(trainer.evaluator.predict_labels(factory.load_classifier(weights), samples))
        for weights in (artifacts["baseline"], checkpoint["predictor"]["weights"])
    )
    return find_degradation(baseline_labels, adapted_labels, soft_targets)


def summarise_run(
    trainer: Trainer,
    metrics: Metrics,
    checkpoint: Checkpoint,
    degradation: Degradation | None,
    assessment: Assessment | None,
) -> RunSummary:
    """Build the summary of a finished run. All ranks must call this, because it evaluates models.

    Args:
        trainer: The trainer, after `fit`.
        metrics: The result of `trainer.fit`.
        checkpoint: The final checkpoint. Its predictor has the source-only weights if `degradation` is set.
        degradation: The result of `check_degradation`.
        assessment: The result of `assess_model`.
    """
    engine, evaluator, factory = trainer.engine, trainer.evaluator, trainer.evaluator.factory
    task, method, predictor, artifacts = factory.task, engine.method, checkpoint["predictor"], checkpoint["groundwork"]
    classifier = factory.load_classifier(predictor["weights"]).to(factory.device)
    dataset, has_baseline, fallback_metrics = evaluator.final_dataset, bool(artifacts["baseline"]), {}
    if degradation:
        fallback_metrics = {"adapted_accuracy": metrics.get("target_accuracy")}
        metrics = {k: v for k, v in metrics.items() if not k.startswith(("target_accuracy_", "agreement"))}
        metrics |= evaluator.evaluate([classifier], final=True)
    labels = baseline_labels = evaluator.final_predictions
    if has_baseline and not degradation:
        baseline_labels = evaluator.predict_labels(factory.load_classifier(artifacts["baseline"]), dataset)
    baseline_accuracy = source_accuracy = None
    is_source_only = not method.uses_target and task.labelled_target is None
    if (has_baseline or is_source_only) and dataset.labels is not None:
        baseline_accuracy = compute_accuracy(baseline_labels, dataset.labels)
    if method.uses_source:
        samples = task.source.sample(min(max(len(evaluator.interim_dataset), 1000), 2000))
        source_accuracy = 100 * float(np.mean(evaluator.predict_labels(classifier, samples) == samples.labels))
    if degradation or (prior := artifacts["guess"].get("shares", engine.get_class_prior())) is None:
        prior = torch.from_numpy(np.bincount(labels, minlength=len(task.classes)) / len(labels))
    listed_classes = prior.argsort(descending=True, stable=True)[:_MAX_LISTED_CLASSES].tolist()
    expected_accuracy, prior_ranges = assessment.expected_accuracy if assessment else None, {}
    if assessment:
        bounds = 100 * torch.stack(
            [assessment.prior_bounds[0].minimum(prior), assessment.prior_bounds[1].maximum(prior)], 1
        )
        prior_ranges = {task.classes[index]: bounds[index].tolist() for index in listed_classes}
    # On a target that is itself imbalanced, the source-only model also predicts the majority class frequently.
    majority_class = int(np.bincount(labels).argmax())
    growth = float(np.mean(labels == majority_class) - np.mean(baseline_labels == majority_class))
    summary: RunSummary = {
        "method": engine.config.method,
        "source": engine.config.source,
        "target": engine.config.target,
        "steps": engine.step_count,
        "ms_per_step": trainer.stopwatch.ms_per_step,
        "seconds": trainer.elapsed_seconds,
        "target_accuracy": metrics.get("target_accuracy"),
        "expected_accuracy": expected_accuracy,
        "verdict": Verdict(accuracy="", trust="", next_step=""),  # depends on the diagnostics below
        "images_scored": metrics["images_scored"],
        "information": metrics["information"],
        "nuclear_norm": metrics["nuclear_norm"],
        "class_balance": metrics["class_balance"],
        "largest_class_share": metrics["largest_class_share"],
        **cast(Any, metrics),  # adds the optional metrics
        "execution": engine.get_execution_report(),
        "selected_by": engine.config.select,
        "selected_step": engine.step_count if predictor["score"] is None else predictor["step"],
        "skipped_steps": engine.step_count - int(engine.applied_step_count),
        **cast(Any, fallback_metrics),
        "baseline_accuracy": baseline_accuracy,
        "changed_share": 100 * float(np.mean(baseline_labels != labels)) if has_baseline else None,
        "changes": _count_changes(baseline_labels, labels, task.classes),
        "source_accuracy": source_accuracy,
        "class_shares": {task.classes[index]: 100 * float(prior[index]) for index in listed_classes},
        "class_share_ranges": prior_ranges,
        "teacher": artifacts["teacher"],
        "labelled_target": 0 if task.labelled_target is None else len(task.labelled_target),
        "collapsed": has_collapsed(metrics)
        and (not has_baseline or growth > 0.3 or metrics["largest_class_share"] > 95),
        "fell_back": degradation is not None,
        "signs_of_failure": [degradation.format_message()] if degradation else [],
    }
    if not degradation:
        class_name, source_labels = task.classes[majority_class], task.source.labels
        has_target_statistics = method.uses_target and any(isinstance(layer, Norm) for layer in classifier.modules())
        source_percent = None if source_labels is None else 100 * float(np.mean(source_labels == majority_class))
        summary["signs_of_failure"] = _diagnose_run(summary, method, class_name, source_percent, has_target_statistics)
    summary["signs_of_failure"] += diagnose_accuracy(expected_accuracy)
    summary["verdict"] = create_verdict(
        expected_accuracy, summary["target_accuracy"], bool(summary["signs_of_failure"])
    )
    return summary


def _count_changes(baseline_labels: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> list[list[Any]]:
    """Return the most frequent label changes as [source-only class, predicted class, count]."""
    changed = np.stack([baseline_labels, labels], 1)[baseline_labels != labels]
    pairs, counts = np.unique(changed, axis=0, return_counts=True)
    order = np.argsort(-counts, kind="stable")[:_MAX_LISTED_CHANGES]
    return [[classes[pairs[i, 0]], classes[pairs[i, 1]], int(counts[i])] for i in order]


def _diagnose_run(
    summary: RunSummary, method: Method, class_name: str, source_percent: float | None, has_target_statistics: bool
) -> list[str]:
    """Return the diagnostic messages of a run that did not fall back.

    Args:
        summary: The run's metrics.
        method: The trained method.
        class_name: The most frequently predicted class.
        source_percent: The frequency of that class in the source, if the source was opened.
        has_target_statistics: Whether batch norm uses target statistics, which makes a low source accuracy normal.
    """
    messages, percent, accuracy = [], summary["largest_class_share"], summary["source_accuracy"]
    is_verified = bool((expected := summary["expected_accuracy"]) and expected["basis"] == "labels")
    if summary["collapsed"] and not is_verified:
        weight = next((name for name in _TARGET_LOSS_WEIGHTS if name in get_setting_names(method.Settings)), None)
        messages.append(
            f"Predictions have collapsed: {percent:.0f}% of the target is predicted as {class_name!r}. Unless the "
            "target is that imbalanced, do not use this model; increase --steps, or "
            + (f"reduce {weight}." if weight else "use another --method.")
        )
    if accuracy is not None and accuracy < 70 and not has_target_statistics:
        messages.append(
            f"The training accuracy on the source is only {accuracy:.0f}%. Check the source labels, increase --steps, "
            "or use a larger --encoder or --model."
        )
    if (summary["changed_share"] or 0) > 50 and not (summary["collapsed"] or is_verified):
        messages.append(
            "Adaptation changed most predictions. With a domain gap this large it can improve accuracy substantially, "
            "or permute classes; `fastda compare` determines which from about 30 labels."
        )
    if summary["skipped_steps"] > max(0.1 * summary["steps"], 20):
        messages.append(f"{summary['skipped_steps']:,} steps were skipped because of NaN or Inf; reduce lr.")
    # Self-training can over-predict one class without a collapse, and with no drop in confidence.
    is_self_trained = getattr(method.settings, "lambda_fm", 0) and not summary["collapsed"]
    if is_self_trained and source_percent is not None and percent - source_percent >= _OVERPREDICTION_THRESHOLD:
        messages.append(
            f"{percent:.0f}% of the target is predicted as {class_name!r}, which is {source_percent:.0f}% of the "
            "source. Unless the target is that imbalanced, self-training has reinforced wrong pseudo-labels. If "
            "polarity or colour differs between the domains and is independent of the class, retrain with "
            "--set invert=true --set colour=1.3."
        )
    return messages

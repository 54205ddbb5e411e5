"""The verdict that opens a run's closing table and its report: the accuracy to expect, and what to do next."""

from collections.abc import Sequence
from typing import TypedDict

from fastda.training.assessment import ExpectedAccuracy

MIN_TRUSTED_ACCURACY = 75.0  # percent; a lower expected accuracy is a sign of failure


class Verdict(TypedDict):
    """Three sentences. In `next_step`, RUN stands for the run directory."""

    accuracy: str
    trust: str
    next_step: str


def diagnose_accuracy(expected: ExpectedAccuracy | None) -> list[str]:
    """Return a diagnostic message if the `expected` accuracy is below `MIN_TRUSTED_ACCURACY`."""
    if not expected or expected["accuracy"] >= MIN_TRUSTED_ACCURACY:
        return []
    if expected["basis"] == "labels":
        evidence, advice = "By its cross-fitted labels", "Label more target samples"
    else:
        evidence, advice = "By the ensemble's uncertainty", "Label a random sample of the target"
    error = 100 - expected["accuracy"]
    return [f"{evidence}, about {error:.0f}% of the predictions are wrong. {advice}, and refine the run with them."]


def create_verdict(expected: ExpectedAccuracy | None, measured: float | None, has_signs_of_failure: bool) -> Verdict:
    """Return the verdict on a run with the `expected` accuracy, and the `measured` one if the target has labels."""
    has_interval = bool(expected and expected["basis"] == "labels")
    if expected:
        basis = "95% interval, cross-fitted" if has_interval else "estimated by the ensemble, without labels"
        accuracy = (
            f"{expected['low']:.0f}% to {expected['high']:.0f}%, most likely {expected['accuracy']:.0f}% ({basis})"
        )
    else:
        accuracy = "unknown, and the confidence is not calibrated: the run has no teacher and no source-only model"
    if measured is not None:
        trust, needs_labels = f"go by the measured accuracy, {measured:.1f}%", measured < MIN_TRUSTED_ACCURACY
    elif has_signs_of_failure:
        trust, needs_labels = "do not trust this run yet: it has signs of failure", True
    elif has_interval:
        trust, needs_labels = "use this run if the interval's lower end suffices; more labels narrow it", False
    else:
        trust, needs_labels = "unconfirmed: no sign of failure, but a model can be confident and wrong", True
    command = "refine" if has_signs_of_failure or measured is not None else "evaluate"
    labelling = f"fastda sample RUN --out ask.csv; label ask.html; fastda {command} RUN --labels ask.csv"
    next_step = labelling if needs_labels else "fastda predict RUN DATA --out predictions.csv"
    return Verdict(accuracy=accuracy, trust=trust, next_step=next_step)


def format_percentage(percent: float, bounds: Sequence[float] | None) -> str:
    """Format `percent`, followed by its range `bounds` = (low, high) if there is one."""
    return f"{percent:.0f}%" + (f" ({bounds[0]:.0f} to {bounds[1]:.0f})" if bounds else "")

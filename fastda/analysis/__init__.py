"""Analysis of trained runs: an HTML report, and accuracy estimates and comparisons from a few target labels."""

from typing import TYPE_CHECKING, Any

from fastda.analysis.accuracy import estimate_accuracy, sample
from fastda.analysis.comparison import Comparison, ask_labels, compare
from fastda.labelling.estimation import AccuracyEstimate

if TYPE_CHECKING:
    from fastda.analysis.page import report

__all__ = ["AccuracyEstimate", "Comparison", "ask_labels", "compare", "estimate_accuracy", "report", "sample"]


def __getattr__(name: str) -> Any:
    """Import `report` lazily, because only it needs Matplotlib and scikit-learn, which take two seconds to import."""
    if name != "report":
        raise AttributeError(f"module 'fastda.analysis' has no attribute {name!r}")
    from fastda.analysis.page import report

    return report

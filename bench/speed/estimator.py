"""Times `DomainAdaptationClassifier` and skada's methods on the default features of Office-31's amazon and webcam.

A skada method's time includes the cross-validation that selects its classifier's penalty, which is `logistic`.
"""

from pathlib import Path
from typing import Any

import click
import torch

import fastda
from bench.accuracy import shifts
from bench.accuracy.domains import Case
from bench.record import RESULTS, record_results
from bench.speed.timing import measure_seconds
from fastda.encoders import DEFAULT_ENCODER

CASE = Case("development", "office31", "amazon", "webcam", "full")


@click.command(help=__doc__)
@click.option("--data-root", required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--variant", "variants", multiple=True, default=list(shifts.SKADA_METHODS))
@click.option("--out", default=RESULTS / "estimator_cpu.json", type=click.Path(path_type=Path))
def main(data_root: Path, variants: tuple[str, ...], out: Path) -> None:
    import skada  # noqa: F401  # so that no timing includes the import

    source, target = CASE.load_domains(data_root, DEFAULT_ENCODER)
    classifier = fastda.DomainAdaptationClassifier(device="cpu")
    seconds = measure_seconds(classifier.fit, source.features, source.labels, X_target=target.features)
    results: dict[str, Any] = {"fastda": {"seconds": seconds}}
    results["fastda"]["accuracy"] = 100 * classifier.score(target.features, target.labels)

    def run_control(variant: str) -> None:
        results[variant] = {"accuracy": shifts.measure_control(variant, CASE, data_root, DEFAULT_ENCODER)[variant]}

    for variant in ("logistic", *variants):
        seconds = measure_seconds(run_control, variant)
        results[variant]["seconds"] = seconds + results["logistic"].get("seconds", 0)
        print(variant, results[variant], flush=True)
    predictions = {count: measure_seconds(classifier.predict, target.features[:count]) for count in (1, 795)}
    record_results(
        out, torch.device("cpu"), {"fit": results, "predict_seconds": {str(k): v for k, v in predictions.items()}}
    )
    print(results["fastda"], predictions)


if __name__ == "__main__":
    main()

"""From two directories of photos to labels and an ONNX file.

python examples/two_folders.py studio/ phone/
"""

import argparse
from collections import Counter

import fastda
from fastda.export import export


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="labelled images, in one subdirectory per class")
    parser.add_argument("target", help="unlabelled images of the target domain")
    arguments = parser.parse_args()

    run = fastda.train(source=arguments.source, target=arguments.target, quiet=True)
    print(f"Adaptation changed {run.summary['changed_share']:.1f}% of the predictions.")
    for warning in run.summary["signs_of_failure"]:
        print(warning)

    model = fastda.load(run)
    for name, count in Counter(model.predict(arguments.target)).most_common(5):
        print(f"{count:6}  {name}")
    print("Wrote", export(model, run.path / "model.onnx"))


if __name__ == "__main__":  # images are decoded in worker processes, which import this file
    main()

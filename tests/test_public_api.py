"""The public API: the Python names, commands and flags that the user docs show. Removing one breaks users' code."""

import dataclasses
import inspect
import pkgutil

import pytest

from fastda.cli import cli

# By module or class: its public attributes.
PYTHON_NAMES = {
    "fastda": "train refine load evaluate encode",
    "fastda:DomainAdaptationClassifier": "fit predict predict_proba score",
    "fastda:Result": "path summary",
    "fastda:Model": "forward predict probabilities features",
    "fastda.analysis": "ask_labels compare estimate_accuracy report sample",
    "fastda.analysis:AccuracyEstimate": "accuracy low high",
    "fastda.analysis:Comparison": "gain low high verdict",
    "fastda.compat.pytorch_adapt": "MCDLoss EntropyLoss VATLoss",
    "fastda.compat.tllib": "classifier_discrepancy entropy",
    "fastda.errors": "UserError",
    "fastda.export": "export",
    "fastda.kernels": "",
    "fastda.losses": """l1_agreement L1Agreement discrepancy Discrepancy cross_entropy CrossEntropy joint_cross_entropy
        JointCrossEntropy dual_joint_losses DualJointLosses entropy Entropy vat_divergence VATDivergence vat_loss
        VATLoss vat_perturb VATPerturb domain_loss DomainLoss diversity Diversity""",
    "fastda.methods": "Method Phase Term",
    "fastda.methods:Method": "Settings step groups phases check before_step take_baseline",
    "fastda.methods:Phase": "share step rate",
    "fastda.methods:Runner": "map",
    "fastda.methods:Term": "name value weight",
    "fastda.methods.parts": "reverse_gradient ramp",
    "fastda.methods.smoothness": "vat_terms mixup_terms",
    "fastda.models.architecture:Architecture": "ensemble",
    "fastda.models.classifier": "flat",
    "fastda.models.ensemble:Ensemble": "clean start",
    "fastda.models.foreign": "Foreign",
    "fastda.models.layers": "Linear",
    "fastda.pipelines": "",
}
# By function: the parameters that users pass by name.
PARAMETERS = {
    "fastda:train": "method source target encoder model amp steps minutes seed config out resume callback quiet",
    "fastda:refine": "run target labels sample_seed out callback quiet",
    "fastda:load": "run device model skip_bad_images loader baseline adapted",
    "fastda:encode": "data encoder out weights image_size data_root device loader skip_bad_images quiet",
    "fastda:DomainAdaptationClassifier": "method steps lr width batch_size device random_state settings",
    "fastda:DomainAdaptationClassifier.fit": "X y X_target sample_domain",
    "fastda:evaluate": "model data",
    "fastda:Model.predict": "data unknown",
    "fastda.analysis:ask_labels": "run other out count seed",
    "fastda.analysis:compare": "run other labels seed",
    "fastda.analysis:report": "images pictures paths data_root source target target_test download device model",
    "fastda.losses:cross_entropy": "logits labels weight ignore_index label_smoothing reduction",
    "fastda.losses:vat_loss": "model x logits radius xi iterations generator",
}
# By command: its flags, without the leading dashes.
COMMAND_FLAGS = {
    "train": """method amp source target target-test labelled-target data-root encoder model width image-size
        batch-size steps minutes seed device loader config set out resume""",
    "refine": "target labels sample-seed target-test labelled-target steps minutes device data-root set out",
    "sample": "out count seed target data-root",
    "evaluate": "data labels seed target json data-root device loader skip-bad-images",
    "predict": "out unknown data-root device loader skip-bad-images",
    "encode": "out encoder weights image-size loader data-root device skip-bad-images",
    "export": "out",
    "report": "out images pictures paths data-root source target target-test download device",
    "compare": "out labels count json seed target data-root device",
    "sweep": "out dry-run small method task seeds choose set data-root device address per-gpu cpus jobs",
    "doctor": "device",
}


@pytest.mark.parametrize("path", PYTHON_NAMES)
def test_public_python_names_exist(path):
    namespace = pkgutil.resolve_name(path)
    fields = {field.name for field in dataclasses.fields(namespace)} if dataclasses.is_dataclass(namespace) else set()
    assert [name for name in PYTHON_NAMES[path].split() if name not in fields and not hasattr(namespace, name)] == []


@pytest.mark.parametrize("path", PARAMETERS)
def test_public_functions_accept_documented_parameters(path):
    assert set(PARAMETERS[path].split()) - inspect.signature(pkgutil.resolve_name(path)).parameters.keys() == set()


@pytest.mark.parametrize("command", COMMAND_FLAGS)
def test_commands_accept_documented_flags(command):
    actual = {flag for parameter in cli.commands[command].params for flag in parameter.opts}
    assert {f"--{flag}" for flag in COMMAND_FLAGS[command].split()} - actual == set()

"""User-defined modules: frozen, lazy, reparametrised, or with auxiliary outputs."""

import pytest
import timm
import torch
from torch import nn

import fastda
from fastda.errors import UserError
from fastda.methods import METHODS
from fastda.methods.parts import FeatureAlignmentMethod
from fastda.models import backbones

SETTINGS = {"width": None, "steps": 2}


def build_features(*layers):
    return nn.Sequential(*(layers or [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)]), nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.mark.parametrize(
    "method",
    [
        name
        for name, method_class in METHODS.items()
        if method_class.uses_source and not issubclass(method_class, FeatureAlignmentMethod)
    ],
)
def test_frozen_features_are_unchanged_and_skip_backward(method, train_run):
    frozen, training_flags = build_features().requires_grad_(False).eval(), []
    frozen[1].running_mean.normal_()
    frozen.register_forward_hook(
        lambda module, _, output: training_flags.append(module.training or output.requires_grad)
    )
    pair = frozen, nn.Linear(4, 3)
    network = fastda.load(train_run(method=method, model=pair, **SETTINGS), model=pair).network
    assert all(value.equal(frozen.state_dict()[key]) for key, value in network.features[1].module.state_dict().items())
    assert training_flags and not any(training_flags)
    assert not network.head[0].module.weight.equal(pair[1].weight)


def test_first_hypothesis_keeps_initial_head_after_source_only_training(train_run):
    pair = build_features(), nn.Linear(4, 3)
    network = fastda.load(train_run(model=pair, baseline=True, lr=1e-9, **SETTINGS), model=pair).network
    torch.testing.assert_close(network.head[0].module.weight, pair[1].weight)


class AuxiliaryOutputLinear(nn.Linear):
    def forward(self, x):
        return (super().forward(x), x.sum()) if self.training else super().forward(x)


@pytest.mark.parametrize(
    "build_pair",
    [
        lambda: (build_features(), AuxiliaryOutputLinear(4, 3)),
        lambda: (build_features(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d()), nn.LazyLinear(3)),
        lambda: (build_features(), nn.utils.weight_norm(nn.Linear(4, 3))),
        lambda: (build_features(nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 3))), nn.Linear(4, 3)),
    ],
    ids=["auxiliary", "lazy", "weight_norm", "parametrised"],
)
def test_auxiliary_lazy_and_reparametrised_modules_train_and_refine(build_pair, train_run, image_directories, tmp_path):
    pair = build_pair()
    refined = fastda.refine(train_run(model=pair, **SETTINGS), model=pair, out=tmp_path / "refined", quiet=True)
    assert not refined.summary["skipped_steps"]
    assert len(fastda.load(refined, model=pair).predict(image_directories["target"])) == 23


class DictOutputLinear(nn.Linear):
    def forward(self, x):
        return {"logits": super().forward(x)}


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (DictOutputLinear(4, 3), "must return a tensor"),
        (nn.Linear(4, 1), "logits per sample, for 3 classes"),
        (nn.Linear(5, 3), "does not accept"),
    ],
)
def test_invalid_module_raises_single_line_error(head, message, train_run):
    with pytest.raises(UserError, match=message) as error:
        train_run(model=(build_features(), head), **SETTINGS)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("name", ["levit_128s", "coat_lite_tiny"])
def test_create_backbone_loads_timm_state_dict(name, tmp_path):
    weights = timm.create_model(name).state_dict()
    torch.save(weights, tmp_path / "w.pt")
    loaded = backbones.create_backbone(name, (224, 224), str(tmp_path / "w.pt"))
    assert all(value.equal(weights[key]) for key, value in loaded.named_parameters())

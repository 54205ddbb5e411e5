"""Backbones: converted layers against the originals, model names, weights files, and all methods on each family."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from safetensors.torch import save_file

import fastda
from fastda.config.schema import Config
from fastda.errors import UserError
from fastda.methods import METHODS
from fastda.methods.smoothness import compute_adversarial_direction
from fastda.models.architecture import build_architecture, check_model
from fastda.models.foreign import convert_layers
from fastda.models.layers import Norm
from fastda.models.passes import BOTH, Pass, Tape, activate_pass
from fastda.models.resnet import FusedBlock
from fastda.training.synthetic import build_synthetic_engine
from tests.methods.test_vada_reference import assert_close

TINY = {"image_size": 32, "batch_size": 2, "bottleneck": 8}


def perturb_parameters(model):
    """Add noise to all parameters, since zero-initialised norms would otherwise disable the residual branches."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def assert_same_as_original(original, x, tolerance):
    """Compare one two-domain batch with one call per domain: outputs, input gradients and weight gradients."""
    fused = convert_layers(copy.deepcopy(original))
    assert [*fused.state_dict()] == [name for name in original.state_dict() if "num_batches" not in name]
    assert_close([fused.eval()(x)], [original.eval()(x)], tolerance)
    tape = Tape(torch.zeros(3, dtype=torch.int64, device=x.device), x.dtype, {})
    with activate_pass(Pass(tape)):
        actual = fused.train()(x.requires_grad_())
    expected = torch.cat([original.train()(domain_batch) for domain_batch in x.chunk(2)])
    output_grad, leaves = torch.randn_like(actual), [tape.leaves.get(p, [p])[0] for p in fused.parameters()]
    assert_close(
        [actual, *torch.autograd.grad(actual, [x, *leaves], output_grad)],
        [expected, *torch.autograd.grad(expected, [x, *original.parameters()], output_grad)],
        tolerance,
    )
    return sum(isinstance(layer, FusedBlock) for layer in fused.modules())


def build_narrow_resnet(block, **options):
    return timm.models.ResNet(block, (1, 1, 1, 1), channels=(8, 8, 16, 16), num_classes=0, **options)


BASIC, BOTTLENECK = timm.models.resnet.BasicBlock, timm.models.resnet.Bottleneck


@pytest.mark.parametrize(
    ("build", "blocks"),
    [
        (lambda: build_narrow_resnet(BASIC), 4),
        (lambda: build_narrow_resnet(BOTTLENECK, stem_type="deep", stem_width=4, avg_down=True), 4),
        (lambda: build_narrow_resnet(BASIC, act_layer="silu"), 0),
        (lambda: build_narrow_resnet(BASIC, block_args={"attn_layer": "se"}), 0),
        (lambda: build_narrow_resnet(BOTTLENECK, aa_layer=timm.layers.BlurPool2d), 1),
        (lambda: torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], 4), 4),
        (lambda: timm.create_model("test_efficientnet"), 0),
    ],
    ids=["basic", "bottleneck", "silu", "attention", "blur", "torchvision", "efficientnet"],
)
def test_converted_model_matches_original(build, blocks, device):
    original, x = perturb_parameters(build()).to(device, torch.float64), torch.randn(6, 3, 40, 40, dtype=torch.float64)
    assert assert_same_as_original(original, x.to(device), 1e-8) == blocks


@pytest.mark.parametrize("attention", [None, "se"])  # an unfused block modifies the norm's output in place
def test_converted_block_matches_original_on_each_backend(attention, backend, device):
    block = perturb_parameters(BOTTLENECK(16, 4, attn_layer=attention)).to(device)
    assert assert_same_as_original(block, torch.randn(4, 16, 5, 5, device=device), 1e-3) == (attention is None)


def test_converted_pretrained_resnet_matches_original(real_data, device):
    model = build_architecture(Config(model="resnet18.a1_in1k", image_size=64, instance_norm=False), 3)
    original = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).to(device, torch.float64)
    x = torch.randn(4, 3, 64, 64, dtype=torch.float64, device=device)
    assert_close([model.build().to(x).eval().features(x)], [original.eval()(x)], 1e-8)
    assert assert_same_as_original(original, x, 1e-8) == 8


def test_model_names_are_validated_and_preprocessing_follows_timm():
    with pytest.raises(UserError, match=r"did you mean 'resnet50\.tv_in1k'"):
        check_model("resnet50.tv_in1")
    for name in ("hf-hub:timm/resnet18.a1_in1k", "local-dir:.", "../resnet18", "resnet*"):
        with pytest.raises(UserError, match="unknown model"):
            build_architecture(Config(model=name), 2, pretrained=False)
    preprocess = build_architecture(Config(model="resnet18.a1_in1k", weights="absent"), 2, pretrained=False).preprocess
    assert (preprocess.mean, preprocess.crop_fraction, preprocess.interpolation) == (
        (0.485, 0.456, 0.406),
        0.95,
        "bicubic",
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"weights": "w.pt"}, "weights=w.pt requires a pretrained network"),
        ({"bottleneck": 8}, "bottleneck is a setting of pretrained backbones"),
        ({"model": "resnet18", "width": 8}, "width=8 applies to"),
    ],
)
def test_inapplicable_model_setting_is_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        build_architecture(Config(**overrides), 2)


@pytest.mark.parametrize(("name", "file"), [("test_resnet", "w.pth"), ("test_vit", "w.safetensors")])
def test_weights_file_initialises_every_hypothesis(name, file, tmp_path):
    weights = perturb_parameters(timm.create_model(name)).state_dict()
    (torch.save if file.endswith("pth") else save_file)(weights, tmp_path / file)
    # The default image_size differs from the ViT's native size, so its position embeddings are resampled.
    network = build_architecture(Config(model=name, weights=str(tmp_path / file)), 3).ensemble(2)
    first, second = network.members
    for member in network.members:
        loaded = member.features[1].module.state_dict()
        assert all(value.equal(weights[key]) for key, value in loaded.items() if key != "pos_embed")
    assert not set(first.parameters()) & set(second.parameters())
    assert not first.head[0].weight.equal(second.head[0].weight)
    assert network.get_pretrained_parameters() == {
        p for member in network.members for p in member.features[1].parameters()
    }


def test_invalid_weights_file_raises_user_error(tmp_path):
    weights = timm.create_model("test_resnet").state_dict()
    cases = {
        "cannot read": None,
        "objects other than tensors": torch.nn.ReLU(),
        "must contain a state_dict": list(weights.values()),
        "does not contain the weights": {k: v for k, v in weights.items() if k != "layer2.0.conv1.weight"},
        "mismatched key layer9|Unexpected": weights | {"layer9.weight": torch.ones(1)},
        "size mismatch": weights | {"bn1.weight": torch.ones(1)},
    }
    for message, content in cases.items():
        if content is not None:
            torch.save(content, tmp_path / "w.pt")
        with pytest.raises(UserError, match=message):
            build_architecture(Config(model="test_resnet", weights=str(tmp_path / "w.pt")), 2)


def test_download_failure_reports_url_and_weights_setting(monkeypatch):
    def raise_connection_error(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr("timm.models._hub.hf_hub_download", raise_connection_error)
    with pytest.raises(UserError, match=r"no route.*huggingface.co/timm/test_resnet.*--set weights=FILE"):
        build_architecture(Config(model="test_resnet"), 2)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["test_resnet", "test_vit", "test_convnext"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_every_backbone_family(method, model, device):
    has_two_phases = hasattr(METHODS[method].Settings, "source_phase")
    phase_settings = {"source_phase": 0.5, "steps": 2} if has_two_phases else {"steps": 1}
    engine = build_synthetic_engine(method, device, torch.bfloat16, model=model, **TINY | phase_settings)
    for _ in range(phase_settings["steps"]):
        engine.step()
    assert int(engine.applied_step_count) == phase_settings["steps"]
    assert all(optimizer.grads.any() for optimizer in engine.optimizers)


@pytest.mark.parametrize("model", ["test_resnet", "test_vit", "test_convnext"])
def test_coda_bn_shares_all_but_normalisation_parameters(model):
    first, second = build_synthetic_engine("coda_bn", model=model, **TINY).method.network.members
    norms = {p for m in first.modules() if isinstance(m, Norm | torch.nn.LayerNorm) for p in m.parameters()}
    assert set(first.parameters()) - set(second.parameters()) == norms
    assert norms & set(first.pretrained)


@pytest.mark.parametrize("model", ["test_vit", "test_convnext"])
def test_bf16_power_iteration_matches_fp32_without_noise_layers(model, device):
    engine = build_synthetic_engine("vada", device, model=model, **TINY | {"bottleneck": 0, "batch_size": 8})
    network, directions = perturb_parameters(engine.method.network), []
    for dtype in (torch.float32, torch.bfloat16):
        with activate_pass(Pass(Tape(engine.rng_state, dtype, {}))):
            view = network.clean(network.start(engine.loader.draw(engine.rng_state).images))
            directions.append(compute_adversarial_direction(network, view, view.get_images(BOTH), BOTH).flatten(1))
    assert F.cosine_similarity(*directions, eps=1e-30).median() > 0.7


@pytest.mark.slow
def test_run_loads_and_refines_after_weights_file_is_deleted(tmp_path):
    save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "w.safetensors")
    options = {"model": "test_resnet", "weights": tmp_path / "w.safetensors", "steps": 2, "quiet": True} | TINY
    run = fastda.train("dada", out=tmp_path / "run", **options)
    (tmp_path / "w.safetensors").unlink()
    assert fastda.evaluate(fastda.load(run))["accuracy"] == pytest.approx(run.summary["target_accuracy"], abs=0.5)
    assert fastda.refine(run, out=tmp_path / "refined", quiet=True).summary["skipped_steps"] == 0

"""Pretrained backbones from timm, which is imported lazily."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastda.config.schema import Config
from fastda.errors import UserError, get_first_line
from fastda.models import hub
from fastda.models.classifier import Classifier
from fastda.models.foreign import Foreign
from fastda.models.heads import build_bottleneck, build_classifier_head
from fastda.models.layers import Input
from fastda.pipelines.preprocess import FILTERS, Preprocess


def list_model_names() -> set[str]:
    """Return timm's built-in model names, with and without tags. `hf-hub:` and `local-dir:` names are excluded."""
    import timm

    return {*timm.list_models(), *timm.list_models(include_tags=True)}


def get_pretrained_config(name: str) -> Any:
    """Return timm's `PretrainedCfg` for the model `name`, without downloading weights."""
    import timm

    return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()


def get_native_name(name: str) -> str:
    """Return the name under which timm builds the architecture that the weights of `name` were trained with.

    timm lists CLIP weights that were trained with QuickGELU under a GELU architecture too, and says so in their notes.
    """
    timm_config, architecture = get_pretrained_config(name), name.partition(".")[0]
    if "quickgelu" in architecture or "natively QuickGELU" not in str(timm_config.notes):
        return name
    return f"{architecture.replace('_clip_', '_clip_quickgelu_')}.{timm_config.tag}"


@torch.no_grad()
def measure_feature_size(name: str, network: nn.Module, preprocess: Preprocess) -> int:
    """Return the output size of `network`, in evaluation mode. timm's `num_features` is not that of every model."""
    with _translate_shape_errors(name, preprocess):
        features = network.eval()(torch.zeros(1, *preprocess.shape))
    if not (isinstance(features, Tensor) and features.dim() == 2):
        output = type(features).__name__
        if isinstance(features, Tensor):
            output = f"shape [{', '.join(['N', *map(str, features.shape[1:])])}]"
        pooled_name = name.partition(".")[0].removesuffix("_enc")
        example = f", such as {pooled_name}" * ("_enc" in name and pooled_name in list_model_names())
        raise UserError(f"{name} outputs {output}, not one vector for each image; choose a model that pools{example}")
    return features.shape[1]


@functools.cache
def has_layer_norm(name: str) -> bool:
    """Return whether the model has layer norms (ViTs, ConvNeXts), and so needs other learning rates than a ResNet."""
    network = create_backbone(name, get_pretrained_config(name).input_size[1:], pretrained=False)
    return any(isinstance(layer, nn.LayerNorm) or "RmsNorm" in type(layer).__name__ for layer in network.modules())


def get_preprocess(name: str, image_shape: tuple[int, int]) -> Preprocess:
    timm_config = get_pretrained_config(name)
    if timm_config.input_size[0] != 3:
        raise UserError(f"model {name} has {timm_config.input_size[0]} input channels; expected 3")
    interpolation = timm_config.interpolation if timm_config.interpolation in FILTERS else "bicubic"
    mean, std, crop_fraction = timm_config.mean, timm_config.std, min(timm_config.crop_pct, 1.0)
    return Preprocess((3, *image_shape), mean, std, crop_fraction, interpolation, crop_mode=timm_config.crop_mode)


def make_classifier_factory(config: Config, class_count: int, pretrained: bool) -> Callable[[], Classifier]:
    """Return a factory of hypotheses, each with a copy of the backbone and a newly initialised bottleneck and head."""
    if pretrained and (native_name := get_native_name(config.model)) != config.model:
        raise UserError(f"{config.model} has GELU, but its weights need QuickGELU; use --model {native_name}")
    backbone: Any = create_backbone(config.model, config.spatial_size, config.weights, pretrained)
    if pretrained:
        measure_feature_size(config.model, backbone, get_preprocess(config.model, config.spatial_size))
    feature_size = getattr(backbone, "head_hidden_size", None) or backbone.num_features

    def build() -> Classifier:
        backbone_module = Foreign(copy.deepcopy(backbone).train())
        features = [Input(config.instance_norm), backbone_module, *build_bottleneck(feature_size, config.bottleneck)]
        head = build_classifier_head(config.bottleneck or feature_size, config.head_width, class_count)
        return Classifier(features, head, pretrained=backbone_module.parameters())

    return build


def create_backbone(
    name: str, image_shape: tuple[int, int], weights: str | None = None, pretrained: bool = True
) -> nn.Module:
    """Create the model up to its pooled features, for `image_shape` (height, width). `weights` is a local file path."""
    # Fork the RNG, so that the backbone's discarded initialisation does not affect that of the new layers.
    with torch.random.fork_rng(devices=[]):
        if not pretrained:
            return _create_timm_model(name, image_shape)
        return _download_model(name, image_shape) if weights is None else _load_model(name, image_shape, weights)


def _create_timm_model(name: str, image_shape: tuple[int, int], **options: Any) -> nn.Module:
    import timm

    if get_pretrained_config(name).fixed_input_size:
        options["img_size"] = image_shape[0] if image_shape[0] == image_shape[1] else image_shape
    options.setdefault("num_classes", 0)
    return timm.create_model(name, **options)


def _download_model(name: str, image_shape: tuple[int, int]) -> nn.Module:
    timm_config = get_pretrained_config(name)
    if not timm_config.has_weights:
        raise UserError(f"timm has no pretrained weights for {name}; pass a file with --set weights=FILE")
    try:
        with hub.use_lease_without_flock():
            return _create_timm_model(name, image_shape, pretrained=True)
    except Exception as error:  # huggingface_hub and its HTTP client raise many exception types
        _check_image_shape(name, image_shape)  # timm also builds the model and resamples its weights in that call
        url = f"https://huggingface.co/{timm_config.hf_hub_id}" if timm_config.hf_hub_id else timm_config.url
        raise hub.create_download_error(name, url, error, "pass the file with --set weights=FILE") from error


def _check_image_shape(name: str, image_shape: tuple[int, int]) -> None:
    """Raise UserError if the model `name` cannot be built for, or run on, images of `image_shape`."""
    preprocess = get_preprocess(name, image_shape)
    with _translate_shape_errors(name, preprocess):
        network = _create_timm_model(name, image_shape)
    measure_feature_size(name, network, preprocess)


@contextlib.contextmanager
def _translate_shape_errors(name: str, preprocess: Preprocess) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(f"{name} cannot take images of {preprocess.describe()}: {get_first_line(error)}") from error


def _load_model(name: str, image_shape: tuple[int, int], path: str) -> nn.Module:
    """Load through timm, which converts publishers' key layouts and resamples position embeddings to `image_shape`."""
    is_jax_file = path.endswith(".npz")  # timm's loader for these assigns every parameter, or raises
    overlay = {"file": path, "custom_load": True} if is_jax_file else {"state_dict": read_state_dict(path)}
    try:
        with _record_incompatible_keys() as results:
            model: Any = _create_timm_model(name, image_shape, pretrained=True, pretrained_cfg_overlay=overlay)
    except Exception as error:  # timm's converters raise many exception types
        _check_image_shape(name, image_shape)
        raise UserError(f"{path} does not contain the weights of {name}: {get_first_line(error)}") from error
    model.pretrained_cfg.pop("state_dict", None)
    # With num_classes=0, timm may load non-strictly and leave missing tensors at their initial values.
    missing_keys, unexpected_keys = ([], []) if is_jax_file else results[-1]
    mismatched_keys = [key for key in missing_keys if not key.endswith("num_batches_tracked")]
    if unexpected_keys:  # valid only if they are classifier layers
        full_model = _create_timm_model(name, image_shape, num_classes=1)
        layers = {key for key, _ in full_model.named_modules(remove_duplicate=False)}
        mismatched_keys += sorted(key for key in unexpected_keys if key.rpartition(".")[0] not in layers)
    if mismatched_keys:
        raise UserError(f"{path} does not contain the weights of {name}: mismatched key {mismatched_keys[0]}")
    return model


@contextlib.contextmanager
def _record_incompatible_keys() -> Iterator[list[tuple[list[str], list[str]]]]:
    """Yield a list that receives (missing keys, unexpected keys) of `load_state_dict` on modules created in the block.

    timm discards this result, which is the only one that reflects its key conversions. The root module's is last.
    """
    results: list[tuple[list[str], list[str]]] = []
    with contextlib.ExitStack() as hooks:

        def add_hook(parent: nn.Module, _name: str, _child: nn.Module) -> None:
            hooks.enter_context(parent.register_load_state_dict_post_hook(lambda _, keys: results.append(keys)))

        hooks.enter_context(nn.modules.module.register_module_module_registration_hook(add_hook))
        yield results


def read_state_dict(path: str) -> dict[str, Any]:
    """Read a weights file without executing code. A training checkpoint is unwrapped as timm does it."""
    import timm

    try:
        with open(path, "rb"):  # timm reports every OSError as a missing file, without a message
            weights = timm.models.load_state_dict(path, weights_only=True)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from None
    except AttributeError:  # the content is not a mapping with string keys
        weights = {}
    except Exception as error:  # the unpickler raises many exception types
        raise UserError(
            f"{path} is corrupt, or contains objects other than tensors ({type(error).__name__})"
        ) from error
    if not any(isinstance(value, Tensor | dict) for value in weights.values()):
        raise UserError(f"{path} must contain a state_dict: a non-empty mapping from names to tensors")
    return weights

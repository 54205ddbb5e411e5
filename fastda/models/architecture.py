"""Builds the networks that a `Config` specifies."""

import copy
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from fastda.config.schema import PYTHON_OBJECT, Config
from fastda.errors import UserError, create_unknown_name_error
from fastda.models import backbones, fast_net, mlp
from fastda.models.classifier import Classifier, evaluation_mode
from fastda.models.ensemble import Ensemble, Sharing
from fastda.models.foreign import UserClassifierFactory, UserModel, wrap_input_errors
from fastda.models.inputs import MIN_IMAGE_SIZE, PIXEL_MODELS
from fastda.models.vada_net import build_vada_net
from fastda.pipelines.preprocess import Preprocess

BUILT_IN_MODELS = (*PIXEL_MODELS, mlp.NAME)


@dataclass(frozen=True)
class Architecture:
    """The model specification from which a method builds its modules."""

    config: Config
    class_count: int
    build: Callable[[], Classifier]  # returns a newly initialised hypothesis
    preprocess: Preprocess
    column_ranges: tuple[range, ...] = ()  # of each frozen encoder in the input features

    def copy_for_method(self) -> "Architecture":
        """Return a copy with a separate `build` factory, whose instance count other methods do not affect."""
        return dataclasses.replace(self, build=copy.copy(self.build))

    def ensemble(self, count: int = 1, sharing: Sharing = "nothing") -> Ensemble:
        """Build `count` hypotheses. The result's `feature_size` is the number of features per sample."""
        network = Ensemble(self.build, count, sharing, self.config)
        member = network.members[0]
        with evaluation_mode(member), torch.no_grad(), wrap_input_errors(self.preprocess.shape):
            features = member.features(torch.zeros(2, *self.preprocess.shape))
            shape = list(member.head(features).shape)
        if shape != [2, self.class_count]:
            raise UserError(f"the model's head outputs {shape[1:]} logits per sample, for {self.class_count} classes")
        network.feature_size = features[0].numel()
        return network


def check_model(name: str) -> None:
    """Raise a UserError if `name` is neither a built-in nor a timm model. Downloads nothing."""
    if name not in BUILT_IN_MODELS and name not in (timm_names := backbones.list_model_names()):
        raise create_unknown_name_error("model", name, [*BUILT_IN_MODELS, *timm_names])


def build_architecture(
    config: Config, class_count: int, user_model: UserModel | None = None, pretrained: bool = True
) -> Architecture:
    """Return the architecture for `config`. With `pretrained=False`, no pretrained weights are loaded."""
    _check_model_settings(config, user_model)
    image_shape = config.spatial_size
    if user_model is None and config.model not in BUILT_IN_MODELS:
        preprocess = dataclasses.replace(backbones.get_preprocess(config.model, image_shape), augment=config.augment)
        factory = backbones.make_classifier_factory(config, class_count, pretrained)
        return Architecture(config, class_count, factory, preprocess)
    if config.vector_size:
        preprocess = Preprocess((config.vector_size,))
    else:
        half_values = (0.5,) * config.channels
        preprocess = Preprocess((config.channels, *image_shape), half_values, half_values, augment=config.augment)
    build: Callable[[], Classifier]
    if user_model is not None:
        build = UserClassifierFactory(user_model, preprocess.shape, config.instance_norm)
    elif config.vector_size:
        build = partial(mlp.build_mlp, config.vector_size, config.width, class_count, config.directions)
    elif config.model == fast_net.NAME:
        build = partial(fast_net.build_fast_net, config.width, image_shape, class_count, config.instance_norm)
    else:
        build = partial(build_vada_net, config.model, config.width, class_count, config.instance_norm)
    return Architecture(config, class_count, build, preprocess)


def _check_model_settings(config: Config, user_model: UserModel | None) -> None:
    """Raise a UserError for a setting that does not apply to the model, or an input that it does not support."""
    if (config.model == PYTHON_OBJECT) != (user_model is not None):
        suggestion = "pass no model" if user_model is not None else "pass it again as model=(features, head), in Python"
        raise UserError(f"the run's model is {config.model}; {suggestion}")
    if config.encoder and config.model not in (mlp.NAME, PYTHON_OBJECT):
        raise UserError(f"--encoder {config.encoder} and --model {config.model} are mutually exclusive; pass only one")
    if user_model is None and config.model not in BUILT_IN_MODELS:
        check_model(config.model)  # the name may come from a checkpoint
        if config.width is not None:
            raise UserError(f"width={config.width} applies to {', '.join(BUILT_IN_MODELS)}, not to {config.model}")
    elif explicit := [name for name in ("bottleneck", "head_width") if getattr(config, name)]:
        raise UserError(f"{explicit[0]} is a setting of pretrained backbones, not of model={config.model}")
    elif config.weights and not config.encoder:
        raise UserError(f"weights={config.weights} requires a pretrained network; set --encoder or --model")
    if config.vector_size and (explicit := [name for name in ("augment", "instance_norm") if getattr(config, name)]):
        raise UserError(f"{explicit[0]} applies only to models trained on pixels, not to model={config.model}")
    if user_model is None:
        if (config.model == mlp.NAME) != bool(config.vector_size):
            expected, actual = ("images", "vectors") if config.vector_size else ("vectors", "images")
            raise UserError(f"{config.model} takes {expected}, and the data holds {actual}; omit --model")
        if not config.vector_size and (short_side := min(config.spatial_size)) < MIN_IMAGE_SIZE:
            raise UserError(f"image_size must be at least {MIN_IMAGE_SIZE} on each side, not {short_side}")
        if config.channels != 3:
            raise UserError(f"{config.model} takes 3 channels; channels={config.channels} needs a custom model")

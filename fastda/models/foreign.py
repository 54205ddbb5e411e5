"""Runs third-party modules inside the training step, by converting their layers and keeping their parameter names."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastda.errors import UserError
from fastda.models.classifier import Classifier, evaluation_mode
from fastda.models.layers import Input, Linear, Norm
from fastda.models.passes import get_training_pass
from fastda.models.resnet import fuse_resnet

ModulePair = tuple[nn.Module, nn.Module]  # features, head
UserModel = ModulePair | Callable[[], ModulePair]


class Foreign(nn.Module):
    """Wraps `module` so that it runs under autocast in the training step's dtype."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = convert_layers(module)

    def forward(self, x: Tensor) -> Tensor:
        if context := get_training_pass(self):
            with context.autocast():
                return self.module(x)
        return self.module(x)


class UserModule(Foreign):
    """Wraps a user-defined module, which may call `view` on channels-last activations or return auxiliary outputs."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return _get_main_output(super().forward(x.contiguous()))
        with _ViewAsReshapeMode():
            return _get_main_output(super().forward(x))


def _get_main_output(output: object) -> Tensor:
    main_output = output[0] if isinstance(output, tuple | list) and output else output
    if not isinstance(main_output, Tensor):
        raise UserError(
            f"a module must return a tensor, or a tuple that starts with one, not {type(main_output).__name__}"
        )
    return main_output


class _ViewAsReshapeMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            func = Tensor.reshape
        return func(*args, **(kwargs or {}))


class Conv2d(nn.Conv2d):
    """A convolution that uses the optimiser's low-precision copy of its weights during a training step."""

    def forward(self, x: Tensor) -> Tensor:
        if not (context := get_training_pass(self)):
            return super().forward(x)
        bias = None if self.bias is None else context.read_weight(self.bias, low_precision=True)
        return self._conv_forward(x.to(context.tape.dtype), context.read_weight(self.weight, low_precision=True), bias)


class ConvertedNorm(Norm):
    """Replaces a PyTorch or timm batch norm, to compute separate statistics per domain and pass."""

    def __init__(self, norm: Any) -> None:
        super().__init__(norm.num_features, eps=norm.eps)
        self.running_mean, self.running_var = norm.running_mean, norm.running_var
        if norm.affine:
            self.weight, self.bias = norm.weight, norm.bias
        else:
            self.requires_grad_(False)
        self.after = nn.Sequential(*norm.children())  # the dropout and activation of timm's BatchNormAct2d
        self.training = norm.training

    def forward(self, x: Any, residual: Tensor | None = None, draw: Any = None) -> Tensor:
        if x.dim() in (2, 4):
            return self.after(super().forward(x, residual))
        return self.after(super().forward(x.flatten(2).unsqueeze(-1)).reshape(x.shape))


_BATCH_NORMS = {"BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm", "BatchNormAct2d"}


def convert_layers(module: nn.Module, converted_norms: dict[nn.Module, nn.Module] | None = None) -> nn.Module:
    """Return `module` with its batch norm, convolution and linear layers converted, in place where possible."""
    converted_norms = {} if converted_norms is None else converted_norms
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        if type(module).__name__ not in _BATCH_NORMS or not module.track_running_stats:
            raise UserError(f"per-domain batch statistics are not supported for {module}; use nn.BatchNorm2d")
        return converted_norms.setdefault(module, ConvertedNorm(module))
    # With a hook such as spectral_norm's, `weight` is a computed tensor without a low-precision copy.
    if type(module) in (nn.Conv2d, nn.Linear) and isinstance(module.weight, nn.Parameter):
        module.__class__ = Conv2d if type(module) is nn.Conv2d else Linear
    for name, child in list(module._modules.items()):
        if child is not None:
            setattr(module, name, convert_layers(child, converted_norms))
    return fuse_resnet(module)


@dataclass
class UserClassifierFactory:
    """Builds hypotheses from a user-defined model without modifying it.

    A callable `model` is called once per hypothesis. A module pair is copied, and the head is reinitialised in every
    copy but the first.
    """

    model: UserModel
    shape: tuple[int, ...]
    instance_norm: bool
    instance_count: int = 0

    def __call__(self) -> Classifier:
        features, head = _copy_and_initialise(self.model, self.shape)
        if self.instance_count and not callable(self.model):
            for layer in head.modules():
                if not is_frozen(layer):
                    getattr(layer, "reset_parameters", lambda: None)()
        self.instance_count += 1
        extractor = UserModule(features)
        layers = [Input(self.instance_norm, self.shape[0]), extractor]
        return Classifier(layers, [UserModule(head)], pretrained=extractor.parameters())


def get_input_error(model: UserModel, shape: tuple[int, ...]) -> str | None:
    """Return the error message if `model` fails on an input of `shape`, otherwise None."""
    with torch.random.fork_rng(devices=[]):
        try:
            _copy_and_initialise(model, shape)
        except UserError as error:
            return str(error)
    return None


def is_frozen(module: nn.Module) -> bool:
    requires_grad = [parameter.requires_grad for parameter in module.parameters()]
    return bool(requires_grad) and not any(requires_grad)


def has_frozen_features(model: UserModel) -> bool:
    with torch.random.fork_rng(devices=[]):
        return is_frozen(_resolve_module_pair(model)[0])


@contextlib.contextmanager
def wrap_input_errors(shape: tuple[int, ...]) -> Iterator[None]:
    """Convert an exception from a test forward pass on an input of `shape` into a one-line UserError."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # third-party modules raise arbitrary exception types
        inputs = f"images of {' x '.join(map(str, shape))}" if len(shape) > 1 else f"vectors of {shape[0]} values"
        raise UserError(f"the model does not accept {inputs}: {' '.join(str(error).split())[:200]}") from error


def _resolve_module_pair(model: UserModel) -> ModulePair:
    pair = model() if callable(model) and not isinstance(model, nn.Module) else model
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(m, nn.Module) for m in pair)):
        raise UserError(
            f"model must be a name, a pair of modules (features, head), or a function that returns one; "
            f"got {type(pair).__name__}"
        )
    return pair[0], pair[1]


def _copy_and_initialise(model: UserModel, shape: tuple[int, ...]) -> ModulePair:
    """Return a CPU copy of `model` after one forward pass, which initialises its lazy layers."""
    pair = _resolve_module_pair(model)
    # weight_norm stores a non-leaf tensor on its layer, which deepcopy rejects.
    attributes = (value for module in pair for layer in module.modules() for value in vars(layer).values())
    memo = {id(value): value.detach().clone() for value in attributes if isinstance(value, Tensor) and value.grad_fn}
    # deepcopy also rejects the uninitialised buffers of a lazy batch norm.
    lazy_buffers = (
        buffer for module in pair for buffer in module.buffers() if isinstance(buffer, nn.UninitializedBuffer)
    )
    memo |= {id(buffer): nn.UninitializedBuffer() for buffer in lazy_buffers}
    model_copy = nn.Sequential(*copy.deepcopy(pair, memo)).cpu().float()
    with evaluation_mode(model_copy), torch.no_grad(), wrap_input_errors(shape):
        _get_main_output(model_copy[1](_get_main_output(model_copy[0](torch.zeros(2, *shape)))))
    for module in model_copy:
        _set_training_mode(module)
    return model_copy[0], model_copy[1]


def _set_training_mode(module: nn.Module) -> None:
    """Set training mode on all submodules but frozen ones, so a frozen batch norm in eval() keeps its statistics."""
    if not is_frozen(module):
        module.training = True
        for child in module.children():
            _set_training_mode(child)

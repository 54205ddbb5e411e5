"""Batch-norm running statistics, which are updated only by a finite update."""

from collections.abc import Mapping

from torch import Tensor, nn

from fastda.engine.flat import FlatBuffer, create_counter
from fastda.kernels import private
from fastda.kernels.optim import average_step
from fastda.models.layers import Norm


class RunningStatistics:
    """Holds the running statistics of all `Norm` layers in one buffer, and stages each batch's values beside it."""

    def __init__(self, module: nn.Module, decay: float) -> None:
        norms = [(name, layer) for name, layer in module.named_modules() if isinstance(layer, Norm) and layer.training]
        buffers = {key: value for name, norm in norms for key, value in norm.named_buffers(name)}
        self.flat = FlatBuffer(buffers or {"": next(module.parameters()).new_zeros(1)})
        self.staged = self.flat.buffer.clone()
        self.staged_views = dict(zip(self.flat.tensors, self.flat.get_views(self.staged), strict=True))
        self.update_count = create_counter(self.staged)
        self.decay = decay

    def stage(self, batch_values: Mapping[Tensor, Tensor]) -> None:
        if len(batch_values) < len(self.staged_views):  # layers that did not run keep their running statistics
            self.staged.copy_(self.flat.buffer)
        private.foreach_copy_([self.staged_views[buffer] for buffer in batch_values], list(batch_values.values()))

    def step(self, is_finite: Tensor) -> None:
        average_step(self.flat.buffer, self.staged, count=self.update_count, commit=is_finite, decay=self.decay)
        self.update_count += is_finite

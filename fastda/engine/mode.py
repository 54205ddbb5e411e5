"""Execution modes of a step. They differ in speed, and numerically only by rounding error."""

from typing import NamedTuple, Self


class ExecutionMode(NamedTuple):
    graph: bool
    streams: bool
    conv: str  # a value of the `conv` setting
    kernels: bool  # False selects the PyTorch reference implementations

    def to_eager(self) -> Self:
        return self._replace(graph=False, streams=False)

    def list_kernel_fallbacks(self) -> list[Self]:
        """Return this mode, then the mode without the Triton convolution, then the mode without any Triton kernel."""
        cudnn = self._replace(conv="cudnn")
        return list(dict.fromkeys([self, cudnn, cudnn._replace(kernels=False)]))

    def list_scheduling_fallbacks(self) -> list[Self]:
        """Return this mode, then those without streams, without the graph and without both, from fastest to slowest."""
        return list(dict.fromkeys([self, self._replace(streams=False), self._replace(graph=False), self.to_eager()]))

    def list_missing_features(self, other: Self) -> list[str]:
        """Return the display names of the features that `other` enables and this mode disables."""
        features = {
            "the CUDA graph": other.graph and not self.graph,
            "streams": other.streams and not self.streams,
            "the Triton convolution": self.kernels and other.conv != self.conv,
            "the Triton kernels": other.kernels and not self.kernels,
        }
        return [name for name, is_missing in features.items() if is_missing]


EAGER_REFERENCE = ExecutionMode(graph=False, streams=False, conv="cudnn", kernels=False)

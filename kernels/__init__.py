"""Tensor operations, each implemented as Triton kernels and as a PyTorch reference."""

"""The fused losses: Triton kernels and their PyTorch reference implementations. `fastda.losses` is the public API."""

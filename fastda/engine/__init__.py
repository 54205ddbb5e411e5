"""Executes a method's training step: CUDA graph, streams, precision, optimisers and distributed training."""

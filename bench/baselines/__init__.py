"""Baseline implementations in plain PyTorch."""

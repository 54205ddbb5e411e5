"""Accuracy benchmarks."""

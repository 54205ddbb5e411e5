"""Benchmarks, and the checks of GPU code that need no GPU. Run each as `python -m bench.NAME`."""

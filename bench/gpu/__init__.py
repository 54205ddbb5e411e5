"""Checks of the GPU code, with and without a GPU."""

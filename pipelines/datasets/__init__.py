"""Readers that build a dataset from a name, a directory, a manifest, an array or a PyTorch Dataset."""

"""Dataset readers, and data loaders that deliver batches to the device."""

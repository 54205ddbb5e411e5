"""Data loaders that deliver batches to the device: resident, or streamed through a DataLoader or DALI."""

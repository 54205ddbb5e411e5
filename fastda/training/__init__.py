"""A training run: a `RunRequest` becomes a `PreparedRun`, which is trained and yields a `RunSummary`."""

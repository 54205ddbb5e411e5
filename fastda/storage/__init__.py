"""Files on disk: checkpoints, run directories and the cache."""

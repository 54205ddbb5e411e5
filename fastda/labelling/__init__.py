"""Labels that a user adds to target samples: their file, the random sample, and the accuracy that they imply."""

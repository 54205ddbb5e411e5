"""A synthetic table with an id, numbers, missing values, categories and labels."""

import numpy as np
import pandas as pd

FAST_SETTINGS = {"steps": 30, "width": 16, "lr": 0.01, "device": "cpu"}


def create_frame(seed=0, row_count=60, offset=0.0):
    """Return rows that are sorted by `label`, so that `patient_id` predicts it. `temperature` does, too."""
    random, labels = np.random.default_rng(seed), np.arange(row_count) * 2 // row_count
    columns = {
        "patient_id": np.arange(row_count) + 1000 * seed,
        "temperature": (36.5 + offset + 3 * labels + random.normal(0, 0.3, row_count)).round(2),
        "income": np.where(np.arange(row_count) % 6, random.normal(25_000, 5000, row_count).round(1), np.nan),
        "city": random.choice(["Oslo", "São Paulo", "Zürich"], row_count),
        "smoker": random.choice([True, False], row_count),
        "label": np.array(["healthy", "ill"])[labels],
    }
    return pd.DataFrame(columns)

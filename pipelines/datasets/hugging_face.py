"""Adapts the datasets of Hugging Face's `datasets` library, without importing it."""

from typing import Any

import numpy as np
from torch.utils.data import Dataset

from fastda.errors import UserError
from fastda.pipelines.datasets.classes import format_names
from fastda.pipelines.datasets.columns import LABEL_HEADINGS, normalize_heading


class HuggingFaceImages(Dataset[Any]):
    """Returns (image, label) from the rows of `data`. The label is None if there is no label column."""

    def __init__(self, data: Any, image_column: str) -> None:
        self.data, self.image_column = data, image_column
        candidates = [name for name in data.features if normalize_heading(name) in LABEL_HEADINGS]
        candidates = candidates or _list_columns(data, "ClassLabel")
        if len(candidates) > 1 and "label" not in candidates:
            raise UserError(f"any of {format_names(candidates)} may contain the labels; rename one to 'label'")
        self.label_column = "label" if "label" in candidates else next(iter(candidates), None)
        self.classes = getattr(data.features.get(self.label_column), "names", None)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        row = self.data[int(index)]
        return row[self.image_column], row.get(self.label_column)

    def read_labels(self) -> np.ndarray:
        """Return all labels, without decoding an image."""
        return np.array(self.data.select_columns(self.label_column).with_format(None)[:][self.label_column])


def is_hugging_face_dataset(data: Any) -> bool:
    return type(data).__module__.startswith("datasets.")


def convert_hugging_face_dataset(data: Any) -> Any:
    """Return a PyTorch Dataset if `data` has an image column, and otherwise a DataFrame with named classes."""
    if isinstance(data, dict):
        raise UserError(f"a {type(data).__name__} contains the splits {format_names(data)}; pass one of them")
    if not hasattr(data, "__len__"):
        raise UserError("a streaming dataset has no length; load it with streaming=False")
    if len(image_columns := _list_columns(data, "Image")) > 1:
        raise UserError(f"the dataset has the image columns {format_names(image_columns)}; remove all but one")
    if image_columns:
        return HuggingFaceImages(data, image_columns[0])
    frame = data.to_pandas()
    names = {name: dict(enumerate(data.features[name].names)) for name in _list_columns(data, "ClassLabel")}
    return frame.assign(**{name: frame[name].map(class_names) for name, class_names in names.items()})


def _list_columns(data: Any, feature_type: str) -> list[str]:
    return [name for name, feature in data.features.items() if type(feature).__name__ == feature_type]

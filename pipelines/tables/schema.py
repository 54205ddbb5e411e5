"""`TableSchema`: the stored mapping from a table's columns to a model's input vector."""

from typing import TypedDict

from fastda.pipelines.datasets.classes import format_names


class TableSchema(TypedDict):
    """The keys are stored in checkpoints and exports.

    A row's vector has the values of `numbers`, then a 0 or 1 per entry of `indicators`, then one per category.
    """

    columns: list[str]  # the source's columns in order, except for its label column
    is_named: bool  # False for an array, whose columns are named by their index
    label: str | None  # the name of the source's label column
    numbers: dict[str, float]  # by numeric column: the value that replaces a missing one
    indicators: list[str]  # the numeric columns that also have a missing-value indicator
    categories: dict[str, list[str]]  # by categorical column: the normalised values that are one-hot encoded
    ignored: dict[str, str]  # by unused column: the reason


def describe_schema(schema: TableSchema) -> str:
    parts = [f"{len(schema['numbers']):,} numeric and {len(schema['categories']):,} categorical columns"]
    parts += [f"labels in {schema['label']!r}"] * (schema["label"] is not None)
    parts += [f"ignored: {format_names(schema['ignored'], 8)}"] * bool(schema["ignored"])
    return "; ".join(parts)

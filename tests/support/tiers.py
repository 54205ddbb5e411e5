"""Assigns the costly parameters of a test to the extended tier."""

import pytest


def mark_extended(values, extended_values):
    """Return `values` as pytest parameters, with the mark `extended` on those in `extended_values`."""
    return [pytest.param(value, marks=[pytest.mark.extended] * (value in extended_values)) for value in values]

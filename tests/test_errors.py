"""Helpers for error messages."""

import pytest

from fastda.errors import get_first_line


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("\n  first\nsecond", "first"),
        ("loading failed:\n\tkey\nmore", "loading failed: key"),
        ("", "OSError"),
        ("x" * 300, "x" * 200),
    ],
    ids=["leading whitespace", "trailing colon", "empty", "truncated"],
)
def test_get_first_line_returns_one_non_empty_line(message, expected):
    assert get_first_line(OSError(message)) == expected

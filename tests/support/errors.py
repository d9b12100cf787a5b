"""Assertions on the structured code of an error."""

import pytest

import burnish


def raises_code(code, error_type=burnish.BurnishError, match=None):
    """Like `pytest.raises`, for an error whose `code` is `code`. `match` is for the names that it must mention."""
    return pytest.raises(error_type, match=match, check=lambda error: error.code == code)

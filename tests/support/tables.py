"""Marks the rows of a test table that CI leaves to `make test-full`."""

import pytest


def full_only(*cases):
    """Returns the cases as parameters with the `full` mark. A tuple holds the arguments of one case."""
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.full) for case in cases]


def covering(table, *in_ci):
    """Returns every case of `table` as a parameter. Those that are not in `in_ci` get the `full` mark."""
    assert all(case in table for case in in_ci)
    return [*in_ci, *full_only(*(case for case in table if case not in in_ci))]

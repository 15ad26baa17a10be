"""Trials that have a short form for `make test`, and a long one for `make soak`."""

import pytest


def trial(name, *, short, long):
    """Passes the test its size, in the parameter `name`."""
    soak = [pytest.mark.soak, pytest.mark.timeout(900)]
    return pytest.mark.parametrize(name, [short, pytest.param(long, marks=soak)])

import pytest

import stallwatch


@pytest.fixture
def instrumented():
    """`instrument()` for the length of one test. Its value is the function that undoes it."""
    undo = stallwatch.instrument()
    yield undo
    undo()

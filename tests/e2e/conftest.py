import os

import pytest

from tests.sharing import all_cores


@pytest.fixture(scope="module", autouse=True)
def whole_machine():
    """A server is a dozen processes that mostly wait, and it sizes itself by the cores that it may use."""
    if not all_cores():
        yield
        return
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, all_cores())
    yield
    os.sched_setaffinity(0, own)

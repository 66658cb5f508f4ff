import os

import pytest

from tests.support.processes import ENVIRONMENT


@pytest.fixture(autouse=True)
def commands_find_the_back_end(monkeypatch):
    """hack/backends provides it through PYTHONPATH."""
    monkeypatch.setitem(
        ENVIRONMENT, "PYTHONPATH", os.pathsep.join([ENVIRONMENT["PYTHONPATH"], os.environ["PYTHONPATH"]])
    )

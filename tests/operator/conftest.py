import os
import sys

import pytest

from hack.generate import find_tool

# They import kopf, which needs 3.11.
collect_ignore = ["test_any_order.py", "test_scheduling.py"] if sys.version_info < (3, 11) else []


def _tool(name):
    found = find_tool(name)
    if not found:
        reason = f"needs {name}: put it on the PATH, or run `hack/cluster install`"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    return found


@pytest.fixture
def helm():
    return _tool("helm")


@pytest.fixture
def promtool():
    return _tool("promtool")

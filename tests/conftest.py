import os

import pytest

# No test, and no process that one starts, may look for credentials or a bucket anywhere but on this machine.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ENDPOINT_URL="http://127.0.0.1:9")


@pytest.fixture
def registry():
    """The strategy registry, put back as it was afterwards."""
    from kubetrain import StrategyRegistry

    before = dict(StrategyRegistry)
    yield StrategyRegistry
    StrategyRegistry.clear()
    StrategyRegistry.update(before)

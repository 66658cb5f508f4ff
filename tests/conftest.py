import pytest


@pytest.fixture
def registry():
    """The strategy registry, put back as it was afterwards."""
    from kubetrain import StrategyRegistry

    before = dict(StrategyRegistry)
    yield StrategyRegistry
    StrategyRegistry.clear()
    StrategyRegistry.update(before)

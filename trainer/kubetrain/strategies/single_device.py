"""One process on one device."""

from kubetrain.strategies.registry import Registry
from kubetrain.strategies.strategy import Strategy


class SingleDeviceStrategy(Strategy):
    replicates_state = True
    sums_in_order = True

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("single_device", cls, "One process on one device")

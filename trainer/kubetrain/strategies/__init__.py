"""Strategies: who starts the processes, on which devices, and what is sharded."""

from pathlib import Path

from kubetrain.strategies.registry import call_register_strategies

for _module in ("single_device", "ddp", "dp", "sharded", "mesh", "deepspeed", "horovod", "xla"):
    call_register_strategies(Path(__file__).parents[2], f"{__name__}.{_module}")

"""From a strategy's name and the devices asked for to a configured strategy, or to a refusal."""

import functools
import importlib.metadata
import importlib.util
import logging
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from kubetrain.api.construct import check_arguments
from kubetrain.api.enums import DeviceType, DistributedType
from kubetrain.api.errors import FieldError, did_you_mean
from kubetrain.api.spec.training import TrainingFields
from kubetrain.distributed import cuda
from kubetrain.distributed.world import World
from kubetrain.plugins.precision import precision_for
from kubetrain.strategies.registry import StrategyRegistry, call_register_strategies
from kubetrain.strategies.strategy import Strategy

ENTRY_POINTS = "kubetrain.strategies"

log = logging.getLogger("kubetrain")


@functools.cache
def register_entry_points() -> None:
    """Let installed packages add theirs. Each entry point names a module."""
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINTS):
        try:
            call_register_strategies(sys.prefix, entry_point.module)
        except Exception as error:
            log.warning(f"The strategies in {entry_point.module} did not load: {type(error).__name__}: {error}")


def registered_name(name: str) -> str:
    """The name as the registry spells it."""
    if name not in StrategyRegistry:
        register_entry_points()
    spellings = [known for known in StrategyRegistry if known.lower() == name.lower()]
    if not spellings:
        known = ", ".join(sorted(StrategyRegistry))
        hint = did_you_mean(name, StrategyRegistry)
        raise FieldError(("strategy",), f'no strategy named "{name}".{hint} The known strategies are: {known}.')
    return name if name in spellings else spellings[0]


def missing_modules(kind: type) -> list[str]:
    return [module for module in getattr(kind, "requires", ()) if importlib.util.find_spec(module) is None]


def select(settings: TrainingFields, accelerator: DeviceType, devices: int | None, given: Strategy | None) -> Strategy:
    """`given` is an instance to use instead of the name in `settings`."""
    name = type(given).__name__ if given else registered_name(settings.strategy)
    if name == "auto":
        name = _in_place_of_auto(settings, accelerator, devices or 1)
    _check_accelerator(name, type(given) if given else StrategyRegistry[name]["strategy"], accelerator)
    strategy = given or _build(name, settings.strategy_options)
    strategy.accelerator, strategy.is_deterministic = accelerator, settings.deterministic
    if settings.deterministic and not strategy.sums_in_order:
        raise FieldError(
            ("deterministic",),
            f"the sums of {name} depend on how the work is divided. Write ddp, ddp_sharded, fsdp or hsdp.",
        )
    if name == "auto":
        strategy.spawns = True
    device_type = strategy.device_type or ("cuda" if accelerator == DeviceType.GPU else "cpu")
    if settings.compile and device_type == "xla":
        raise FieldError(("compile",), f"{name} compiles every step by itself. Remove this.")
    world = _world_for(strategy, device_type, devices or 1)
    precision = precision_for(settings.precision, settings.amp, device_type)
    strategy.configure(name, world, precision, settings.gradient_clip)
    strategy.check()
    if device_type == "cuda":
        cuda.check_count(world.local_size, len(world.devices))
    _check_launch(strategy, devices)
    if device_type == "cuda" and (World.is_launched() or world.size == 1):
        cuda.start(world.device)  # Before the task is built, for it may call .cuda() itself.
        if precision.dtype is torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
            raise FieldError(("precision",), "this GPU has no bf16. Write fp16 or fp32.")
    return strategy


def _in_place_of_auto(settings: TrainingFields, accelerator: DeviceType, devices: int) -> str:
    """`auto` is also an entry of the registry, which serves launched processes and takes options."""
    if accelerator == DeviceType.TPU:
        return "tpu_spawn"
    if settings.strategy_options or World.is_launched():
        return "auto"
    return "ddp_spawn" if devices > 1 else "single_device"


def _world_for(strategy: Strategy, device_type: str, devices: int) -> World:
    """Where the processes have yet to be started, it has the size that they will make."""
    if strategy.drives_all_devices:
        return World.of_this_process(device_type, devices)
    world = World.of_this_process(device_type, 1)
    return world if World.is_launched() else replace(world, size=devices, local_size=devices)


def _build(name: str, options: Mapping[str, Any]) -> Strategy:
    kind, preset = StrategyRegistry[name]["strategy"], StrategyRegistry[name]["init_params"]
    if not (isinstance(kind, type) and issubclass(kind, Strategy)):
        raise FieldError(("strategy",), f'"{name}" is registered as {kind!r}, which is not a kubetrain.Strategy.')
    if missing := missing_modules(kind):
        how = kind.how_to_install or f"pip install {' '.join(missing)}"
        raise FieldError(("strategy",), f"{name} needs a package that is not installed: {how}")
    return kind(**check_arguments(kind, options, ("strategyOptions",), preset))


def _check_accelerator(name: str, kind: type, accelerator: DeviceType) -> None:
    if accelerator == DeviceType.TPU and getattr(kind, "device_type", None) is None:
        raise FieldError(("strategy",), f"{name} would leave the TPU idle. Write tpu_spawn, or remove strategy.")
    if accelerator == DeviceType.IPU and kind.__module__.startswith("kubetrain.strategies."):
        raise FieldError(
            ("strategy",),
            "a task on an IPU needs a strategy registered by your image, and the built-in ones would leave the IPU "
            "idle. Register one that uses Graphcore's PopTorch and name it here, or write script or command.",
        )


def _check_launch(strategy: Strategy, devices: int | None) -> None:
    world, kind = strategy.world, DistributedType.from_str(str(strategy.distributed_backend))
    if World.is_launched():
        if devices and not strategy.drives_all_devices and devices != world.local_size:
            started = f"{world.local_size} process(es) were started on this machine"
            raise FieldError(
                ("devices",), f"{devices} were asked for, but {started}. Make them agree, or remove devices."
            )
    elif _is_interactive() and kind and not kind.is_interactive_compatible() and not strategy.spawns:
        usable = [str(each) for each in DistributedType.interactive_compatible_types() if each in StrategyRegistry]
        raise strategy.refusal(f"is not compatible with an interactive session. These are: {', '.join(usable)}.")
    elif world.size > 1 and not strategy.spawns:
        raise strategy.refusal(
            f"needs its {world.size} processes started for it, by `kubetrain run` or torchrun. "
            "With ddp_spawn or ddp_sharded_spawn, fit() starts them."
        )


def _is_interactive() -> bool:
    in_ipython = "IPython" in sys.modules and sys.modules["IPython"].get_ipython() is not None
    return in_ipython or hasattr(sys, "ps1") or bool(sys.flags.interactive)

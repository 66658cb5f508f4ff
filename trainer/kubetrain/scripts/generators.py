"""The random generators that a script draws from: the global ones, and those that a loader keeps for itself."""

import array
import json
import random
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy
import torch
from torch.utils.data import DataLoader

from kubetrain.distributed.torch_internals import forget_persistent_workers, has_persistent_workers

GlobalStates = list[bytes]

_PARTS_OF_A_LOADER = (
    *("sampler", "batch_sampler", "collate_fn", "data_collator", "dataset", "datasets", "transform", "transforms"),
    *("base_dataloader", "_dataloader", "_flattened", "iterable"),  # Of Accelerate, Fabric, Lightning and tqdm.
)
_PASS_COUNTERS = ("iteration", "_num_iter_calls")
"""Accelerate's and Fabric's loaders count their passes, and tell their samplers."""
_MOST_PARTS = 1000
GENERATORS = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)


class OwnGPU:
    device: ClassVar[torch.device | str] = "cuda"
    """That of the session's model, as a script need not have made it the current one."""


def global_states() -> GlobalStates:
    version, words, gauss = random.getstate()
    kind, keys, *rest = numpy.random.get_state()
    states = [
        array.array("I", words).tobytes(),
        keys.tobytes(),  # type: ignore[attr-defined]
        json.dumps([version, gauss, kind, rest]).encode(),
        torch.get_rng_state().numpy().tobytes(),
    ]
    return (
        [*states, torch.cuda.get_rng_state(OwnGPU.device).numpy().tobytes()] if torch.cuda.is_initialized() else states
    )


def set_global_states(states: GlobalStates) -> None:
    words, keys, notes, on_host, *on_gpu = states
    version, gauss, kind, rest = json.loads(notes)
    random.setstate((version, tuple(array.array("I", words)), gauss))
    numpy.random.set_state((kind, numpy.frombuffer(keys, numpy.uint32), rest[0], rest[1], rest[2]))
    torch.set_rng_state(_as_tensor(on_host))
    if on_gpu and torch.cuda.is_available():
        torch.cuda.set_rng_state(_as_tensor(on_gpu[0]), OwnGPU.device)


def state_of_generator(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return version, array.array("I", words).tobytes(), gauss
    return generator.bit_generator.state if isinstance(generator, numpy.random.Generator) else generator.get_state()


def set_generator(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(_as_tensor(state))
    elif isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(array.array("I", state[1])), state[2]))
    elif isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def state_of_loader(loader: object, *, with_epoch: bool = True) -> dict[str, Any]:
    """What the order and the draws of its next pass depend on, by the path of each attribute.

    A sampler's `epoch` is the script's to set, and so counts only for a pass that has begun.
    """
    state, counters = dict[str, Any](), (*_PASS_COUNTERS, *["epoch"] * with_epoch)
    for path, part in parts_of(loader):
        for name, value in vars(part).items():
            if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
                state[f"{path}.{name}"] = state_of_generator(value)
            elif name in counters and type(value) is int:
                state[f"{path}.{name}"] = value
        if _has_workers_for_good(part):
            state[path] = has_persistent_workers(part)
    return state


def set_loader(loader: object, state: dict[str, Any]) -> None:
    """This may draw from the global generators."""
    parts = list(parts_of(loader))
    for path, part in parts:
        if _has_workers_for_good(part) and state.get(path) != has_persistent_workers(part):
            iter(part) if state.get(path) else forget_persistent_workers(part)
    for path, part in parts:
        for name, value in list(vars(part).items()):
            if (saved := state.get(f"{path}.{name}")) is None:
                continue
            if type(saved) is int:
                setattr(part, name, saved)
            elif isinstance(value, GENERATORS):
                set_generator(value, saved)
            elif value is None and type(saved) is bytes:  # A sampler or a collator makes it at its first use.
                setattr(part, name, torch.Generator().set_state(_as_tensor(saved)))


def _has_workers_for_good(part: object) -> bool:
    return issubclass(type(part), DataLoader) and bool(vars(part).get("persistent_workers"))


def parts_of(loader: object) -> Iterator[tuple[str, Any]]:
    waiting, seen = [("loader", loader)], set[int]()
    while waiting and len(seen) < _MOST_PARTS:
        path, part = waiting.pop(0)
        if id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, list) and not path.endswith(("loader", "dataset", "sampler")):  # Those hold samples.
            waiting += [(f"{path}.{index}", each) for index, each in enumerate(part)]
        elif isinstance(attributes := getattr(part, "__dict__", None), dict):
            yield path, part
            waiting += [(f"{path}.{name}", attributes[name]) for name in _PARTS_OF_A_LOADER if name in attributes]


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)

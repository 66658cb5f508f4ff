"""Randomness is derived from where the run is, so none of it has to be saved."""

import contextlib
import hashlib
import pickle
import random
from collections.abc import Iterator

import numpy
import torch

_HASHER = hashlib.blake2b(digest_size=8)


def derive(seed: int, *place: int | str) -> int:
    """A 63-bit seed for one place in the run. Changing this would change the model of every resumed job."""
    hasher = _HASHER.copy()
    hasher.update(repr((seed, *place)).encode())
    return int.from_bytes(hasher.digest(), "little") >> 1


def seed_host(seed: int) -> None:
    """Seed torch's CPU generator, `random` and NumPy. `torch.manual_seed` visits every back end, and is far slower."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed & 0xFFFFFFFF)


def seed_device(seed: int, device: torch.device) -> None:
    seed_host(seed)
    if (kind := device.type) == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif kind == "xla":
        import torch_xla

        torch_xla.manual_seed(seed)


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    seed_host(seed)


def host_generator_states() -> object:
    """Equal at two moments if nothing has drawn on the host between them."""
    return torch.get_rng_state().tolist(), random.getstate(), pickle.dumps(numpy.random.get_state())


@contextlib.contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    """Our seeding must not leak to the caller, whose next random search would draw the same numbers each time."""
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    on_gpu = device.type == "cuda" and torch.cuda.is_initialized()
    try:
        with torch.random.fork_rng([device] if on_gpu else []):
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)

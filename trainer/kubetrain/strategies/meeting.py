"""The store at which ranks meet, hosted by rank 0 on a socket that its launcher opened."""

import contextlib
import os
from collections.abc import Iterator

import torch.distributed as dist


@contextlib.contextmanager
def hosting(listener: int | None) -> Iterator[None]:
    """Left to itself, torch would listen on every interface, and on a port that might have been taken meanwhile."""
    store = None
    if listener is not None and os.environ["WORLD_SIZE"] != "1":
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener)
    yield
    del store  # It serves for as long as something refers to it.

"""The processes that train together, and how they agree on small things."""

import atexit
import contextlib
import datetime
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist

from kubetrain.api.errors import MisconfigurationException
from kubetrain.distributed import cuda, torch_internals

T = TypeVar("T")

_aborting = threading.Lock()
_device_groups: list[Any] = []
"""Those that this process has made beside the default group."""


@dataclass
class World:
    """Agreements go through gloo on the host, so they never wait for a device."""

    timeout: ClassVar[datetime.timedelta | None] = None
    """How long a collective, or the ranks' meeting, may wait. None leaves it to torch."""

    devices: list[torch.device]
    """This process's devices: one, unless the strategy drives several."""
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    _host_group: Any = None

    @staticmethod
    def is_launched() -> bool:
        """Whether an agent, torchrun or the like has already started the processes."""
        return (dist.is_initialized() and dist.get_world_size() > 1) or {"RANK", "WORLD_SIZE"} <= os.environ.keys()

    @staticmethod
    def of_this_process(device_type: str, lanes: int) -> "World":
        rank, size, local_rank, local_size = 0, 1, 0, 1
        if World.is_launched():
            rank = dist.get_rank() if dist.is_initialized() else int(os.environ["RANK"])
            size = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
            local_rank = int(os.environ.get("LOCAL_RANK", rank))
            local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
        indices = range(local_rank * lanes, (local_rank + 1) * lanes)
        may_be_a_slice = device_type == "cuda" and lanes == 1 and World.is_launched()
        if device_type == "xla" or (may_be_a_slice and cuda.take_mig_slice(local_rank)):
            indices = range(1)  # The process sees no device but its own.
        devices = [torch.device("cpu") if device_type == "cpu" else torch.device(device_type, each) for each in indices]
        return World(devices, rank, size, local_rank, local_size)

    @property
    def device(self) -> torch.device:
        return self.devices[0]

    def join(self, *, even_alone: bool = False) -> None:
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            cuda.start(self.device)
        if not dist.is_initialized() and (self.size > 1 or even_alone):
            meeting: dict[str, Any] = {} if self.size > 1 else {"store": dist.HashStore()}
            # gloo beside NCCL serves the tensors that a strategy offloads to the host.
            backend = "cpu:gloo,cuda:nccl" if on_gpu and not cuda.mig_slices() else "gloo"
            dist.init_process_group(backend, rank=self.rank, world_size=self.size, timeout=self.timeout, **meeting)
            atexit.register(_leave)
            if on_gpu and self.size > self.local_size:
                cuda.warn_if_rdma_is_unusable()
        self.make_host_group()

    def make_host_group(self) -> None:
        if self.size > 1 and self._host_group is None and dist.get_backend() != "gloo":
            self._host_group = dist.new_group(backend="gloo", timeout=self.timeout)

    def subgroup(self, members: list[list[int]]) -> Any:
        """All ranks give the same partition of the ranks, and each gets the group of its own part."""
        group, _ = dist.new_subgroups_by_enumeration(members, timeout=self.timeout)
        _device_groups.append(group)
        return group

    @functools.cached_property
    def in_background(self) -> "World":
        """The same ranks for a thread, whose collectives would cross with training's in any other group."""
        timeout = self.timeout or datetime.timedelta(days=1)
        return replace(self, _host_group=dist.new_group(backend="gloo", timeout=timeout) if self.size > 1 else None)

    def sum(self, numbers: Sequence[float]) -> list[float]:
        if self.size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        dist.all_reduce(tensor, group=self._host_group)
        return tensor.tolist()

    def largest(self, number: int) -> int:
        tensor = torch.tensor([number], device="cpu")
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self._host_group)
        return int(tensor)

    def stack(self, row: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor on the host, all of one shape, on every rank."""
        table = row.new_empty(self.size, *row.shape)
        dist.all_gather(list(table), row, self._host_group)
        return table

    def stack_in_place(self, row: torch.Tensor) -> torch.Tensor:
        """The same as a DTensor, of which each rank holds its own row."""
        if self.size == 1:
            return row[None]
        from torch.distributed.tensor import DTensor, Shard

        return DTensor.from_local(row[None], self._host_mesh, [Shard(0)], run_check=False)

    @functools.cached_property
    def _host_mesh(self) -> Any:
        return dist.DeviceMesh.from_group(self._host_group or dist.group.WORLD, "cpu")  # type: ignore[arg-type]

    def barrier(self) -> None:
        """Waits for as long as a download or an export may take, which is longer than any step."""
        self.in_background.sum([0])

    def confirm_device_collectives(self) -> None:
        """Raise unless the device's collectives so far were whole, on all ranks.

        An aborted NCCL collective ends without an error, and leaves stale bytes. A rank shuts its host connections
        before it aborts, so a vote that follows the collective fails everywhere.
        """
        if self.size > 1:
            if self.device.type == "cuda":
                torch.cuda.current_stream(self.device).synchronize()
            self.sum([0])

    def all_have(self, digest: int) -> bool:
        """Whether its lowest 40 bits are the same on all ranks."""
        own = comparable(digest)
        return self.sum(own) == [self.size * each for each in own]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._host_group)
        return values

    def gather_on_first(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and none on the others."""
        values = [value] * (0 if self.rank else self.size)
        if self.size > 1:
            dist.gather_object(value, values or None, 0, self._host_group)
        return values

    def broadcast(self, value: Any, source: int) -> Any:
        received = [value]
        if self.size > 1:
            dist.broadcast_object_list(received, source, self._host_group)
        return value if self.rank == source else received[0]

    def transfer(self, tensor: torch.Tensor, sender: int, receiver: int) -> None:
        """Only those two call this."""
        if self.rank == sender:
            dist.send(tensor, receiver, self._host_group)
        else:
            dist.recv(tensor, sender, self._host_group)

    def exchange(self, sent: Mapping[int, torch.Tensor], received: Mapping[int, torch.Tensor], *, tag: int = 0) -> None:
        """Tensors on the host, by the other rank's number. Only those that have any call this."""
        requests = [dist.irecv(tensor, rank, self._host_group, tag) for rank, tensor in received.items()]
        requests += [dist.isend(tensor, rank, self._host_group, tag) for rank, tensor in sent.items()]
        for request in filter(None, requests):
            request.wait()

    def pass_on(self, data: bytes, shift: int) -> bytes:
        """All ranks send theirs so many ranks further, round the end."""
        if not shift:
            return data
        receiver, sender = (self.rank + shift) % self.size, (self.rank - shift) % self.size
        received = torch.empty(self.gather(len(data))[sender], dtype=torch.uint8, device="cpu")
        self.exchange({receiver: torch.frombuffer(bytearray(data), dtype=torch.uint8)}, {sender: received})
        return received.numpy().tobytes()

    def spread(self, data: torch.Tensor | None, size: int, sender: int, chain: Sequence[int] | None) -> torch.Tensor:
        """The sender's bytes, over the devices' own network: on all ranks, or from one to the next along a chain."""
        device = self.device if "nccl" in dist.get_backend() else torch.device("cpu")
        data = torch.empty(size, dtype=torch.uint8, device=device) if data is None else data.to(device)
        if chain is None:
            dist.broadcast(data, sender)
            return data
        place = chain.index(self.rank)
        for operation, other in ((dist.irecv, place - 1), (dist.isend, place + 1)):
            if 0 <= other < len(chain):  # As a batch, or NCCL would keep a communicator for each pair.
                for request in dist.batch_isend_irecv([dist.P2POp(operation, data, chain[other])]):
                    request.wait()
        return data

    def by_first(self, action: Callable[[], T], sharing: type[Exception] = MisconfigurationException) -> T:
        """Rank 0 acts while the others wait. All get its result, or its refusal, or its error of that kind."""
        result: Any = None
        error = None
        try:
            result = action() if self.rank == 0 else None
        except (MisconfigurationException, sharing) as raised:
            error = raised
        shared: T
        shared, error = self.broadcast((result, error), 0)
        if error:
            raise error
        return shared


@contextlib.contextmanager
def hosting_rendezvous(listener: int | None) -> Iterator[None]:
    """On rank 0: serve the store at which the ranks meet, on a socket that the launcher has opened.

    Left to itself, torch would listen on every interface, and on a port that might have been taken meanwhile.
    """
    store = None
    if listener is not None and os.environ["WORLD_SIZE"] != "1":
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener)
    yield
    del store  # It serves for as long as something refers to it.


def abort_device_collectives() -> None:
    """NCCL does not notice that a peer has died: its kernels spin until their communicator is aborted."""
    with _aborting:
        if dist.is_initialized() and "nccl" in dist.get_backend():
            torch_internals.abort_process_groups([dist.group.WORLD, *_device_groups])
            atexit.unregister(_leave)


def comparable(digest: int) -> list[int]:
    """Numbers whose sums over the ranks show, on all of them, whether all have the same digest.

    The mean of the squares is the square of the mean only for equal numbers. Ten bits at a time keep the sums exact.
    """
    return [(digest >> shift & 1023) ** power for shift in (0, 10, 20, 30) for power in (1, 2)]


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()

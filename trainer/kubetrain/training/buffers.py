"""Undoes what a forward pass did to a model's state, such as BatchNorm's statistics or a metric's counts.

A small buffer is copied before each pass, and sent from rank 0 after it. A large one is most often a constant, such as
a mask or a table. So it is only watched, and is treated like a small one once it has changed on any rank. So is one
that is not dense. A module's extra state is copied too, and sent whenever the ranks' differ.
"""

from typing import Any

import torch
from torch import Tensor, nn

from kubetrain.data.transfer import is_plain_tensor
from kubetrain.distributed import torch_internals
from kubetrain.reporting import is_metric
from kubetrain.state.copies import copy_of
from kubetrain.state.splitting import Weights, can_be_saved, split
from kubetrain.state.tensor_forms import copy_into, is_dense
from kubetrain.strategies.strategy import Strategy, saved_buffer_places
from kubetrain.training.extra_state import ExtraStates

_LEAST_WATCHED_BYTES = 2**16

_Place = tuple[nn.Module, str]
"""A buffer is known by its place, because a module may put a new tensor under the same name."""


def _is_worth_watching(buffer: Tensor) -> bool:
    if not is_dense(buffer):
        return can_be_saved(buffer)
    return is_plain_tensor(buffer) and buffer.device.type != "xla" and buffer.nbytes >= _LEAST_WATCHED_BYTES


def _copy(value: Any) -> Any:
    """A subclass's own `clone` need not be exact: NF4's quantizes anew."""
    if not isinstance(value, Tensor):
        return list(value)
    if type(value) is Tensor or is_dense(value) or not can_be_saved(value):
        return value.detach().clone()
    return copy_of(Weights(it=value))["it"]


def _is_unchanged(buffer: Any, copy: Tensor) -> bool:
    """A tensor's own count of its writes would not do: it misses BatchNorm's, and all that go through `.data`."""
    if not is_dense(copy):
        (notes, parts), (copied_notes, copied_parts) = split(Weights(it=buffer)), split(Weights(it=copy))
        return notes == copied_notes and all(map(torch.equal, parts.values(), copied_parts.values()))
    if not is_plain_tensor(buffer) or (buffer.dtype, buffer.device) != (copy.dtype, copy.device):
        return False
    has_same_layout = (buffer.shape, buffer.stride()) == (copy.shape, copy.stride())
    is_same_view = has_same_layout and buffer.storage_offset() == copy.storage_offset()
    return (is_same_view and torch_internals.is_still_shared(buffer, copy)) or torch.equal(buffer, copy)


class BufferCopy:
    def __init__(self, model: nn.Module, *, shares_memory: bool = True, with_metrics: bool = True) -> None:
        """A write to shared memory moves the buffer, and a CUDA graph would go on using its old address. So only the
        copy that is taken before the first iteration `shares_memory` with the large buffers.
        """
        self._copy_of_large = torch_internals.lazy_copy if shares_memory else lambda each: each.detach().clone()
        self._buffers = saved_buffer_places(model)
        metrics = filter(is_metric, model.modules() if with_metrics else ())
        self.places = self._buffers + [(each, name) for each in metrics for name in vars(each).get("_defaults", ())]
        self._extra_states = extra if (extra := ExtraStates(model)).modules else None
        self.is_needed = bool(self.places or self._extra_states)
        self._copies: dict[_Place, Any] = {}
        self._constants: dict[_Place, Tensor] | None = None
        """The large buffers that have not changed since the first `take`, each with a copy."""
        self._unshared: list[_Place] = []
        """The large buffers that no rank had changed at the last `share`. The same on all ranks."""

    def take(self) -> None:
        if self._constants is None:
            self._unshared = [place for place in self._buffers if _is_worth_watching(getattr(*place))]
            large = {place: getattr(*place) for place in self._unshared}
            self._constants = {
                place: self._copy_of_large(each) if is_dense(each) else _copy(each) for place, each in large.items()
            }
        self._notice_changes()
        values = {place: getattr(*place) for place in self.places if place not in self._constants}
        self._copies = {place: _copy(each) for place, each in values.items()}
        if self._extra_states:
            self._extra_states.take()

    def share(self, strategy: Strategy) -> None:
        """Rank 0's buffers are the ones that get saved, so they are the ones to train with.

        Call this between `take` and the vote. If the broadcast is aborted, the vote fails and `put_back` follows.
        """
        if (world := strategy.world).size == 1:
            return
        if self._extra_states:
            self._extra_states.share(world)
        if self._unshared:
            self._notice_changes()
            changes = world.sum([place in self._copies for place in self._unshared])
            self._unshared = [place for place, count in zip(self._unshared, changes, strict=True) if not count]
        unshared = set(self._unshared)
        strategy.share([getattr(*place) for place in self._buffers if place not in unshared])

    def put_back(self) -> None:
        self._notice_changes()
        with torch.no_grad():
            for (module, name), copy in self._copies.items():
                now = getattr(module, name)
                if isinstance(now, Tensor) and (now.shape, now.layout) == (copy.shape, copy.layout):
                    copy_into(now, copy)
                else:
                    setattr(module, name, copy)
        if self._extra_states:
            self._extra_states.put_back()

    def _notice_changes(self) -> None:
        constants = self._constants or {}
        for place in [place for place, copy in constants.items() if not _is_unchanged(getattr(*place), copy)]:
            self._copies[place] = constants.pop(place)

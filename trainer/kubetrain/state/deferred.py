"""A pretrained weight that has not been read yet, so that a rank can later read only its own part.

It acts as a tensor on the CPU. Copies, casts, `stack` and `cat` stay unread. Any other use reads it: for a moment if
that only looks at the values, and for good if it writes to them or makes a view. So a constructor can do to it all that
it can do to a loaded weight, with the same result.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kubetrain.distributed import torch_internals
from kubetrain.state.lazy import read_whole
from kubetrain.state.origins import Origin

_aten = torch.ops.aten
_SAME_MEMORY = (_aten.detach.default, _aten.alias.default)
_NEED_NO_VALUES = (
    _aten.empty_like,
    _aten.zeros_like,
    _aten.ones_like,
    _aten.new_empty,
    _aten.new_zeros,
    _aten.new_ones,
)


@dataclass(eq=False)
class _Memory:
    """What a tensor shares with its `detach()` and its `.data`."""

    origin: Origin | None
    values: Tensor | None = None
    """Once these are here, they are what counts."""


class Deferred(Tensor):
    memory: _Memory

    @staticmethod
    def of(origin: Origin) -> "Deferred":
        return _on(_Memory(origin))

    @property
    def origin(self) -> Origin | None:
        """None once it has been changed."""
        origin, values = self.memory.origin, self.memory.values
        return origin if origin and (values is None or torch.equal(values, read_whole(origin))) else None

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        """torch's own setter would leave `memory` as it was."""
        is_alike = (new.shape, new.dtype, new.device) == (self.shape, self.dtype, self.device)
        origin = self.memory.origin if is_alike else None  # It may get the values that it had.
        self.memory = new.memory if isinstance(new, Deferred) else _Memory(origin, new.detach())
        vars(Tensor.__base__)["data"].__set__(self, _on(self.memory))

    def read(self, *, for_good: bool = False) -> Tensor:
        memory = self.memory
        if memory.values is not None:
            return memory.values
        assert memory.origin
        values = read_whole(memory.origin)
        memory.values = values if for_good else None
        return values

    def numpy(self, *, force: bool = False) -> Any:
        return self.read(for_good=True).numpy(force=force)

    def tolist(self) -> Any:
        return self.read().tolist()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_internals.without_subclass_functions():  # torch's own would turn each result into this class.
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if operator in _SAME_MEMORY:
            return _on(args[0].memory)
        if origin := _unread_result(operator, args, kwargs):
            return Deferred.of(origin)
        if operator.overloadpacket in _NEED_NO_VALUES:
            return operator(torch.empty(args[0].shape, dtype=args[0].dtype, device="cpu"), *args[1:], **kwargs)
        shared = torch_internals.written_or_viewed(operator)

        def loaded(value: Any, for_good: bool) -> Any:
            if isinstance(value, list | tuple):
                return [loaded(each, for_good) for each in value]
            return value.read(for_good=for_good) if isinstance(value, Deferred) else value

        given = [loaded(each, place in shared) for place, each in enumerate(args)]
        return operator(*given, **{name: loaded(each, name in shared) for name, each in kwargs.items()})


def _on(memory: _Memory) -> Deferred:
    like: Any = memory.origin if memory.values is None else memory.values
    strides = list(torch.empty(like.shape, device="meta").stride() if memory.values is None else like.stride())
    device = torch.device("cpu") if memory.values is None else like.device
    tensor: Any = torch_internals.make_wrapper(Deferred, device, list(like.shape), strides, 0, like.dtype, False)
    tensor.memory = memory
    return tensor  # type: ignore[no-any-return]


def _unread(tensor: object) -> Origin | None:
    return tensor.memory.origin if isinstance(tensor, Deferred) and tensor.memory.values is None else None


def _unread_result(operator: Any, args: Any, kwargs: dict[str, Any]) -> Origin | None:
    if (operator is _aten.clone.default or torch_internals.is_cast(operator)) and (origin := _unread(args[0])):
        stays = torch.device(kwargs.get("device") or "cpu").type == "cpu" and not kwargs.get("pin_memory")
        is_plain = kwargs.get("memory_format") in (None, torch.preserve_format, torch.contiguous_format)
        return origin.cast(kwargs.get("dtype") or origin.dtype) if stays and is_plain else None
    if operator in (_aten.cat.default, _aten.stack.default):
        parts, stacks = [origin for each in args[0] if (origin := _unread(each))], operator is _aten.stack.default
        if len(parts) == len(args[0]) and (parts[0].shape or stacks):
            dimension = (args[1] if len(args) > 1 else 0) % (len(parts[0].shape) + stacks)
            return Origin.joined([each.unsqueezed(dimension) if stacks else each for each in parts], dimension)
    return None


def holds_deferred(model: nn.Module) -> bool:
    return any(isinstance(each, Deferred) for each in model.parameters())


def settle_changed(model: nn.Module) -> dict[str, Origin]:
    """Make plain tensors of the buffers, and of the weights that were changed. Returns the others' origins by name."""
    origins = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if isinstance(tensor, Deferred):
            if isinstance(tensor, nn.Parameter) and (origin := tensor.origin):
                origins[name] = origin
            else:
                _become(tensor, tensor.read())
    return origins


def allocate(model: nn.Module, device: torch.device) -> None:
    """Give its deferred weights memory with no values. What is never written takes up none on the host."""
    for tensor in model.parameters():
        if isinstance(tensor, Deferred):
            _become(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device=device))


def _become(tensor: Deferred, values: Tensor) -> None:
    """In place, so that ties hold, and whatever else refers to it."""
    plain = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values.detach()
    vars(plain).update({name: each for name, each in vars(tensor).items() if name not in ("memory", "_is_param")})
    torch.utils.swap_tensors(tensor, plain)

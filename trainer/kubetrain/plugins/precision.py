"""The precision plugins. None changes the type in which the task's own weights, and so its checkpoints, are stored."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kubetrain.api.enums import AMPType
from kubetrain.api.errors import FieldError
from kubetrain.distributed.torch_internals import is_batch_norm, tensor_tables
from kubetrain.plugins.plugin import Plugin
from kubetrain.plugins.stand_ins import stand_ins

GROWTH_INTERVAL = 2000


@dataclass
class LossScale:
    """Keeps small fp16 gradients from rounding to zero. It follows the vote, so no device is read for it."""

    value: float = 2.0**16
    good_steps: int = 0

    def update(self, finite: bool) -> None:
        self.good_steps = self.good_steps + 1 if finite else 0
        if not finite:
            self.value = max(self.value / 2, 1.0)
        elif self.good_steps == GROWTH_INTERVAL:
            self.value, self.good_steps = self.value * 2, 0


class Precision(Plugin):
    """fp32: the task runs as written."""

    dtype = torch.float32
    loss_scale: LossScale | None = None
    model_dtype: torch.dtype | None = None
    """The type that the weights have during a pass, if it is not their own."""

    def connect(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        pass

    def pass_context(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Entered around a forward pass and its backward pass, which may run parts of the forward pass again."""
        return contextlib.nullcontext()


class Autocast(Precision):
    """`amp: native`: torch picks the type for each operation."""

    def __init__(self, dtype: torch.dtype, device_type: str) -> None:
        self.dtype, self.device_type = dtype, device_type
        self.loss_scale = LossScale() if dtype is torch.float16 else None

    def train_step_context(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self.device_type, self.dtype)

    val_step_context = test_step_context = train_step_context


class MasterWeights(Autocast):
    """`amp: apex`: what apex's level O2 was. The model runs on half-precision copies of fp32 master weights.

    The copies are part of the graph, so gradients arrive at the masters. Inputs are halved as they enter a layer, and
    not in the batch, which also holds the targets. Autocast stays on, for O2 also computed the loss in fp32.
    """

    def __init__(self, dtype: torch.dtype, device_type: str) -> None:
        super().__init__(dtype, device_type)
        self.model_dtype = dtype

    @contextlib.contextmanager
    def pass_context(self, model: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in model.modules():
                if any(tensor_tables(layer, buffers=False)) and not any(layer.children()) and not is_batch_norm(layer):
                    stack.enter_context(layer.register_forward_pre_hook(self._halve_inputs))
            with stand_ins(model, self._halve_weight):
                yield

    def _halve_weight(self, module: nn.Module, weight: Tensor) -> Tensor:
        # A sharding strategy gathers its shards in half precision by itself.
        return weight if hasattr(weight, "to_local") or is_batch_norm(module) else self._halve(weight)

    def _halve_inputs(self, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(self._halve(each) if isinstance(each, Tensor) else each for each in inputs)

    def _halve(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype) if tensor.dtype is torch.float32 else tensor


def precision_for(precision: str, amp: str, device_type: str) -> Precision:
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision.lower()]
    if dtype is torch.float32:
        if amp == AMPType.APEX:
            raise FieldError(
                ("amp",), "apex means a half-precision model. Set precision to fp16 or bf16, or remove amp."
            )
        return Precision()
    return (MasterWeights if amp == AMPType.APEX else Autocast)(dtype, device_type)

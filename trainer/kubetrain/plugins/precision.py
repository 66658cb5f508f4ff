"""The precision plugins. Under each of them the task's own weights, and so its checkpoints, stay in fp32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from kubetrain.api.enums import AMPType
from kubetrain.api.errors import FieldError
from kubetrain.plugins.loss_scale import LossScale
from kubetrain.plugins.plugin import Plugin
from kubetrain.plugins.stand_ins import stand_ins


class Precision(Plugin):
    """fp32: the task runs as written."""

    dtype = torch.float32
    loss_scale: LossScale | None = None
    model_dtype: torch.dtype | None = None
    """The type that weights and inputs have in the forward pass, if it is not their own."""

    def connect(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        self.model = model


class Autocast(Precision):
    """`amp: native`: torch picks the type for each operation."""

    def __init__(self, dtype: torch.dtype, device_type: str) -> None:
        self.dtype, self.device_type = dtype, device_type
        self.loss_scale = LossScale() if dtype is torch.float16 else None

    @contextmanager
    def train_step_context(self) -> Iterator[None]:
        with torch.autocast(self.device_type, self.dtype):
            yield

    val_step_context = test_step_context = train_step_context


class MasterWeights(Autocast):
    """`amp: apex`: what apex's level O2 was. The model runs on half-precision copies of fp32 master weights.

    The copies are part of the graph, so gradients arrive at the masters. Autocast stays on, for O2 also computed the
    loss in fp32.
    """

    def __init__(self, dtype: torch.dtype, device_type: str) -> None:
        super().__init__(dtype, device_type)
        self.model_dtype = dtype

    @contextmanager
    def train_step_context(self) -> Iterator[None]:
        with stand_ins(self.model, self._halve), super().train_step_context():
            yield

    val_step_context = test_step_context = train_step_context

    def _halve(self, module: nn.Module, weight: Tensor) -> Tensor:
        # A sharding strategy gathers its shards in half precision by itself.
        is_master = weight.dtype is torch.float32 and not hasattr(weight, "to_local")
        return weight.to(self.dtype) if is_master and not isinstance(module, _BatchNorm) else weight


def precision_for(precision: str, amp: str, device_type: str) -> Precision:
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision.lower()]
    if dtype is torch.float32:
        if amp == AMPType.APEX:
            raise FieldError(
                ("amp",), "apex means a half-precision model. Set precision to fp16 or bf16, or remove amp."
            )
        return Precision()
    if (
        dtype is torch.bfloat16
        and device_type == "cuda"
        and torch.cuda.is_available()
        and not torch.cuda.is_bf16_supported()
    ):
        raise FieldError(("precision",), "this GPU has no bf16. Write fp16 or fp32.")
    return (MasterWeights if amp == AMPType.APEX else Autocast)(dtype, device_type)

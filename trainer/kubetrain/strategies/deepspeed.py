"""The DeepSpeed engine, with ZeRO stages 1 to 3.

The engine reduces, shards and steps. Precision, clipping and the finite check stay ours, and work on the engine's
gradient partitions, so that they mean what they mean under every other strategy.
"""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from kubetrain.api.enums import DistributedType
from kubetrain.distributed.vote import Verdict
from kubetrain.strategies import shardable
from kubetrain.strategies.deepspeed_state import EngineState
from kubetrain.strategies.gradients import Usage, leaves_of, unused
from kubetrain.strategies.registry import Registry
from kubetrain.strategies.strategy import ELEMENTWISE, Forward, Gradients, Root, Strategy, has_modes


class DeepSpeedStrategy(Strategy):
    distributed_backend = DistributedType.DEEPSPEED
    requires = ("deepspeed",)
    needs_process_group = True
    in_lockstep = True

    def __init__(self, stage: Literal[1, 2, 3] = 2, bucket_size: int = 50_000_000) -> None:
        self.stage, self.bucket_size = stage, bucket_size
        self._engine: Any = None

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("deepspeed", cls, "The DeepSpeed engine; stage 2 unless the option `stage` says otherwise")
        sharded = ("optimizer state", "gradients and optimizer state", "parameters, gradients and optimizer state")
        for stage, what in enumerate(sharded, start=1):
            registry.register(f"deepspeed_stage_{stage}", cls, f"DeepSpeed ZeRO-{stage}: {what} sharded", stage=stage)

    def check(self) -> None:
        if self.precision.dtype is torch.float16 and self.device.type == "cpu":
            raise self.refusal("cannot use fp16 on the CPU. Set precision to bf16 or fp32.")
        if self.precision.model_dtype and self.stage == 3:
            raise self.refusal("gathers its weights in fp32, so it cannot use apex. Set amp to native, or write fsdp.")

    def connect(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        if self.stage == 3:
            shardable.refuse_what_cannot_be_cut(model, self, cuts_rows=False)
            shardable.refuse_torchscript(model, self, takes_frozen_traces=False)
        shardable.make_contiguous(model)
        super().connect(model)

    def bind(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        super().bind(model, optimizers)
        if len(optimizers) != 1:
            raise self.refusal(f"needs exactly one optimizer, not {len(optimizers)}. Write ddp_sharded or fsdp.")
        if has_modes(optimizers[0]) or not any(kind.__name__ in ELEMENTWISE for kind in type(optimizers[0]).__mro__):
            raise self.refusal(
                f"cuts parameters into flat pieces, which would change what {type(optimizers[0]).__name__} computes. "
                f"Use one of {', '.join(ELEMENTWISE)}, or write ddp."
            )
        self._groups = [list(group["params"]) for group in optimizers[0].param_groups]
        self._trainable = [each for group in self._groups for each in group if each.requires_grad]
        self._check_trainable(model)
        self._flags = [parameter.requires_grad for parameter in self._parameters]
        self._usage = Usage(len(self._trainable))
        for number, parameter in enumerate(self._trainable):
            self._usage.watch(number, parameter)
        self._engine = self._start_engine(model, optimizers[0])
        self._state = EngineState(self._engine, optimizers[0], self._groups, self.stage)

    def clear_gradients(self, optimizer: Optimizer) -> None:
        if self._flags != [parameter.requires_grad for parameter in self._parameters]:
            raise self.refusal("cannot freeze or unfreeze parameters during a run. Write ddp_sharded or fsdp.")

    def train_pass(self, forward: Forward, last: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(last)
        self._engine.backward(self._forward(lambda: self._same_on_all_ranks(forward())), scale_wrt_gas=False)
        if not last:
            self._engine.step()  # Between boundaries this only counts.

    def evaluation_pass(self, forward: Forward) -> None:
        self._forward(forward)

    def forward_backward(self, *args: Any, **kwargs: Any) -> Gradients:
        return super().forward_backward(*args, **kwargs)._replace(used=self._usage.take())

    def after_vote(self, verdict: Verdict) -> bool:
        self._unused = unused(self._trainable, verdict)
        return False

    def gradients(self, optimizer: Optimizer) -> list[Tensor]:
        return [each for group in self._engine.optimizer.averaged_gradients.values() for each in group or ()]

    def gradient_norm(self, optimizer: Optimizer) -> Tensor:
        dist.all_reduce(squares := super().gradient_norm(optimizer).square().to(self.device))
        return squares.sqrt()

    def step(self, optimizer: Optimizer) -> None:
        if self.stage < 3:
            self._engine.optimizer.refresh_fp32_params()  # Or the step would undo what a hook did to the weights.
        with self._state.left_alone(self._unused):
            self._engine.step()

    def skip(self, optimizer: Optimizer) -> None:
        # The engine's own way to drop an iteration's gradients is to find an overflow in them.
        partitions = self.gradients(optimizer)
        for partition in partitions:
            partition.fill_(torch.nan)
        self._engine.step()
        for partition in partitions:
            partition.zero_()  # Stage 3 reuses them, and never rewrites their padding.

    @contextlib.contextmanager
    def unsharded(self, *, only_first: bool = False) -> Iterator[None]:
        with self._state.whole() if self._engine else contextlib.nullcontext():
            self.world.confirm_device_collectives()
            yield

    def weights(self, task: nn.Module) -> dict[str, Any]:
        return self._state.weights(task)

    def load_weights(self, task: nn.Module, weights: dict[str, Any]) -> None:
        with self.unsharded():
            task.load_state_dict(weights)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._state.optimizer_state()

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        self._state.load_optimizer_state(state)

    def parameter_groups(self, optimizer: Optimizer) -> list[list[Tensor]]:
        return self._groups

    def _check_trainable(self, model: nn.Module) -> None:
        if not self._trainable:
            raise self.refusal("has nothing to train: all the optimizer's parameters are frozen.")
        shardable.refuse_sparse_gradients(model, self)
        if any(each.element_size() > 4 for each in self._trainable):  # The engine would make them all fp32.
            shardable.refuse_mixed_types(model, [self._trainable], self, "the model")
        for name, each in model.named_parameters() if self.stage == 3 else ():
            # For half precision the engine keeps fp32 masters, which no checkpoint would hold.
            if each.requires_grad and each.dtype is not torch.float32:
                raise self.refusal(f"trains only fp32 weights, and {name} is {each.dtype}. Call .float() on it.")

    def _start_engine(self, model: nn.Module, optimizer: Optimizer) -> Any:
        os.environ.setdefault("DS_ACCELERATOR", self.device.type)
        os.environ.setdefault("LOCAL_RANK", "0")
        import deepspeed

        # DeepSpeed calls these on every pass, and the user can do nothing about it.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
        # Only inference uses this op, and building it takes minutes and a compiler.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        zero = {
            "stage": self.stage,
            "reduce_bucket_size": min(self.bucket_size, sum(each.numel() for each in self._trainable) + 64),
            "stage3_param_persistence_threshold": 0,
        }
        config = {
            "train_micro_batch_size_per_gpu": 1,  # Unused: the trainer weighs the micro-batches.
            "gradient_clipping": 0.0,  # Its default would clip at 1.
            "zero_allow_untested_optimizer": True,
            "zero_optimization": zero,
        }
        engine = deepspeed.initialize(model=(root := Root(model)), optimizer=optimizer, config=config)[0]
        # A loss function uses the task's own parameters outside any forward(), and maybe on one rank only.
        for parameter in model.parameters(recurse=False) if self.stage == 3 else ():
            deepspeed.zero.register_external_parameter(root, parameter)
        return engine

    def _forward(self, forward: Forward) -> Any:
        if self.stage == 3:
            # It would fetch ahead by its trace of an earlier pass: that fails when a pass uses other parameters, and
            # by default keeps up to a billion of them whole.
            coordinator = self._engine.optimizer._get_param_coordinator()
            if not coordinator.is_invalid_trace():
                coordinator._invalidate_trace()
        return self._engine(forward)

    def _same_on_all_ranks(self, loss: Tensor) -> Tensor:
        """The engine reduces gradients as they arrive, so all ranks must produce the same ones in the same order."""
        if self.world.size == 1:
            return loss
        reached = leaves_of(loss)
        counts = self.world.sum([parameter in reached for parameter in self._trainable])
        if all(count in (0, self.world.size) for count in counts):
            return loss
        if self.stage == 3:
            raise self.refusal("needs all ranks to use the same parameters in a pass. Write deepspeed_stage_2 or fsdp.")
        anywhere = [parameter for parameter, count in zip(self._trainable, counts, strict=True) if count]
        own = torch.autograd.grad(loss, anywhere, materialize_grads=True)
        return torch.stack(
            [(parameter * gradient).sum() for parameter, gradient in zip(anywhere, own, strict=True)]
        ).sum()

"""Bytes of parameters, gradients and optimizer state on a rank, under each strategy, beside the arithmetic.

    python benchmarks/sharding.py [STRATEGY[:PRECISION] ...]

The storage behind each tensor is counted once, between the forward and the backward pass of an iteration's second
micro-batch: the moment at which all three exist. The half-precision copies that autocast makes of the weights count as
parameters for as long as they live. Exits 1 if a figure is more than 10% off.
"""

import argparse
import contextlib
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import kubetrain as kt
from kubetrain.cli.table import print_table
from kubetrain.conformance.ranks import on_ranks

REPLICAS, DEVICES = 2, 2
N = REPLICAS * DEVICES
WIDTH, LAYERS = 96, 256  # Deep, so that the few layers that are whole while they compute do not count for much.

# In units of the model's size. AdamW has two moments; DeepSpeed's optimizer also has its own copy of its weights.
ARITHMETIC = {
    "ddp": (1, 1, 2),
    "ddp2": (DEVICES, 1, 2),  # One process, with a copy on each of its devices.
    "dp": (DEVICES, 1, 2),
    "ddp_sharded": (1 + 1 / N, 1 / N, 2 / N),
    "ddp_fully_sharded": (1 / N, 1 / N, 2 / N),
    "hsdp": (1 / DEVICES, 1 / DEVICES, 2 / DEVICES),
    "ddp:bf16": (1 + 1 / 2, 1, 2),
    "ddp_sharded:bf16": (1 / 2 + 1 / N, 1 / N, 2 / N),
    "ddp_fully_sharded:bf16": (1 / N, 1 / N, 2 / N),
    "hsdp:bf16": (1 / DEVICES, 1 / DEVICES, 2 / DEVICES),
    "deepspeed_stage_1": (1, 1, 3 / N),
    "deepspeed_stage_2": (1, 1 / N, 3 / N),
    "deepspeed_stage_3": (1 / N, 1 / N, 3 / N),
}


class Stack(kt.Task):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))

    def train_data(self) -> Any:
        return torch.randn(64, WIDTH)

    def compute_loss(self, batch: torch.Tensor) -> Any:
        return self.layers(batch).square().mean()

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def bytes_behind(tensors: Iterable[Any]) -> int:
    plain = (getattr(each, "_local_tensor", each) for each in tensors if isinstance(each, torch.Tensor))
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in plain}.values())


class HalfCopies(TorchDispatchMode):
    """No module refers to them: only autocast and the backward pass do."""

    def __init__(self) -> None:
        super().__init__()
        self._made: list[tuple[StorageWeakRef, int]] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function.name() == "aten::_to_copy" and result.shape in ((WIDTH, WIDTH), (WIDTH,)):
            self._made.append((StorageWeakRef(result.untyped_storage()), result.nbytes))
        return result

    def bytes_alive(self) -> int:
        return sum(size for storage, size in self._made if not storage.expired())


class Scales(kt.Plugin):
    trainer: kt.Trainer
    reading: tuple[int, int, int]

    def connect(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        self.at_rest = list(model.parameters())

    @contextlib.contextmanager
    def train_step_context(self) -> Iterator[None]:
        with HalfCopies() as copies:
            yield
        parameters, gradients, state = self.weigh()
        self.reading = parameters + copies.bytes_alive(), gradients, state

    def weigh(self) -> tuple[int, int, int]:
        strategy: Any = self.trainer.strategy
        parameters: list[Any] = [*self.at_rest, *self.trainer.task.parameters()]
        gradients = [each.grad for each in parameters if each.is_leaf]
        state = [value for slots in self.trainer.optimizers[0].state.values() for value in slots.values()]
        for unit in getattr(strategy, "_units", ()):
            for group in unit._get_fsdp_state()._fsdp_param_groups:
                parameters += [getattr(each, "_unsharded_param", None) for each in group.fsdp_params]
                gradients.append(group._partial_reduce_output)
        if engine := getattr(strategy, "_engine", None):
            zero = engine.optimizer
            parameters += [getattr(each, "ds_tensor", None) for each in self.at_rest]
            gradients += [each for group in getattr(zero, "all_grad_tensors", {}).values() for each in group or ()]
            gradients += [
                *strategy.gradients(self.trainer.optimizers[0]),
                getattr(zero, "grad_partitions_flat_buffer", None),
            ]
            state += list(self.trainer.optimizers[0].state)
        return bytes_behind(parameters), bytes_behind(gradients), bytes_behind(state)


def measure(row: str, devices: int | None) -> tuple[int, int, int]:
    strategy, _, precision = row.partition(":")
    scales = Scales()
    scales.trainer = kt.Trainer(
        Stack,
        strategy=strategy,
        precision=precision or "fp32",
        devices=devices,
        batch_size=2 * N,
        micro_batch_size=1,
        iterations=3,
        plugins=[scales],
    )
    scales.trainer.fit()
    return scales.reading


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("strategies", nargs="*", default=list(ARITHMETIC))
    arguments = parser.parse_args()
    size = LAYERS * (WIDTH + 1) * WIDTH * 4
    rows, worst = [("STRATEGY", "PARAMETERS", "GRADIENTS", "OPTIMIZER STATE")], 0.0
    for strategy in arguments.strategies:
        shape = {"dp": (1, 1), "ddp2": (REPLICAS, 1)}.get(strategy, (REPLICAS, DEVICES))
        lanes = DEVICES if strategy in ("dp", "ddp2") else None
        readings = on_ranks(partial(measure, strategy, lanes), *shape)
        pairs = [
            (max(each) / size, due) for each, due in zip(zip(*readings, strict=True), ARITHMETIC[strategy], strict=True)
        ]
        worst = max(worst, *(abs(found / due - 1) for found, due in pairs))
        rows.append((strategy, *(f"{found:.3f} ({due:.3f})" for found, due in pairs)))
    print(f"The fullest rank of {N}, in units of the model's {size / 2**20:.0f} MiB; the arithmetic in brackets.")
    print_table(rows)
    print(f"Largest deviation: {worst:.1%}")
    return int(worst > 0.1)


if __name__ == "__main__":
    sys.exit(main())

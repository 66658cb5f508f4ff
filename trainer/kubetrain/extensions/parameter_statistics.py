"""Reports the size of the weights."""

from collections import defaultdict

import torch
from torch.distributed.tensor import DTensor

from kubetrain.training.extension import PRIORITY_WRITER, Extension
from kubetrain.training.trainer import Trainer
from kubetrain.training.triggers import TriggerLike


class ParameterStatistics(Extension):
    """`weights/MODULE/mean`, `/std` and `/max_abs`, for each module down to `depth` dots in a parameter's name."""

    trigger: TriggerLike = (100, "iteration")
    priority = PRIORITY_WRITER

    def __init__(self, depth: int = 1) -> None:
        self._depth = max(depth, 1)

    def __call__(self, trainer: Trainer) -> None:
        weights, by_module = trainer.strategy.weights(trainer.task), defaultdict(list)
        for name, _ in trainer.task.named_parameters():
            weight = weights[name].detach().to(trainer.device)
            if (values := (weight.full_tensor() if isinstance(weight, DTensor) else weight).float()).numel():
                variance, mean = torch.var_mean(values, correction=0)
                summary = torch.stack([values.new_tensor(values.numel()), mean, variance, values.abs().max()])
                by_module[".".join(name.split(".")[: self._depth])].append(summary)
        for module, summaries in by_module.items():
            counts, means, variances, largest = torch.stack(summaries).T
            shares = counts / counts.sum()
            mean = shares @ means
            std = (shares @ (variances + (means - mean).square())).sqrt()
            for statistic, value in (("mean", mean), ("std", std), ("max_abs", largest.max())):
                trainer.observation[f"weights/{module}/{statistic}"] = value

"""The spec of a TrainingJob: one file for each group of fields."""

import math
from dataclasses import dataclass, fields
from typing import ClassVar

from kubetrain.api.fields import Rule, camel_case, default_of
from kubetrain.api.spec.lifecycle import LifecycleFields
from kubetrain.api.spec.pods import PodFields
from kubetrain.api.spec.training import SavingFields, TrainingFields
from kubetrain.api.spec.workload import WorkloadFields

_FINE_TUNE = "kubetrain.huggingface:FineTune"
_MESH_AXES = "tensor", "context", "expert", "replicate"
_ITS_LOCATIONS = "model", "data", "eval_data", "chat_template"


def _needs_a_task(name: str, default: object) -> Rule:
    return Rule(
        f"has(self.task) || !has(self.{camel_case(name)})",
        lambda spec: bool(spec.task) or getattr(spec, name) == default,
        f"{camel_case(name)} applies to a task only: remove it, or pass it to your program in args or in the command",
    )


@dataclass(frozen=True, kw_only=True)
class Spec(LifecycleFields, SavingFields, TrainingFields, PodFields, WorkloadFields):
    RULES: ClassVar[tuple[Rule, ...]] = (
        Rule(
            "!has(self.task) || has(self.epochs) || has(self.iterations)",
            lambda spec: not spec.task or bool(spec.epochs or spec.iterations),
            "say how long to train: write epochs, iterations or both",
        ),
        Rule(
            "!has(self.command) || !has(self.spares) || self.spares == 0",
            lambda spec: not (spec.command and spec.spares),
            "spares wait for the agents to call them, and a command has its own launcher: write script, or minReplicas",
        ),
        Rule(
            "has(self.task) || has(self.framework) || !has(self.checkpoint)",
            lambda spec: bool(spec.task or spec.framework) or spec.checkpoint is None,
            "checkpoint applies to a task, or a script with a framework: remove it, or pass it to kubetrain.Session",
        ),
        *(
            _needs_a_task(field.name, default_of(field))
            for field in (*fields(TrainingFields), *fields(SavingFields))
            if field.name not in ("output", "checkpoint")
        ),
    )

    def pods_to_train(self, available: int) -> int:
        """How many of so many pods train. 0 if they are too few."""
        size, degrees = min(available, self.replicas), self.strategy_options if self.strategy.lower() == "mesh" else {}
        ranks = math.prod(each for name in _MESH_AXES if type(each := degrees.get(name)) is int and each > 0)
        fitting = size - size % (ranks // math.gcd(ranks, self.device_count))
        if fitting >= min(self.min_replicas or self.replicas, self.replicas):
            return fitting
        return size if size == self.replicas else 0  # The strategy then says what is wrong with that number.

    @property
    def is_recovered(self) -> bool:
        """Whether the spec alone shows that kubetrain saves and restores the run."""
        return bool(self.task or self.framework)

    @property
    def locations(self) -> list[str]:
        """Every location that the job opens, so that their claims can be mounted."""
        given = [self.params.get(name) for name in _ITS_LOCATIONS if self.task == _FINE_TUNE]
        named = [each for value in given for each in (value if isinstance(value, list) else [value])]
        code = self.source and self.source.archive and self.source.archive.location
        return [each for each in (self.output, self.init_from, *named, code) if each and isinstance(each, str)]

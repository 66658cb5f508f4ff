"""What a job runs, and where its code comes from."""

from dataclasses import dataclass
from typing import Any, ClassVar

from kubetrain.api.fields import Pattern, Rule, described

IMPORT_PATH = r"[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*"


@dataclass(frozen=True, kw_only=True)
class Source:
    config_map: str = described(
        "A ConfigMap whose keys are file names. The files can be imported, and are in the working folder.",
        max_length=253,
        pattern=Pattern(r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?", "write the name of a ConfigMap in the job's namespace"),
    )


@dataclass(frozen=True, kw_only=True)
class WorkloadFields:
    task: str | None = described(
        "The Task class to train, as `module:Class`.",
        None,
        max_length=512,
        pattern=Pattern(IMPORT_PATH, "write module:Class, such as kubetrain.examples.digits:Digits"),
    )
    params: dict[str, Any] = described("Arguments of the task's constructor, checked against its annotations.", dict)
    command: list[str] = described(
        "A program to run once in each pod, with torchrun's `PET_*` variables set.", list, min_items=1, max_items=256
    )
    image: str | None = described("The container image. Default: the chart's trainer image.", None, max_length=1024)
    image_pull_secrets: list[dict[str, Any]] = described("As in a pod: `[{name: SECRET}]`.", list, max_items=32)
    source: Source | None = described("Code to bring into the pods.", None)

    RULES: ClassVar[tuple[Rule, ...]] = (
        Rule(
            "has(self.task) != has(self.command)",
            lambda spec: bool(spec.task) != bool(spec.command),
            "write exactly one of task (module:Class) and command (a list of words)",
        ),
        Rule(
            "has(self.task) || !has(self.params)",
            lambda spec: bool(spec.task) or not spec.params,
            "params are the arguments of a task: remove them, or write task instead of command",
        ),
    )

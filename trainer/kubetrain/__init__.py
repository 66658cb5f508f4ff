"""PyTorch training on Kubernetes. These names and the two callbacks' modules are the library's public interface.

They load on first use, so that the operator and the agent can import `kubetrain.api` without torch.
"""

import ast
import importlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kubetrain.api.enums import AMPType as AMPType
    from kubetrain.api.enums import AutoRestartBatchKeys as AutoRestartBatchKeys
    from kubetrain.api.enums import CaseInsensitiveEnum as CaseInsensitiveEnum
    from kubetrain.api.enums import DeviceType as DeviceType
    from kubetrain.api.enums import DistributedType as DistributedType
    from kubetrain.api.enums import GradClipAlgorithmType as GradClipAlgorithmType
    from kubetrain.api.enums import TrainerState as TrainerState
    from kubetrain.api.errors import MisconfigurationException as MisconfigurationException
    from kubetrain.client.client import Client as Client
    from kubetrain.client.errors import ClusterError as ClusterError
    from kubetrain.client.errors import ConflictError as ConflictError
    from kubetrain.client.errors import ForbiddenError as ForbiddenError
    from kubetrain.client.errors import JobFailedError as JobFailedError
    from kubetrain.client.errors import NotFoundError as NotFoundError
    from kubetrain.client.errors import UnreachableError as UnreachableError
    from kubetrain.client.job import Job as Job
    from kubetrain.data.parts import ParallelStream as ParallelStream
    from kubetrain.data.streams import ShardedStream as ShardedStream
    from kubetrain.extensions.best import EarlyStopping as EarlyStopping
    from kubetrain.extensions.best import KeepBest as KeepBest
    from kubetrain.extensions.displays import Heartbeat as Heartbeat
    from kubetrain.extensions.displays import ProgressBar as ProgressBar
    from kubetrain.extensions.displays import Prometheus as Prometheus
    from kubetrain.extensions.displays import Table as Table
    from kubetrain.extensions.log import Log as Log
    from kubetrain.extensions.measurements import GradientNorm as GradientNorm
    from kubetrain.extensions.measurements import LearningRate as LearningRate
    from kubetrain.extensions.measurements import Memory as Memory
    from kubetrain.extensions.measurements import ParameterStatistics as ParameterStatistics
    from kubetrain.extensions.measurements import Throughput as Throughput
    from kubetrain.extensions.plot import Plot as Plot
    from kubetrain.extensions.profiler import Profiler as Profiler
    from kubetrain.extensions.routines import Audit as Audit
    from kubetrain.extensions.routines import Evaluation as Evaluation
    from kubetrain.extensions.routines import Snapshot as Snapshot
    from kubetrain.extensions.tensorboard import TensorBoard as TensorBoard
    from kubetrain.extensions.trackers import MLflow as MLflow
    from kubetrain.extensions.trackers import WandB as WandB
    from kubetrain.extensions.weight_average import WeightAverage as WeightAverage
    from kubetrain.plugins.plugin import Plugin as Plugin
    from kubetrain.reporting import report as report
    from kubetrain.scripts.session import Session as Session
    from kubetrain.strategies.ddp import DDPStrategy as DDPStrategy
    from kubetrain.strategies.registry import StrategyRegistry as StrategyRegistry
    from kubetrain.strategies.registry import call_register_strategies as call_register_strategies
    from kubetrain.strategies.registry import is_register_strategies_overridden as is_register_strategies_overridden
    from kubetrain.strategies.strategy import Strategy as Strategy
    from kubetrain.training.extension import PRIORITY_EDITOR as PRIORITY_EDITOR
    from kubetrain.training.extension import PRIORITY_READER as PRIORITY_READER
    from kubetrain.training.extension import PRIORITY_WRITER as PRIORITY_WRITER
    from kubetrain.training.extension import Extension as Extension
    from kubetrain.training.extension import make_extension as make_extension
    from kubetrain.training.gathering import gather as gather
    from kubetrain.training.task import Objective as Objective
    from kubetrain.training.task import Task as Task
    from kubetrain.training.trained import load as load
    from kubetrain.training.trainer import Trainer as Trainer
    from kubetrain.training.trainer import trainer_state as trainer_state
    from kubetrain.training.triggers import At as At
    from kubetrain.training.triggers import BestValue as BestValue
    from kubetrain.training.triggers import Once as Once

# Brought into a user's image, we carry our dependencies along. They come last, so the image's own versions win.
if os.path.isdir(_spares := f"{__path__[0]}/spares") and _spares not in sys.path:  # noqa: PTH112
    sys.path.append(_spares)

# The imports above are the one list of public names, though only a type checker runs them.
_IMPORTS = [node for node in ast.walk(ast.parse(Path(__file__).read_bytes())) if isinstance(node, ast.ImportFrom)]
_HOMES = {each.asname: str(node.module) for node in _IMPORTS for each in node.names if each.asname}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'kubetrain' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})

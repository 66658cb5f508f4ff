"""Shows the progress of a Lightning script in `kubectl get`: `Trainer(callbacks=[ReportCallback()])`."""

import importlib
import importlib.util
import math
import sys
from collections.abc import Mapping
from typing import Any

from kubetrain.reporting import report


def _bases() -> tuple[type, ...]:
    """Lightning comes under two names, and each refuses the other's callbacks."""
    homes = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
    names = [name for name in homes if name in sys.modules] or list(filter(importlib.util.find_spec, homes))
    return tuple(importlib.import_module(homes[name]).Callback for name in names or ["lightning"])


class ReportCallback(*_bases()):  # type: ignore[misc]
    """Reports the loss that `training_step` returns, the step, and all that `self.log` records."""

    def on_train_start(self, trainer: Any, module: Any) -> None:
        steps = trainer.estimated_stepping_batches
        report({"iterations": steps} if 0 < steps < math.inf else {}, iteration=trainer.global_step)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
        batches = trainer.accumulate_grad_batches
        # Lightning has divided it by the number of batches that make up a step.
        returned = {} if loss is None else {"loss": loss * batches if batches > 1 else loss}
        report({**returned, **trainer.callback_metrics}, iteration=trainer.global_step, epoch=trainer.current_epoch)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            report(trainer.callback_metrics)

    def on_test_end(self, trainer: Any, module: Any) -> None:
        report(trainer.callback_metrics)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        report(trainer.callback_metrics, epoch=trainer.current_epoch)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        report()  # A long evaluation is no stall.

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

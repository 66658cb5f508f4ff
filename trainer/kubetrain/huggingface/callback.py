"""Shows the progress of a Hugging Face Trainer in `kubectl get`: `Trainer(..., callbacks=[ReportCallback()])`."""

from typing import Any

from transformers import TrainerCallback

from kubetrain.reporting import report


class ReportCallback(TrainerCallback):  # type: ignore[misc]
    """Reports each step, and all that the Trainer logs. The loss comes every `logging_steps`."""

    def __init__(self) -> None:
        self._has_loss = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        report(iteration=state.global_step, iterations=state.max_steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        report(iteration=state.global_step, epoch=int(state.epoch or 0))

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **_: Any) -> None:
        numbers = {name: value for name, value in (logs or {}).items() if isinstance(value, int | float)}
        self._has_loss |= "loss" in numbers
        if not self._has_loss and "train_loss" in numbers:  # The run was shorter than `logging_steps`.
            numbers["loss"] = numbers["train_loss"]
        report(numbers)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        report()  # A long evaluation is no stall.

"""DeepSpeed's engine and torch's first FSDP, whose shards are no boxes of tensors. They write their own checkpoints.

Such a one goes into a new folder of the output, before the session's checkpoint that names it is committed.
"""

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from kubetrain.api.link import pulse
from kubetrain.distributed.world import World
from kubetrain.session.output import Output

_FOLDER = "engine"


def is_engine(value: object) -> bool:
    return any(kind.__name__ in ("DeepSpeedEngine", "FullyShardedDataParallel") for kind in type(value).__mro__)


class Engine:
    def __init__(self, model: Any, optimizers: Sequence[Optimizer]) -> None:
        self.model, self._optimizers = model, list(optimizers)
        self.is_deepspeed = hasattr(type(model), "save_checkpoint")
        self.folder = ""
        """That of the last save."""

    @pulse.slow()
    def save(self, output: Output, world: World, iteration: int) -> None:
        """All ranks call this, while no other save is under way."""
        self.folder = world.by_first(lambda: _make_room(output, iteration))
        path = Path(output.location, _FOLDER)
        if self.is_deepspeed:
            self.model.save_checkpoint(str(path), tag=self.folder, save_latest=False)
        else:
            from torch.distributed.checkpoint import save

            save(self._state(), checkpoint_id=path / self.folder)
        world.barrier()
        world.by_first(lambda: output.storage.publish(f"{_FOLDER}/{self.folder}"), sharing=OSError)

    @pulse.slow()
    def load(self, output: Output, folder: str) -> None:
        path = Path(output.location, _FOLDER)
        if self.is_deepspeed:
            if self.model.load_checkpoint(str(path), tag=folder)[0] is None:
                raise FileNotFoundError(f"DeepSpeed finds no checkpoint in {path / folder}.")
            return
        from torch.distributed.checkpoint import load
        from torch.distributed.checkpoint.state_dict import set_state_dict

        load(state := self._state(), checkpoint_id=path / folder)
        set_state_dict(self.model, self._optimizers, model_state_dict=state["model"], optim_state_dict=state["optim"])

    def _state(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_state_dict

        model: nn.Module = self.model
        return dict(zip(("model", "optim"), get_state_dict(model, self._optimizers), strict=True))


def _make_room(output: Output, iteration: int) -> str:
    """Removes the folders that no checkpoint names, and returns a new name."""
    output.confirm()
    checkpoints = output.checkpoints
    kept = {f"{each:09d}" for each in checkpoints.iterations()}
    for name in output.storage.names_in(_FOLDER):
        if name.partition("-")[0] not in kept:
            output.storage.remove(f"{_FOLDER}/{name}")
    return f"{iteration:09d}-{uuid.uuid4().hex[:8]}"

"""One rank that `fit()` started: `python -m kubetrain.training.spawned FOLDER LISTENER`."""

import io
import os
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle
import torch

from kubetrain.api.faults import fault_from
from kubetrain.api.processes import kill_when_closed
from kubetrain.distributed.world import World, hosting_rendezvous
from kubetrain.training.defaults import show_log

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer


def _end_with_parent() -> None:
    kill_when_closed(sys.stdin.fileno(), os.getpid())
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _pickled_for_parent(outcome: object) -> bytes:
    """An XLA tensor would start the runtime in the parent, which would then keep a chip from the next call's ranks."""

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, torch.Tensor) and value.device.type == "xla":
                return value.detach().cpu().__reduce_ex__(cloudpickle.DEFAULT_PROTOCOL)
            return super().reducer_override(value)

    Pickler(file := io.BytesIO()).dump(outcome)
    return file.getvalue()


def _call(folder: Path) -> None:
    trainer: Trainer
    trainer, method = cloudpickle.loads((folder / "call").read_bytes())
    trainer.strategy.world = World.of_this_process(trainer.device.type, lanes=1)
    result = getattr(trainer, method)()
    with trainer.strategy.unsharded(only_first=True):
        if trainer.rank == 0:
            weights = trainer.task.state_dict()
            outcome = {
                "result": result,
                "state": trainer.state,
                "run": trainer._run,
                "weights": {name: each.cpu() if hasattr(each, "cpu") else each for name, each in weights.items()},
                "extensions": trainer._extensions.state_dict(),
            }
            (folder / "outcome").write_bytes(_pickled_for_parent(outcome))
    trainer.strategy.world.barrier()


def main(folder: Path, listener: int) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    show_log()
    rank = int(os.environ["RANK"])
    try:
        with hosting_rendezvous(listener if rank == 0 else None):
            _call(folder)
    except BaseException as error:
        try:
            pickled = cloudpickle.dumps(error)
        except Exception:
            pickled = b""
        draft = folder / f"draft-{rank}"
        draft.write_bytes(cloudpickle.dumps((fault_from(error, rank), pickled)))
        draft.rename(folder / f"failure-{rank}")
        sys.stdout.flush()
        os._exit(1)  # Leaving a broken process group in good order can hang.


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

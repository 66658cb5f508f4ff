"""How extensions put files into the output."""

from typing import TYPE_CHECKING

from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.link import pulse
from kubetrain.state.model_file import write_model
from kubetrain.state.storage import Storage

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer


def storage_for(extension: object, trainer: "Trainer") -> Storage:
    if trainer._output is None:
        raise MisconfigurationException(
            f"{type(extension).__name__} writes to the output, and there is none. Set output."
        )
    return trainer._output.storage


@pulse.slow()
def write_weights(trainer: "Trainer", name: str) -> None:
    """The task's weights as they are now, whole. Every rank must call this."""
    with trainer.strategy.unsharded(only_first=True):
        if trainer.rank == 0 and trainer._output:
            trainer._output.confirm()
            write_model(trainer._output.storage, trainer.task.state_dict(), name)


def needs_package(extension: object, package: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"{type(extension).__name__} needs a package that is not installed: pip install {package}"
    )

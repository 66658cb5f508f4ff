"""What a run with an output takes from it and leaves in it."""

import logging
from typing import TYPE_CHECKING, Any

from kubetrain.api.spec.training import CheckpointPolicy
from kubetrain.checkpoints import tree
from kubetrain.checkpoints.model_file import MODEL_FILE, write_model
from kubetrain.checkpoints.shelf import Shelf
from kubetrain.plugins.plugin import hooks_named
from kubetrain.training.capture import load_model_state, model_state
from kubetrain.training.identity import LENGTH_FIELDS, identity_of
from kubetrain.training.initial_weights import load_model_file
from kubetrain.training.output import Output
from kubetrain.training.resuming import Finder, Resumed
from kubetrain.training.saving import Saver
from kubetrain.training.task import defined

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer

EXPORT_FOLDER = "export"

log = logging.getLogger("kubetrain")


class Persistence:
    def __init__(self, trainer: "Trainer", output: Output) -> None:
        self._trainer, self._output, self._parts, self._run = trainer, output, trainer._parts, trainer._run
        self._shelf = Shelf(output.storage)
        keep = (self._parts.settings.checkpoint or CheckpointPolicy()).keep
        self.saver = Saver(output, self._parts, self._run, self._capture, keep)

    def resume(self) -> None:
        """Connect the model, and load the newest good checkpoint if there is one."""
        finder = Finder(self._shelf, self._parts)
        self._parts.has_weights |= finder.has_any
        self._parts.connect(finder.position)
        self._identity = identity_of(self._parts, self._trainer._params)
        resumed = finder.load(self._identity)
        self.saver.damaged = finder.damaged
        if resumed:
            self._restore(resumed)

    def check_extensions(self) -> None:
        """Refuse state that no checkpoint could hold, before any training is at stake."""
        tree.split(self._trainer._extensions.state_dict())

    def save_for_later(self) -> None:
        self.saver.wait()
        if self.saver.saved_at != self._run.position.iteration or self._run.stopped:
            self.saver.save_and_wait()

    def write_results(self) -> None:
        task, strategy, storage = self._parts.task, self._parts.strategy, self._output.storage
        with strategy.unsharded(only_first=True):
            if strategy.world.rank == 0:
                self._output.confirm()
                write_model(storage, task.state_dict())
                if defined(task, "export"):
                    folder = storage.local_copy(EXPORT_FOLDER, fetch=False)
                    folder.mkdir(exist_ok=True)
                    task.export(folder)
                    storage.publish(EXPORT_FOLDER)
                self._shelf.mark_finished(self._run.position.iteration, self._run.observation)

    def _capture(self) -> dict[str, Any]:
        extensions = self._trainer._extensions
        return model_state(self._parts) | {
            "identity": self._identity,
            "run": self._run.state_dict(),
            "extensions": extensions.state_dict(),
            "cut_short": extensions.cut_short,
        }

    def _restore(self, resumed: Resumed) -> None:
        run, state, changes = self._run, resumed.state, resumed.changes
        run.load_state_dict(state["run"])
        run.checkpoint, self.saver.saved_at = resumed.location, run.position.iteration
        load_model_state(self._parts, state, run.position.iteration, changed=changes)
        self._trainer._extensions.load_state_dict(state["extensions"])
        self._trainer._extensions.cut_short = state["cut_short"]
        size = self._parts.train_batches.order.epoch_size
        if size is not None and run.position.offset >= size:  # The data has shrunk.
            run.position = run.position._replace(epoch=run.position.epoch + 1, offset=0, cursor=None)
        run.stopped = run.stopped and not changes.keys() & LENGTH_FIELDS
        is_over = run.stopped or self._parts.length.is_reached(run.position)
        run.observation.update(resumed.last_observation or {})
        has_ended = is_over and resumed.last_observation is not None
        run.finished = has_ended and self._parts.strategy.world.by_first(self._has_model)
        output = self._output.storage.location
        if run.finished and hooks_named("post_training", self._parts.plugins):  # These may have changed the weights.
            load_model_file(self._parts.task, self._parts.strategy, output)
        said = [f"The run in {output} has finished." if run.finished else f"Resuming from {resumed.location}."]
        if changes and not is_over:
            note = f"After iteration {run.position.iteration}: {'; '.join(changes.values())}."
            note += " The schedule is built for the new length." if changes.keys() & LENGTH_FIELDS else ""
            run.changes, run.notes = [*run.changes, note], [note]
            said.append(note)
        if self._trainer.rank == 0:
            log.info(" ".join(said))

    def _has_model(self) -> bool:
        return self._output.storage.exists(MODEL_FILE)

"""What a run with an output takes from it and leaves in it."""

import logging
from typing import TYPE_CHECKING, Any

from kubetrain.api.heartbeat import CHECKPOINT, Resumption
from kubetrain.api.spec.training import CheckpointPolicy
from kubetrain.plugins.plugin import hooks_named
from kubetrain.state import tree
from kubetrain.state.model_file import MODEL_FILE, write_model
from kubetrain.state.shelf import Shelf
from kubetrain.training.capture import load_trainer_state, trainer_state_of
from kubetrain.training.identity import LENGTH_FIELDS, identity_of
from kubetrain.training.initial_weights import load_model_file
from kubetrain.training.output import Output
from kubetrain.training.rescue import Rescue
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
        self.saver = Saver(output, self._parts, self._run, self.capture, keep)

    def resume(self, rescue: Rescue | None) -> None:
        """Connect the model, and load what a survivor has left, or else the newest good checkpoint, if there is one."""
        finder, run = Finder(self._shelf, self._parts), self._run
        self.saver.damaged = finder.damaged
        offer = rescue.best_offer() if rescue else None
        if rescue and offer and offer.label.outdates(finder.newest):
            rescue.take_up(offer)
            self._identity = offer.label.state["identity"]
            if finder.newest:
                run.saved_at, run.checkpoint = finder.newest.iteration, self._shelf.location(finder.newest.iteration)
            # A save that the fault cut off is made up for.
            run.wants_checkpoint = offer.label.state["rescue"]["save_wanted_at"] > (run.saved_at or 0)
            return
        self._parts.has_weights |= finder.newest is not None
        self._parts.connect(finder.position)
        self._identity = identity_of(self._parts, self._trainer._params)
        if resumed := finder.load(self._identity):
            self._restore(resumed)

    def check_extensions(self) -> None:
        """Refuse state that no checkpoint could hold, before any training is at stake."""
        tree.split(self._trainer._extensions.state_dict())

    def save_for_later(self) -> None:
        self.saver.wait()
        if self._run.saved_at != self._run.position.iteration or self._run.stopped:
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

    def capture(self) -> dict[str, Any]:
        return trainer_state_of(self._trainer) | {"identity": self._identity}

    def _restore(self, resumed: Resumed) -> None:
        run, changes = self._run, resumed.changes
        load_trainer_state(self._trainer, resumed.state, changed=changes)
        run.checkpoint, run.saved_at = resumed.location, run.position.iteration
        run.resumed = Resumption(source=CHECKPOINT, iteration=run.position.iteration)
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
        said = [f"Resuming from {resumed.location}."]
        if changes and not is_over:
            note = f"After iteration {run.position.iteration}: {'; '.join(changes.values())}."
            note += " The schedule is built for the new length." if changes.keys() & LENGTH_FIELDS else ""
            run.changes, run.notes = [*run.changes, note], [note]
            said.append(note)
        if self._trainer.rank == 0 and run.finished:
            log.warning(
                f"The run in {output} has finished, so nothing is trained. To start afresh, name another output."
            )
        elif self._trainer.rank == 0:
            log.info(" ".join(said))

    def _has_model(self) -> bool:
        return self._output.storage.exists(MODEL_FILE)

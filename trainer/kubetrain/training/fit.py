"""A run, from start to end."""

import contextlib
import logging
from functools import partial
from typing import TYPE_CHECKING

from kubetrain.api.enums import TrainerState
from kubetrain.api.errors import FieldError, MisconfigurationException
from kubetrain.api.link import Stage, pulse
from kubetrain.data.seeds import derive, seed_device
from kubetrain.extensions.evaluation import Evaluation
from kubetrain.extensions.heartbeat import Heartbeat
from kubetrain.plugins.plugin import hooks_named
from kubetrain.reporting import destination
from kubetrain.session.link import AgentLink
from kubetrain.training.capture import trainer_state_of
from kubetrain.training.heap import heap_kept
from kubetrain.training.modes import start_training
from kubetrain.training.output import Output
from kubetrain.training.persistence import Persistence
from kubetrain.training.rescue import Rescue
from kubetrain.training.stop import CutShort
from kubetrain.training.update import Update

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer

log = logging.getLogger("kubetrain")


class Fit:
    def __init__(self, trainer: "Trainer") -> None:
        self._trainer, self._parts, self._run = trainer, trainer._parts, trainer._run
        self._extensions, self._stop, self._world = trainer._extensions, trainer._stop, trainer._parts.strategy.world
        self._heartbeats = self._extensions.of_type(Heartbeat)
        self._persistence: Persistence | None = None
        self._rescue = Rescue.if_possible(trainer)
        self._update: Update | None = None

    def __call__(self) -> None:
        with contextlib.ExitStack() as stack:
            self._set_up(stack)
            error = None
            try:
                self._extensions.initialize(self._trainer)
                if not self._run.finished:
                    self._train()
            except BaseException as raised:
                error, self._trainer.state = raised, TrainerState.INTERRUPTED
                if AgentLink.current:
                    AgentLink.current.send_fault(error)
                if not isinstance(error, MisconfigurationException):
                    self._hand_on()
            self._conclude(error)

    def _loop(self) -> None:
        trainer, parts, run = self._trainer, self._parts, self._run
        update = self._update = Update(parts, run, self._stop)
        self._extensions.compare_with_other_ranks(trainer)
        pulse.begin(run.position.iteration, Stage.FIRST_ITERATION)
        self._extensions.catch_up(trainer, is_last=parts.length.is_reached(run.position))
        self._vote()
        if self._stop.agreed or run.stopped:
            return
        first, is_alone = run.position.iteration + 1, self._world.size == 1
        pulse.begin(first, Stage.FIRST_ITERATION)
        with contextlib.closing(parts.train_batches) as batches:
            for batch in run.meter.waiting_for(batches.starting_at(run.position, parts.length.is_reached)):
                destination.values = run.begin_iteration()
                update(batch)
                is_last = parts.length.is_reached(run.position)
                # A stop that an extension asks for comes after the update's vote, and must not cost another iteration.
                if self._extensions.run(trainer, is_last=is_last) or (is_alone and self._stop.is_wanted):
                    self._vote()
                if self._stop.agreed or is_last:
                    return
                self._save_if_due(is_first=run.position.iteration == first)
                pulse.begin(run.position.iteration + 1)

    def _vote(self) -> None:
        self._extensions.accept(self._stop.vote(self._world, new_extension=self._extensions.has_changed))

    def _set_up(self, stack: contextlib.ExitStack) -> None:
        trainer, parts = self._trainer, self._parts
        if not (parts.length.epochs or parts.length.iterations):
            raise FieldError((), "Say how long to train: give epochs, iterations or both.")
        for heartbeat in self._heartbeats:
            log.addFilter(heartbeat.warnings)
            stack.callback(log.removeFilter, heartbeat.warnings)
        if AgentLink.current:
            AgentLink.current.watch(trainer.device)
            AgentLink.current.before_rendezvous()
        parts.join()
        if parts.settings.output:
            trainer._output = stack.enter_context(Output(parts.settings.output, self._world).held())
            stack.callback(setattr, trainer, "_output", None)
            self._persistence = Persistence(trainer, trainer._output)
        parts.prepare()
        if self._world.device.type == "cpu":
            stack.enter_context(heap_kept())
        stack.callback(parts.end_evaluation_workers)
        if self._persistence:
            self._persistence.resume(self._rescue)
        elif self._rescue and (offer := self._rescue.best_offer()):
            self._rescue.take_up(offer)
        parts.connect(self._run.position)
        if not parts.objectives:
            parts.task.make_optimizer()  # Raises, saying what to define.
        self._run.total = parts.total_from(self._run.position)
        for stage in ("val", "test"):
            parts.evaluation_batches(stage)  # Better to learn of a fault in them now than after training.
        if self._rescue:
            self._rescue.let_go()
            self._run.is_rescuable = True
            if self._world.size > 1:
                self._extensions.keep_in_step(trainer, self._vote)
        if AgentLink.current:
            AgentLink.current.after_rendezvous()
        stack.enter_context(self._stop.listening(to_keyboard=self._persistence is not None))
        stack.callback(setattr, destination, "values", destination.values)
        destination.values = self._run.observation

    def _train(self) -> None:
        run = self._run
        if self._persistence:
            self._persistence.check_extensions()
        start_training(self._parts.model)
        for hook in hooks_named("pre_training", self._parts.plugins):
            hook()
        try:
            self._loop()
            pulse.enter(Stage.SLOW)
            run.stopped = run.stopped or self._stop.ends
            if not self._stop.interrupts:
                self._finish()
                return
        except CutShort:
            pulse.enter(Stage.SLOW)
            self._vote()
            run.stopped = run.stopped or self._stop.ends
        self._trainer.state = TrainerState.INTERRUPTED
        if self._persistence:
            self._persistence.save_for_later()
        elif not self._stop.was_signalled:  # Another pod is going, and this one stays.
            self._hand_on()
        if self._world.rank == 0:
            saved = f" Saved {run.checkpoint}." if self._persistence else " There is no output to save to."
            log.info(f"Stopped by a signal after iteration {run.position.iteration}.{saved}")

    def _hand_on(self) -> None:
        if self._rescue and self._update and not self._run.is_torn:
            pulse.enter(Stage.SLOW)
            is_ending = self._stop.ends if self._run.abandon_iteration() else self._stop.ends or self._stop.requested
            capture = self._persistence.capture if self._persistence else partial(trainer_state_of, self._trainer)
            self._rescue.hand_on(self._update.undo, capture, is_ending=is_ending)

    def _save_if_due(self, *, is_first: bool) -> None:
        is_due, self._run.wants_checkpoint = self._run.wants_checkpoint, False
        if is_first and self._rescue:
            self._rescue.discard_older()
        if self._persistence:
            saver = self._persistence.saver
            if is_due:
                saver.save()
            elif is_first:
                saver.rehearse()  # Only now does the optimizer have its state.
            saver.check()

    def _finish(self) -> None:
        if self._persistence:
            self._persistence.saver.save_and_wait()  # First, so that a fault in what follows loses no training.
        for evaluation in self._extensions.of_type(Evaluation):
            evaluation(self._trainer)
        self._run.observation.update(self._trainer._evaluate("test"))
        seed_device(derive(self._parts.settings.seed, "end"), self._world.device)
        for hook in hooks_named("post_training", self._parts.plugins):
            self._run.is_torn = True  # It may change the weights, and must not do so twice.
            hook()
        if self._persistence:
            self._persistence.write_results()
        self._world.barrier()
        self._run.finished = True

    def _conclude(self, error: BaseException | None) -> None:
        pulse.enter(Stage.SLOW)
        if self._persistence and error:
            with contextlib.suppress(Exception):
                self._persistence.saver.wait()
        error = self._extensions.conclude(self._trainer, error)
        for heartbeat in self._heartbeats:
            heartbeat.last_word(self._trainer, error)
        if AgentLink.current and self._stop.was_signalled and not error:
            AgentLink.current.send_signalled()
        if error:
            raise error
        if self._stop.by_keyboard:
            raise KeyboardInterrupt

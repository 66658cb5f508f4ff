"""A run from start to end, as a client of its session: the set-up before the loop, and the results after it."""

import contextlib
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from kubetrain.api.enums import TrainerState
from kubetrain.api.errors import FieldError
from kubetrain.api.heartbeat import RESCUE
from kubetrain.api.link import Stage, pulse
from kubetrain.api.spec.training import CheckpointPolicy
from kubetrain.data.seeds import derive, seed_device
from kubetrain.plugins.plugin import hooks_named, is_ours
from kubetrain.session.output import Output
from kubetrain.session.results import Results
from kubetrain.session.session import WorkerSession
from kubetrain.session.waiting import CutShort
from kubetrain.state import layouts
from kubetrain.state.model_file import MODEL_FILE
from kubetrain.state.run_file import RunRecord, write_record
from kubetrain.strategies.whole_weights import check_can_be_gathered
from kubetrain.training.capture import state_of
from kubetrain.training.determinism import check_determinism
from kubetrain.training.heap import heap_kept
from kubetrain.training.loop import Loop
from kubetrain.training.micro_batches import resize_micro_batches, settle_micro_batch
from kubetrain.training.modes import start_training
from kubetrain.training.pretrained import describe, pretrained_in
from kubetrain.training.recording import record_for
from kubetrain.training.resuming import Resume
from kubetrain.training.task import defined
from kubetrain.training.weight_files import weights_at_hand

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer


class Fit:
    def __init__(self, trainer: "Trainer") -> None:
        self._trainer, self._parts, self._extensions = trainer, trainer._parts, trainer._extensions
        self._progress, self._stop, self._world = trainer.progress, trainer._stop, trainer.strategy.world
        name = type(trainer.task._as_written).__name__
        self._session = WorkerSession(self, self._world, self._progress, self._stop, name)
        self._identity: dict[str, str] = {}
        self.frozen = self._parts.frozen

    def __call__(self) -> None:
        trainer, error = self._trainer, None
        with self._session as session, contextlib.ExitStack() as stack:
            trainer._session = session
            stack.callback(setattr, trainer, "_session", None)
            self._set_up(stack)
            try:
                self._extensions.initialize(trainer)
                if not self._progress.meter.wants_audit:
                    self._progress.audited_at = None  # Nothing will vouch for what comes now.
                if not self._progress.finished:
                    self._train()
            except CutShort:  # Before training, so there is nothing new to save.
                trainer.state, self._progress.finished = TrainerState.INTERRUPTED, False
            except BaseException as raised:
                error, trainer.state = raised, TrainerState.INTERRUPTED
                session.fail(error)
            pulse.enter(Stage.SLOW)
            if error := self._extensions.conclude(trainer, error):
                raise error
        if self._stop.by_keyboard:
            raise KeyboardInterrupt

    def capture(self, *, for_memory: bool = False) -> dict[str, Any]:
        return state_of(self._parts, self._extensions, for_memory=for_memory) | {"identity": self._identity}

    def rewind(self) -> tuple[int, dict[str, Any]]:
        self._loop.undo()
        extensions = self._extensions
        return extensions.settled, {"has_fired": extensions.has_fired, "unconfirmed": extensions.unconfirmed}

    def _set_up(self, stack: contextlib.ExitStack) -> None:
        parts, session, settings = self._parts, self._session, self._parts.settings
        if not (parts.length.epochs or parts.length.iterations):
            raise FieldError((), "Say how long to train: give epochs, iterations or both.")
        parts.strategy.join()
        # A plugin or a hook may change weights for the passes, and back.
        may_defer = all(map(is_ours, parts.plugins)) and not parts.has_hooks("before_passes")
        if settings.output:
            session.open_output(settings.output, (settings.checkpoint or CheckpointPolicy()).keep, may_defer=may_defer)
        if shard := parts.strategy.rescued_shard:
            session.allow_rescue(*shard)
        if parts.strategy.takes_snapshots:
            session.allow_snapshots(is_replicated=parts.strategy.replicates_state, may_defer=may_defer)
        parts.prepare()
        if self._world.device.type == "cpu":
            stack.enter_context(heap_kept())
        stack.callback(parts.end_evaluation_workers)
        self._identity = Resume(self._trainer, session)()
        if not parts.objectives:
            parts.task.make_optimizer()  # Raises, saying what to define.
        if settings.deterministic:
            check_determinism(parts.task, parts.optimizers, parts.strategy, compiles=settings.compile)
        self._progress.total = parts.total_from(self._progress.position)
        for stage in parts.early_stages:
            parts.evaluation_batches(stage)  # Better to learn of a fault in them now than after training.
        settle_micro_batch(parts, self._progress)
        parts.strategy.is_restored &= not self._extensions.may_change_the_model_at_the_start
        session.begin()
        self._first_iteration, resumed = self._progress.position.iteration, self._progress.meter.resumed
        is_rescued = resumed is not None and resumed.source == RESCUE  # It has its record, and is in a hurry.
        if session.output and not (is_rescued or self._progress.finished) and self._record:
            with contextlib.suppress(OSError):  # Training does not wait for it. The results do.
                session.output.confirm()
                write_record(session.output.storage, self._record)

    @cached_property
    def _record(self) -> RunRecord | None:
        trainer, task = self._trainer, self._parts.task._as_written
        return (
            None
            if self._world.rank
            else record_for(trainer._spec, trainer._inexact_params, task, self._first_iteration)
        )

    def _train(self) -> None:
        session, progress = self._session, self._progress
        frozen = self._parts.frozen_at_start(may_be_initialized=self._extensions.may_change_the_model_at_the_start)
        if not self._parts.adapter:  # Its module keeps the modes that it has, as under its own framework.
            start_training(self._parts.model, frozen)
        for hook in hooks_named("pre_training", self._parts.plugins):
            hook()
        # A strategy that gives the state in a way of its own may have none to give before its first step.
        session.check_early(self.capture if self._parts.strategy.gives_state_as_held else self._extensions.state_dict)
        if session.output:
            check_can_be_gathered(self._parts.task)
            self._describe_models(session.output)
        self._loop = Loop(self._trainer, session)
        try:
            self._loop.run()
            pulse.enter(Stage.SLOW)
            progress.stopped |= self._stop.ends
            if not self._stop.interrupts:
                self._finish()
                return
        except CutShort:
            pulse.enter(Stage.SLOW)
            progress.stopped |= self._extensions.vote(session).stop
        self._trainer.state = TrainerState.INTERRUPTED
        session.suspend()

    def _finish(self) -> None:
        trainer, session = self._trainer, self._session
        session.save_and_wait()  # First, so that a fault in what follows loses no training.
        self._extensions.run_at_end(trainer)
        if adapter := self._parts.adapter:
            adapter.end()
            tested = self._parts.evaluation_batches("test").values()
            resize_micro_batches(self._parts, tested, self._progress.micro_batch_size)
        self._progress.observation.update(trainer._evaluate("test"))
        seed_device(derive(self._parts.settings.seed, "end"), self._world.device)
        with self._parts.optimizer_modes.evaluating(for_good=True):
            for hook in hooks_named("post_training", self._parts.plugins):
                session.is_whole = False  # It may change the weights, and must not do so twice.
                hook()
            if session.output:
                self._write_results(session.output)
            self._world.barrier()
        self._progress.finished = True

    def _describe_models(self, output: Output) -> dict[str, layouts.ExportLayout]:
        if not pretrained_in(task := self._parts.task):
            return {}
        write = partial(describe, task, self.frozen, output.storage)
        return self._world.broadcast(output.write_surely(layouts.FOLDER, write, self._world), 0)  # type: ignore[no-any-return]

    def _write_results(self, output: Output) -> None:
        task, results = self._parts.task, Results(output, self._world, self._progress.position.iteration, self._record)
        self._session.is_whole = False  # The last checkpoint has it all, and the export may change the weights.
        results.begin()
        models = self._describe_models(output)  # One may have been thawed since the start.
        with weights_at_hand(self._parts, output, self._world.in_background) as weights:
            weights.write_model(MODEL_FILE, self._progress.position.iteration)
            if models and not defined(task, "export"):
                results.begin_export()
                weights.export(models)
        if defined(task, "export"):
            with self._parts.strategy.unsharded(only_first=True):
                results.export(task.export)
        results.mark_finished(self._progress.observation)

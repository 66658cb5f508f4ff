"""One process's part in a run, from its restore to its last word.

The state is *whole* from the end of one iteration's last step to the vote before the next one's first. Only a whole
state is saved or handed on. A step follows only a vote, so an error in a forward or backward pass, or a lost peer,
finds the state whole but for what the client can rewind. Ranks stop and save only on a vote, and so all at once.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.heartbeat import RESCUE, Resumption
from kubetrain.api.link import SAVE_AND_REGROUP, Stage, pulse
from kubetrain.data.batches import Batch, Batches
from kubetrain.data.order import Position
from kubetrain.distributed.vote import Ballot, Means, Verdict, vote
from kubetrain.distributed.world import World, abort_device_collectives
from kubetrain.reporting import Observation, destination
from kubetrain.session.link import AgentLink
from kubetrain.session.output import Output
from kubetrain.session.progress import RunProgress
from kubetrain.session.publishing import Publisher
from kubetrain.session.rescue import Rescue
from kubetrain.session.restoring import Found, Restorer, TargetsFor
from kubetrain.session.saving import Saver
from kubetrain.session.self_check import self_check
from kubetrain.session.snapshots.reading import SnapshotReader
from kubetrain.session.snapshots.slots import WorkerMemory
from kubetrain.session.snapshots.taking import Snapshotter
from kubetrain.session.stop import Stop
from kubetrain.state import tree
from kubetrain.state.frozen import FrozenWeights
from kubetrain.state.splitting import split
from kubetrain.state.tensor_files import index_of

log = logging.getLogger("kubetrain")


class SessionClient(Protocol):
    """Whoever runs the loop."""

    frozen: FrozenWeights

    def capture(self, *, for_memory: bool = False) -> dict[str, Any]:
        """Its state, with the keys of docs/reference/checkpoint-format.md. A survivor must give it with no collective.

        A state `for_memory` is a snapshot or is handed on. It does not wait for the output's files, as a checkpoint
        does, and so must hold what they may lack.
        """

    def rewind(self) -> tuple[int, dict[str, Any]]:
        """Undo what an iteration that had not stepped yet has done.

        Returns how many extensions are done with the last whole one, and what else its successor must know of that.
        """


class WorkerSession:
    def __init__(self, client: SessionClient, world: World, progress: RunProgress, stop: Stop, name: str) -> None:
        self._client, self._world, self._stop, self._link = client, world, stop, AgentLink.current
        self.progress, self.publisher = progress, Publisher(world, progress, name)
        self.output: Output | None = None
        self.rescue: Rescue | None = None
        self.snapshots: Snapshotter | None = None
        self._memory: WorkerMemory | None = None
        self._is_replicated = self._hands_on = False
        self.wants_save = False
        """On this rank. The next vote makes it due on all."""
        self.is_whole = False
        self.is_check_due = True
        """Set on all ranks after an optimizer's first step, since only then does it have its state."""
        self._is_save_due = False
        self._saver: Saver | None = None
        self._data: Batches | None = None
        self._last_observation: Observation | None = None
        """That of the last whole iteration, while another is under way."""
        self._as_saved: tuple[int, bool] | None = None
        """The iteration of the checkpoint that was restored, and whether the run had been stopped there."""
        self._clock_start = self._paused_earlier = self._elapsed = self._paused = 0.0
        """The last two are as of the latest vote, so that no pause is taken from a time that does not hold it yet."""
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "WorkerSession":
        """Enter it before the ranks meet."""
        log.addFilter(self.publisher)
        self._stack.callback(log.removeFilter, self.publisher)
        if self._link:
            self._link.watch(self._world.device)
            self._link.before_rendezvous()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._stack:
            self.publisher.last_word(self.output, error)
            if self._link and self._stop.was_signalled and not error:
                self._link.send_signalled()

    @property
    def is_stopping(self) -> bool:
        return self._stop.ends or self._stop.interrupts

    @property
    def has_news(self) -> bool:
        """Whether a lone rank has something to vote on. With peers, it cannot know whether they have."""
        return self._world.size == 1 and (self._stop.requested or self._stop.signalled or self.wants_save)

    def open_output(self, location: str, keep: int, *, may_defer: bool = False) -> None:
        """It `may_defer` a checkpoint's copy into the next passes, if each step comes after `commit`."""
        output = Output(
            location,
            self._world,
            on_wait=lambda: self.publisher.warnings(self.output),
            on_loss=self._want_save,
            is_signalled=lambda: self._stop.signalled,
        )
        self.output = self._stack.enter_context(output.held())
        self._saver = Saver(
            self.output, self._world, self.progress, self._capture_together, keep, self._client.frozen, self._want_save
        )
        self._saver.may_defer = may_defer

    def allow_rescue(self, shard: int, shards: int) -> None:
        """This rank holds that one of so many different parts of the state."""
        if self._link and self._link.rescue_folder:
            self.rescue = Rescue(self._link.rescue_folder, self._world, shard, shards, self._client.frozen)

    def allow_snapshots(self, *, is_replicated: bool, may_defer: bool) -> None:
        """Call this after `open_output`. It `may_defer` copies if no code but the task's runs before a vote."""
        self._is_replicated = is_replicated
        if not (self._link and self._link.slots and self._world.device.type in ("cpu", "cuda")):
            return
        self._memory = WorkerMemory(self._link.slots)
        self.snapshots = Snapshotter(
            self._memory,
            self._world,
            self.progress,
            self._client.frozen,
            self._capture_for_snapshot,
            is_replicated=is_replicated,
            may_defer=may_defer,
        )
        if saver := self._saver:
            saver.snapshots, self.snapshots.saver = self.snapshots, saver

    def restore(self, targets_for: TargetsFor) -> Found | None:
        """Read the newest whole state into the client's tensors, and take up its progress. None if there is none."""
        progress, checkpoints = self.progress, self.output.checkpoints if self.output else None
        reader = SnapshotReader(self._memory, self._world) if self._memory else None
        restorer = Restorer(self._world, self.output, self.rescue, self._client.frozen, reader)
        found = restorer.restore(targets_for)
        if self._saver and checkpoints:
            self._saver.damaged = restorer.damaged
            if newest := restorer.checkpoint:
                progress.saved_at, progress.checkpoint = newest.iteration, checkpoints.at(newest.iteration).location
        if found:
            state = found.manifest.state
            progress.load_state_dict(tree.join(state["run"], restorer.of_the_run))
            progress.meter.resumed = Resumption(source=found.source, iteration=found.manifest.iteration)
            self._stop.requested = state["rescue"]["is_ending"] if "rescue" in state else self._stop.requested
            is_as_saved = found.source != RESCUE and not state.get("cut_short")
            self._as_saved = (found.manifest.iteration, progress.stopped) if is_as_saved else None
            # A save that the fault cut off is made up for.
            self._is_save_due = found.source == RESCUE and state["rescue"]["save_wanted_at"] > progress.saved_at
        if self.snapshots and reader and reader.manifest:
            self.snapshots.go_on_from(reader.mark, reader.manifest.size)
        if self.snapshots and self._link and self._world.sum([self._link.has_run_out_of_memory])[0]:
            is_news = self.snapshots.whole or not self._is_replicated
            self.snapshots.give_up("A pod of this job has run out of memory." if is_news else "")
        self._note_protection()
        return found

    def begin(self) -> None:
        """Call this once the ranks have made all their connections."""
        if self._link:
            self._link.after_rendezvous()
        if self.output:
            self._world.by_first(self.output.sweep)
        self._stack.enter_context(self._stop.listening(to_keyboard=self.output is not None))
        self._stack.callback(setattr, destination, "values", destination.values)
        destination.values = self.progress.observation

    def check_early(self, capture: Callable[[], Any]) -> None:
        """Before the first iteration: refuse what no checkpoint could hold, while nothing is at stake."""
        if self.output:
            split(capture())

    def start_clock(self) -> None:
        """From here on the state is worth handing on."""
        self.is_whole, self._elapsed, self._paused = True, self.progress.counts.elapsed, self.progress.paused
        self._clock_start = time.monotonic() - self._elapsed
        self._paused_earlier = self._paused - self.progress.meter.pause_seconds
        pulse.begin(self.progress.position.iteration, Stage.FIRST_ITERATION)

    def batches(self, data: Batches, is_end: Callable[[Position], bool]) -> Iterator[Batch]:
        """From the run's position on. A save that is due is taken when the next batch is asked for."""
        progress, asked, is_first = self.progress, time.monotonic(), True
        self._data = data
        pulse.begin(progress.position.iteration + 1, Stage.FIRST_ITERATION)
        for batch in data.starting_at(progress.position, is_end):
            progress.meter.data_seconds += time.monotonic() - asked
            progress.earlier.unread.update(progress.observation.unread)
            self._last_observation = progress.observation
            destination.values = progress.observation = Observation()
            yield batch
            self.after_iteration(is_first=is_first)
            asked, is_first = time.monotonic(), False

    def after_iteration(self, *, is_first: bool) -> None:
        """Take the snapshot or the checkpoint that is due. `is_first` is of this process's iterations."""
        if is_first and self.rescue:
            self.rescue.keep_only(None)  # Now that the run has moved on, they would pass for a rescue and be none.
        if self.is_check_due:
            self._check_if_due()
        if self.snapshots and not (self._saver and self._is_save_due):  # A save takes its own.
            self.snapshots.after_iteration()
        if self._saver and (is_first or self._is_save_due or self._saver.pending):
            is_due, self._is_save_due = self._is_save_due, False
            self._saver.after_iteration(is_due=is_due, is_first=is_first)
        if self.snapshots:
            self._note_protection()
        pulse.begin(self.progress.position.iteration + 1)

    def save_after_iteration(self) -> None:
        """For a wish that all ranks have alike, and so need not vote on."""
        self._is_save_due = True

    @property
    def is_save_due(self) -> bool:
        return self._is_save_due and self._saver is not None

    def vote(self, means: Means | None = None, among: World | None = None, **fields: Any) -> Verdict:
        """`fields` are those of a ballot that the client knows. `among` are the same ranks, with another way to sum."""
        stop, wants_save, self.wants_save = self._stop, self.wants_save, False
        self._is_save_due |= wants_save  # If the vote fails, a survivor hands the wish on.
        is_leaving = stop.signalled or bool(self._link and self._link.regrouping)
        verdict = vote(
            among or self._world, Ballot(stop=stop.requested, signal=is_leaving, save=wants_save, **fields), means
        )
        stop.ends, stop.interrupts = verdict.stop, verdict.signal
        self._is_save_due |= verdict.save
        return verdict

    def commit(self, means: Means, **fields: Any) -> Verdict:
        """The vote before a step."""
        tally = self.snapshots.tally() if self.snapshots else ()
        verdict = self.vote(means, clock=time.monotonic() - self._clock_start, tally=tally, **fields)
        if self.snapshots:
            self.snapshots.hear(verdict.tally)
        self._elapsed, self._paused = verdict.clock, self._paused_earlier + self.progress.meter.pause_seconds
        if self._saver and self._saver.pending:
            self._saver.wait_for_copy()
        self.progress.observation.unread.update(verdict.means)
        return verdict

    def advance(self, position: Position, samples: int, weight: float) -> None:
        # An iteration need not have had a vote, and the extensions come next.
        if self.snapshots:
            self.snapshots.wait_for_copy()
        if self._saver and self._saver.pending:
            self._saver.wait_for_copy()
        self.progress.advance(position, samples, weight, self._elapsed, self._paused)
        self.is_whole, self._last_observation = True, None

    def wait_for_save(self) -> None:
        if self._saver:
            with pulse.slow():
                self._saver.wait()

    def save_and_wait(self) -> None:
        """At the run's end, unless the state is still that of the checkpoint, as when only the export is redone."""
        if self._saver and self._as_saved != (self.progress.position.iteration, self.progress.stopped):
            self._check_if_due()
            self._saver.save_and_wait()
        if (snapshots := self.snapshots) and snapshots.is_on:
            snapshots.settle()
            if self._saver:
                snapshots.give_up()  # The export may need the memory.
        self._note_protection()

    def suspend(self) -> None:
        """After a signal, or for other pods to train: leave the state where a later process will find it."""
        progress, link, signals = self.progress, self._link, 1.0
        if link and link.side:
            signals, wishes = self._world.sum([self._stop.was_signalled, link.regrouping == SAVE_AND_REGROUP])
            if not (signals or wishes) and self._keep_in_memory():
                return
        # The mirrors are enough if only this pod is going, and its grace may not last for a save that is under way.
        if self.snapshots and self.is_whole and (not self._saver or self._world.sum([self._saver.is_writing])[0]):
            self._check_if_due()
            if self.snapshots and self.snapshots.take_now(is_saved=False):
                self.snapshots.settle()
        if self._saver and self.output:
            self.output.lock.announce_end()
            self._saver.wait()
            is_new = progress.checkpoint is None or progress.saved_at != progress.position.iteration or progress.stopped
            if is_new and self.is_whole:
                self._check_if_due()
                self._saver.save_and_wait()
        elif not self._stop.was_signalled:  # Another pod is going, and this one stays.
            self._hand_on()
        if self._world.rank == 0 and signals:
            saved = f" Saved {progress.checkpoint}." if self._saver else " There is no output to save to."
            log.info(f"Stopped by a signal after iteration {progress.position.iteration}.{saved}")

    def fail(self, error: BaseException) -> None:
        """Tell the agent, and hand on the last whole iteration. Call this before any tidying up."""
        if self._link:
            self._link.send_fault(error)
        if not isinstance(error, MisconfigurationException):
            self._hand_on()
        pulse.enter(Stage.SLOW)
        if self.snapshots:
            self.snapshots.leave()
        if self._saver:
            with contextlib.suppress(Exception):
                self._saver.wait()

    def go_back_to(self, iteration: int, spoilt: Sequence[str]) -> None:
        """On all ranks, which then fail. No later state is left for the next round, nor the `spoilt` weights."""
        progress, self.is_whole = self.progress, False
        self.wait_for_save()
        if self.snapshots:
            self.snapshots.settle()
            self.snapshots.give_up()
        if self.rescue:
            self.rescue.keep_only(None)
        if output := self.output:
            for name in (*spoilt, *map(index_of, spoilt)):
                output.write_surely(name, partial(output.storage.remove, name), self._world)
            left = output.write_surely("checkpoints", partial(output.checkpoints.go_back_to, iteration), self._world)
            left = self._world.broadcast(left, 0)
            progress.saved_at = left or 0
            progress.checkpoint = None if left is None else output.checkpoints.at(left).location
        self.publisher.status(output)
        self._world.barrier()

    def _keep_in_memory(self) -> bool:
        """Returns whether that could be done. If not, it takes a checkpoint."""
        if not self.is_whole or (self._saver and self._is_save_due):
            return False
        if self._saver:
            self._saver.wait()
        self._check_if_due()
        if (snapshots := self.snapshots) and snapshots.take_now(is_saved=False):
            snapshots.settle()
            return snapshots.whole is not None and snapshots.whole.iteration == self.progress.position.iteration
        self._note_protection()
        self._hand_on()
        return self._hands_on

    def _want_save(self) -> None:
        self.wants_save = True

    def _check_if_due(self) -> None:
        is_due, self.is_check_due = self.is_check_due, False
        is_rescued = bool(self.rescue or self.snapshots)
        if is_due and (self.output or is_rescued):
            with pulse.slow():
                if not self_check(self._capture, self._world, is_saved=bool(self.output), is_rescued=is_rescued):
                    self._give_up_rescue()

    def _give_up_rescue(self) -> None:
        self.rescue = None
        if self.snapshots:
            self.snapshots.settle()
            self.snapshots.give_up()
        self._note_protection()

    def _note_protection(self) -> None:
        """A large state is not handed on while there is a recent snapshot, as that takes minutes and the pod's disk."""
        if (snapshots := self.snapshots) and not snapshots.is_on:
            self.snapshots = None
            self._is_save_due |= snapshots.has_dropped_work
        self._hands_on = self.rescue is not None and not (self.snapshots and self.snapshots.beats_handing_on)
        self.progress.meter.has_spare_replica = self._hands_on and self._is_replicated and self._world.size > 1
        if self._link:
            self._link.may_hand_on = self._hands_on

    def _capture(self, **options: bool) -> dict[str, Any]:
        return self._client.capture(**options) | {"run": self.progress.state_dict()}

    def _capture_together(self) -> dict[str, Any]:
        self._settle_position()
        return self._capture()

    def _capture_for_snapshot(self, is_saved: bool) -> dict[str, Any]:
        if is_saved:
            self._settle_position()
        begun_at = self._saver.begun_at if self._saver else 0
        about = {"is_ending": False, "saved_at": self.progress.saved_at, "save_wanted_at": begun_at}
        return self._capture(for_memory=True) | {"rescue": about}

    def _settle_position(self) -> None:
        if self._data:
            self.progress.position = self._data.settled(self.progress.position)

    def _hand_on(self) -> None:
        if not (self.rescue and self._hands_on and self.is_whole):
            return
        pulse.enter(Stage.SLOW)
        progress, stop, abandoned = self.progress, self._stop, self._last_observation
        if abandoned is not None:
            progress.observation = abandoned
        if (iteration := progress.position.iteration) == progress.saved_at:
            return
        begun_at = self._saver.begun_at if self._saver else 0
        about = {
            "is_ending": stop.ends or (stop.requested and abandoned is None),
            "saved_at": progress.saved_at,
            "save_wanted_at": iteration if self._is_save_due or self.wants_save else begun_at,
        }
        try:
            if self._world.device.type == "cuda":
                if self._link:
                    self._link.is_broken_off = True  # First, so that no snapshot takes the stale bytes for whole.
                abort_device_collectives()  # The copy to the host would queue behind one that can never end.
            capture = partial(self._capture, for_memory=True)
            self.rescue.hand_on(iteration, *self._client.rewind(), lambda: capture() | {"rescue": about})
        except Exception as error:
            log.warning(f"Rank {self._world.rank} could not hand on its state: {type(error).__name__}: {error}")

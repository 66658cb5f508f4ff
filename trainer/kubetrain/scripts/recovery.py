"""Saves and restores a loop that is not ours, as a client of a `WorkerSession`.

All happens at a *mark*: the moment after an optimizer's step at which the next batch has been read, and not yet used.
There the ranks vote, which shows that the step's collectives were whole, and only then is the state copied. A few
replicas of a small model copy it where it is, and swap their rows, so that any survivor can hand on all of it. Any
other run takes snapshots. `resuming` is the way back.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from kubetrain.api.assignment import EXIT_INTERRUPTED
from kubetrain.api.errors import FieldError, MisconfigurationException
from kubetrain.api.heartbeat import RESCUE
from kubetrain.api.link import Stage, pulse
from kubetrain.api.location import is_in_object_store
from kubetrain.api.spec.training import CheckpointPolicy
from kubetrain.data.order import Position
from kubetrain.distributed.vote import Means
from kubetrain.reporting import destination, show_log
from kubetrain.scripts.attaching import Attachment
from kubetrain.scripts.folders import KEY_FILE, has_finished, key_of
from kubetrain.scripts.generators import OwnGPU, global_states
from kubetrain.scripts.objects import Objects
from kubetrain.scripts.replay import Replay
from kubetrain.scripts.resuming import Place, SavedLoop
from kubetrain.scripts.rows import RowTable, VoteWithRows
from kubetrain.scripts.shadow import Shadow
from kubetrain.scripts.showing import Display
from kubetrain.session.progress import RunProgress
from kubetrain.session.restoring import Found
from kubetrain.session.session import WorkerSession
from kubetrain.session.snapshots.taking import LARGE_BYTES
from kubetrain.session.stop import Stop
from kubetrain.session.waiting import CutShort
from kubetrain.state.frozen import FrozenWeights
from kubetrain.training.heap import heap_kept
from kubetrain.training.triggers import At, Every, make_trigger

_MOST_RANKS_THAT_SWAP = 16
"""Each gets all the others' rows at each step."""

log = logging.getLogger("kubetrain")


class Shared(NamedTuple):
    """More state that is the same on all ranks. `capture` gives a copy that nothing will change."""

    capture: Callable[[], Any] = lambda: None
    load: Callable[[Any], None] = lambda _: None


class Recovery:
    is_open: ClassVar[bool] = False
    """Whether any is, in this process."""

    def __init__(
        self,
        objects: Objects,
        output: str | None,
        checkpoint: CheckpointPolicy | None = None,
        identity: Mapping[str, object] = {},
        shared: Shared = Shared(),  # noqa: B008
        loaders: Sequence[object] = (),
        has_resumed_itself: bool = False,
    ) -> None:
        """`identity` and `loaders` tell this training from another, as its weights do unless it has loaded some."""
        show_log()
        self.frozen, self.progress, self._stop = FrozenWeights(), RunProgress(), Stop()
        self._objects, self._models, self._shared = objects, objects.models, shared
        self._identity = self._models.identity() | {name: repr(each) for name, each in identity.items()}
        self._key = key_of(self._identity, loaders, [] if has_resumed_itself else self._models.initialized)
        self._attachment = Attachment(self._models.device, output)
        self._world, self._link, offer = self._attachment.world, self._attachment.link, self._attachment.offer
        self._policy = checkpoint or (offer and offer.checkpoint) or CheckpointPolicy()
        self._is_due: Any = make_trigger(self._policy.trigger)
        if not isinstance(self._is_due, Every | At) or "sample" in self._policy.trigger.lower():
            raise FieldError(("checkpoint", "trigger"), "a script saves by iterations, epochs or time.")
        self._session = WorkerSession(self, self._world, self.progress, self._stop, "script")
        self.display, self._table = Display(self._session), RowTable(self._world)
        self.saved: SavedLoop | None = None
        """Where the loop is to go on, until it has come there."""
        self._found: SavedLoop | None = None
        self._shadow: Shadow | None = None
        self._mark: dict[str, Any] = {}
        self._is_first, self._marked_at = True, 0.0

    @property
    def iteration(self) -> int:
        return self.progress.position.iteration

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """A stop leaves as SystemExit, so that the script does not go on as if it had trained to the end."""
        with contextlib.suppress(CutShort), contextlib.ExitStack() as stack:
            self._open(stack)
            try:
                yield
                if not self._stop.was_signalled:  # One may have come after the last vote.
                    return
            except (_Stopped, CutShort):
                pass
            except Exception as error:
                self._session.fail(error)
                raise
            except BaseException:
                self._session.wait_for_save()
                raise
        raise KeyboardInterrupt if self._stop.by_keyboard else SystemExit(EXIT_INTERRUPTED)

    def next_batch(self, replay: Replay, place: Place, iteration: int) -> Any:
        """`iteration` counts the steps that are over, with no gradients left that a later one needs."""
        if saved := self.saved:
            self.load_rest()
            batch, self._marked_at = saved.next_batch(replay), time.monotonic()
            return batch
        asked, batch = time.monotonic(), next(replay)
        self.progress.meter.data_seconds += time.monotonic() - asked
        pulse.tick()
        if iteration > self.iteration:
            self.progress.meter.update_seconds += asked - self._marked_at
            self._advance(place, iteration, {"replay": lambda: replay.state_dict(batch)}, replay.index)
            self._after_iteration()
        return batch

    def mark_between_passes(self, place: Place, iteration: int) -> None:
        """Mark an iteration's end in a loop whose epochs have no batches."""
        self._advance(place, iteration, {"generators": global_states}, None)
        self._after_iteration()

    def load_rest(self) -> None:
        """At the mark's pass, or wherever the loop of a finished run is."""
        assert self.saved
        self.saved.load_rest(self._shared.load)
        self.saved = None

    def finish(self, place: Place, iteration: int, *, has_broken_out: bool = False) -> None:
        """The loop is over. Its state is saved, so that a fault in the rest of the script costs no training."""
        if self.progress.finished:
            return
        if self.saved:
            self.load_rest()
        elif iteration > self.iteration or not self._has_ended_before:
            self.progress.stopped = has_broken_out
            self._advance(place, iteration, {"generators": global_states}, None)
            self._mark["is_end"] = True
            pulse.enter(Stage.SLOW)
            self._save_engine()
            self._session.save_and_wait()
        self.progress.finished, self.progress.total = True, self.iteration
        self._attachment.note_finished()
        self.display.show(at_once=True)

    def capture(self, *, for_memory: bool = False) -> dict[str, Any]:
        """Without a shadow it is only ever asked for at a mark, and on all ranks."""
        if self._shadow:
            return self._shadow.state | {"script": self._shadow.state["script"] | self._mark}
        state, row = self._live_state()
        return state | {"script": state["script"] | self._mark | {"rows": self._table.in_place(row)}}

    def rewind(self) -> tuple[int, dict[str, Any]]:
        return 0, {}

    def _open(self, stack: contextlib.ExitStack) -> None:
        session, world, objects, attachment = self._session, self._world, self._objects, self._attachment
        if Recovery.is_open:
            raise MisconfigurationException("A session is open already. Leave it first, or remove framework.")
        Recovery.is_open = True
        stack.callback(setattr, Recovery, "is_open", False)
        OwnGPU.device = world.device if world.device.type == "cuda" else "cuda"
        if link := self._link:
            pulse.enter(Stage.STARTING)
            link.send_presence(is_in_session=True)
            stack.callback(link.send_presence, is_in_session=False)
        stack.enter_context(session)
        stack.callback(objects.buckets.close)
        stack.callback(setattr, self, "_more", {})  # It holds the loader, and so its workers.
        stack.push(self._tell_of_failure)
        world.meet()
        if link:
            link.take_all_connections_for_peers()
        if (location := attachment.choose_folder(self._key)) and objects.engine and is_in_object_store(location):
            raise FieldError(("output",), "DeepSpeed and torch's first FSDP save to a folder. Use a claim (pvc://).")
        is_finished = False
        if location:
            session.open_output(location, self._policy.keep)
        if location and (output := session.output):
            is_finished = output.read_on_first(partial(has_finished, location))
        if attachment.claim_memory(self._policy.keep, has_finished=is_finished) and not objects.engine:
            self._keep_in_memory(stack)
        if found := session.restore(self._targets_for):
            self._load_weights(found)
        self._has_ended_before = bool(found and found.manifest.state["script"].get("is_end"))
        if (output := session.output) and not found:
            output.write_surely(KEY_FILE, partial(output.storage.write, KEY_FILE, [attachment.key]), world)
        session.begin()
        if link:
            link.take_all_connections_for_peers()
        if world.device.type == "cpu":
            stack.enter_context(heap_kept())
        destination.values = self.display
        stack.callback(self.display.close)
        session.start_clock()
        session.is_whole = False  # Until the first mark there is nothing new.
        pulse.begin(self.iteration + 1, Stage.FIRST_ITERATION)
        if world.rank == 0:
            objects.warn_of_what_is_not_exact(world.size)
        self.display.show(at_once=True)
        self._marked_at = time.monotonic()

    def _tell_of_failure(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._link and isinstance(error, Exception) and not isinstance(error, CutShort):
            self._link.send_fault(error)

    def _keep_in_memory(self, stack: contextlib.ExitStack) -> None:
        session, models, size = self._session, self._models, self._world.size
        if 1 < size <= _MOST_RANKS_THAT_SWAP and not models.is_sharded and models.size < LARGE_BYTES:
            session.allow_rescue(0, 1)
            self._shadow = Shadow() if session.rescue else None
            return
        session.allow_snapshots(is_replicated=False, may_defer=bool(models.optimizers))
        for each in models.optimizers.values():
            stack.callback(each.register_step_pre_hook(self._before_step).remove)

    def _before_step(self, *_: object) -> None:
        if snapshots := self._session.snapshots:
            snapshots.before_step()

    def _targets_for(self, found: Found) -> dict[str, Tensor]:
        manifest, where, self._found = found.manifest, self._attachment.location, None
        if "script" not in manifest.state:
            raise FieldError(("output",), f"{where} holds the run of a task. Choose another output.")
        self._found = SavedLoop(manifest, self._objects, self._world, self._session.output)
        # A job's own script may draw its seed, and any may derive its rate from the number of ranks.
        if self._found.has_same_ranks and not (found.source == RESCUE or (self._link and self._link.checkpoint)):
            saved, now = self._identity | manifest.state["identity"], self._identity
            if said := "; ".join(
                f"{each} was {saved[each]} and is now {now[each]}" for each in now if saved[each] != now[each]
            ):
                raise FieldError(("output",), f"{where} holds another run: {said}. Choose another output.")
        return self._found.targets

    def _load_weights(self, found: Found) -> None:
        self.saved, self._found, self._identity = self._found, None, found.manifest.state["identity"]
        assert self.saved
        self.saved.load_weights()
        if self._world.rank == 0:
            source = "memory" if found.source == RESCUE else self.progress.checkpoint
            log.info(f"Going on after iteration {self.iteration}, from {source}.")

    def _advance(self, place: Place, iteration: int, more: dict[str, Callable[[], Any]], index: int | None) -> None:
        session, self._more = self._session, more
        self.display.log_as(iteration, place.epoch)  # Before the vote, after which a survivor would not do it again.
        if self._is_first:
            self._objects.compare_large_tensors(self._world)
            self._models.check_replicas(self._world)
        if self._world.device.type == "cuda" and self._world.size > 1:
            # So that the vote comes after the step's collectives.
            torch.cuda.current_stream(self._world.device).synchronize()
        mark: dict[str, Any] = {"place": list(place), "index": index}
        if self._shadow:
            state, row = self._live_state()
            session.commit(Means(), among=(voters := VoteWithRows(self._world, self._table, row)))
            mark["rows"], session.is_whole = voters.rows, False
            self._shadow.take(state)
        else:
            session.commit(Means())
        self._mark = mark | {"shared": self._shared.capture()}
        session.advance(Position(iteration, place.epoch, index or 0), 0, 0.0)

    def _after_iteration(self) -> None:
        session = self._session
        if self._is_due(self):
            session.save_after_iteration()
        if session.is_save_due or self._stop.interrupts:
            self._models.check_replicas(self._world)
            self._save_engine()
        if self._stop.interrupts:
            pulse.enter(Stage.SLOW)
            session.suspend()
            raise _Stopped(EXIT_INTERRUPTED)
        session.after_iteration(is_first=self._is_first)
        self.display.show(at_once=self._is_first)
        self._is_first, self._marked_at, self._more = False, time.monotonic(), {}

    def _live_state(self) -> tuple[dict[str, Any], Tensor]:
        state, row = self._objects.capture({name: make() for name, make in self._more.items()})
        return state | {"identity": self._identity}, row

    def _save_engine(self) -> None:
        if (engine := self._objects.engine) and (output := self._session.output):
            self._session.wait_for_save()
            engine.save(output, self._world, self.iteration)


class _Stopped(SystemExit):
    """No handler of a script's errors catches it."""

"""Saves checkpoints in the background. Training waits only for a copy of its state, unless a snapshot is that copy.

Each rank writes one file, and the lists of what they hold are joined on their way to rank 0. It commits only if all
have succeeded, their boxes cover every tensor, and it still has the output's lock. All ranks then learn the outcome.
"""

import contextlib
import errno
import logging
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from threading import Thread
from typing import Any, NamedTuple

import torch

from kubetrain.api.errors import cause_of
from kubetrain.api.link import pulse
from kubetrain.distributed.world import World
from kubetrain.session.link import AgentLink
from kubetrain.session.output import Output
from kubetrain.session.progress import RunProgress
from kubetrain.session.shares import own_share
from kubetrain.session.snapshots.taking import Snapshotter, Taken
from kubetrain.state import tree
from kubetrain.state.checkpoints import audited_in, frozen_stores_of, new_frozen_name
from kubetrain.state.frozen import FrozenWeights, NamedCopy, copies_to_json, parameters_by_key
from kubetrain.state.manifest import Manifest, Tiling, joined
from kubetrain.state.plan import Holding, Mark, plan_restore
from kubetrain.state.shards import Shard
from kubetrain.state.staging import StagingBuffer
from kubetrain.state.status_file import utc_now

_SLOW_SECONDS = 30.0
_POLL_SECONDS = 0.05

log = logging.getLogger("kubetrain")


class _FrozenStoreGone(FileNotFoundError):
    pass


class _ChangedInAPass(OSError):
    pass


class _Staged(NamedTuple):
    iteration: int
    state: dict[str, Any]
    shards: list[Shard]
    kept: dict[str, NamedCopy]
    """The frozen weights that have a copy."""
    new: dict[str, NamedCopy]
    """Those that get one now."""
    new_shards: list[Shard]
    is_exact: Callable[[], bool] | None = None
    """Of shards that may still be on their way: waits for them, and is false if a pass has changed them meanwhile."""


class _Written(NamedTuple):
    """By one rank, or by several."""

    state: dict[str, Any]
    tensors: dict[str, Tiling]
    frozen: dict[str, Tiling]


def _together(parts: list[_Written | Exception]) -> _Written | Exception:
    """An error is passed on, so that all ranks come to hear of it."""
    if errors := [part for part in parts if isinstance(part, Exception)]:
        return errors[0]
    states, tensors, frozen = zip(*parts, strict=True)
    try:
        return _Written(tree.merged(states), joined(tensors), joined(frozen))
    except RuntimeError as error:
        return error


class Saver:
    def __init__(
        self,
        output: Output,
        world: World,
        progress: RunProgress,
        capture: Callable[[], dict[str, Any]],
        keep: int,
        frozen: FrozenWeights,
        want_save: Callable[[], None],
    ) -> None:
        self._frozen, self._want_save = frozen, want_save
        self._output, self._world, self._progress, self._capture, self._keep = output, world, progress, capture, keep
        self._buffer = StagingBuffer(world.device)
        self._is_committing = self._has_warned_of_grace = False
        self.pending: Future[None] | None = None
        self.snapshots: Snapshotter | None = None
        self.may_defer = False
        """Whether the copy may go on during the next passes. The client must then call `wait_for_copy` in time."""
        self.begun_at = 0
        """The iteration of the last save, whether or not it has succeeded."""
        self.damaged: set[int] = set()
        progress.meter.safe_at = time.time()

    @property
    def is_writing(self) -> bool:
        return self.pending is not None and not self.pending.done()

    @property
    def _has_snapshots(self) -> bool:
        return self.snapshots is not None and self.snapshots.is_on

    def after_iteration(self, *, is_due: bool, is_first: bool) -> None:
        if is_due:
            self.save()
        elif is_first and not self._has_snapshots:
            self.rehearse()  # Only now does the optimizer have its state.
        if self.pending and self.pending.done():
            self.wait()  # This raises what went wrong in the background.

    @pulse.slow()
    def rehearse(self) -> None:
        """Find out now, and not at the first save, whether the state can be saved and whether its copy fits."""
        _, shards = own_share(whole := self._capture(), self._world)
        frozen = {key for key, each in parameters_by_key(whole["weights"]).items() if not each.requires_grad}
        shards = [each for each in shards if each.key not in frozen]
        self._start(partial(self._buffer.reserve, StagingBuffer.room_for(shards)))

    @pulse.slow()
    def save(self) -> None:
        """If the storage fails, training goes on with a warning: the next save may do better."""
        write = self._staged(defers=self.may_defer)

        def write_or_warn() -> None:
            try:
                write()
            except OSError as error:
                self._progress.meter.failed_saves += 1
                if isinstance(error, _ChangedInAPass):
                    self.may_defer = False
                if isinstance(error, _FrozenStoreGone | _ChangedInAPass):
                    self._want_save()
                if self._world.rank == 0:
                    log.warning(f"A checkpoint could not be saved, and training goes on without it: {cause_of(error)}")

        self._start(write_or_warn)

    def wait_for_copy(self) -> None:
        """On any rank, before a step or an extension may change the state."""
        if self._buffer.under_way:
            started = time.monotonic()
            self._buffer.wait()
            self._count_pause(time.monotonic() - started)

    def save_and_wait(self) -> None:
        """For the last checkpoint. A failure reaches all ranks alike, so they try again together."""
        write = self._staged()
        if self.snapshots and self._has_snapshots:
            self.snapshots.settle()  # The mirrors first: they are quicker, and a pod may have seconds left.

        def attempt() -> None:
            nonlocal write
            try:
                write()
            except _FrozenStoreGone:
                (write := self._staged())()

        self._output.wait_to_save(attempt)

    def wait(self) -> None:
        """Wait for the save in the background, unless it needs ranks that are lost, and so can never be committed."""
        pending, self.pending, link = self.pending, None, AgentLink.current
        if pending:
            while not wait([pending], _POLL_SECONDS).done:
                if self._world.size > 1 and link and link.is_broken_off and not self._is_committing:
                    raise RuntimeError("The round was broken off before its checkpoint was whole.")
            pending.result()

    def _staged(self, *, defers: bool = False) -> Callable[[], None]:
        started, progress, meter = time.monotonic(), self._progress, self._progress.meter
        self.begun_at = iteration = progress.position.iteration
        self.wait()  # There is one buffer, which bounds memory however often the trigger fires.
        if time.monotonic() - started > _SLOW_SECONDS and self._world.rank == 0:
            log.warning(
                f"{self._output.location} is slow: training has waited over {_SLOW_SECONDS:.0f} s for one save to end "
                "before the next. Save less often (checkpoint.trigger), or choose a faster output."
            )
        staged, world, taken_at = self._stage(iteration, defers), self._world.in_background, time.time()
        meter.last_pause_seconds = 0.0
        self._count_pause(time.monotonic() - started)

        def write() -> None:
            begun = time.monotonic()
            self._write(world, staged)
            self._warn_if_longer_than_grace(time.monotonic() - begun)
            progress.saved_at, progress.checkpoint = iteration, self._output.checkpoints.at(iteration).location
            meter.saves, meter.safe_at, meter.last_save_seconds = meter.saves + 1, taken_at, time.monotonic() - started

        return write

    def _count_pause(self, seconds: float) -> None:
        meter = self._progress.meter
        meter.pause_seconds += seconds
        meter.last_pause_seconds = (meter.last_pause_seconds or 0.0) + seconds

    def _stage(self, iteration: int, defers: bool) -> _Staged:
        if self.snapshots and self._has_snapshots and (taken := self.snapshots.take_now(is_saved=True)):
            return self._from_snapshot(iteration, taken)
        state, shards = own_share(whole := self._capture(), self._world)
        kept, new = self._frozen.sort(self._world, parameters := parameters_by_key(whole["weights"]), shards)
        # In a buffer of their own, which goes once they are written.
        new_shards = StagingBuffer(torch.device("cpu")).copy([each for each in shards if each.key in new])
        shards = [each for each in shards if each.key not in kept and each.key not in new]
        # Only a step should change these. A forward pass may change a buffer, or an extension's state.
        stepped = {each.key for each in shards if each.key in parameters or each.key.startswith("optimizers/")}
        shards, under_way = self._buffer.copy(shards, stepped if defers else ()), self._buffer.under_way
        return _Staged(iteration, state, shards, kept, new, new_shards, under_way.is_exact if under_way else None)

    def _from_snapshot(self, iteration: int, taken: Taken) -> _Staged:
        kept, new = self._frozen.sort(self._world, taken.parameters, taken.live_shards)
        kept, new = kept | taken.named, {key: each for key, each in new.items() if key not in taken.named}
        state = {name: each for name, each in taken.state.items() if name not in ("frozen", "rescue")}
        shards = [each for each in taken.shards if each.key not in kept and each.key not in new]
        new_shards = [each for each in taken.shards if each.key in new]
        return _Staged(iteration, state, shards, kept, new, new_shards, taken.sealed.result)

    def _warn_if_longer_than_grace(self, seconds: float) -> None:
        link = AgentLink.current
        if link and seconds > link.grace_seconds and self._world.rank == 0 and not self._has_warned_of_grace:
            self._has_warned_of_grace = True
            log.warning(
                f"A save took {seconds:.0f} s, and a pod has {link.grace_seconds:.0f} s to stop. So a suspend"
                f"{'' if self._has_snapshots and self._world.size > self._world.local_size else ' or an eviction'} "
                "may lose the work since the last checkpoint. Raise terminationGracePeriodSeconds."
            )

    def _write(self, world: World, staged: _Staged) -> None:
        # While rank 0 cannot reach the output, it could neither commit the others' files nor remove them.
        world.by_first(self._output.confirm, sharing=Exception)
        name = world.by_first(new_frozen_name) if staged.new else ""
        # A new name each time: a second save at one iteration must not harm the first until it has been committed.
        # All ranks have the same suffix, so that their files' names take no room on the way to a resuming rank.
        suffix = world.broadcast(uuid.uuid4().hex[:8], 0)
        checkpoints, file = self._output.checkpoints, f"rank-{world.rank}-{suffix}.bin"
        part: _Written | Exception
        try:
            if staged.is_exact and not staged.is_exact():
                raise _ChangedInAPass(errno.EAGAIN, "A pass changed the state while it was copied, so it is saved anew")
            frozen = checkpoints.frozen(name).put(file, staged.new_shards)[0] if staged.new else {}
            part = _Written(staged.state, checkpoints.at(staged.iteration).put(file, staged.shards)[0], frozen)
        except Exception as error:
            part = error
        written = world.reduce_on_first(part, _together)
        copies = staged.kept | {key: replace(each, store=name) for key, each in staged.new.items()}
        try:
            world.by_first(partial(self._commit_or_remove, staged.iteration, written, copies, name), sharing=Exception)
        except _FrozenStoreGone:
            self._frozen.forget_stores()
            raise
        self._frozen.copies = copies

    def _commit_or_remove(self, iteration: int, written: Any, copies: dict[str, NamedCopy], new: str) -> None:
        try:
            self._commit(iteration, written, copies, new)
        except Exception:
            with contextlib.suppress(OSError):  # Or else after the next save.
                self._output.confirm()
                self._output.checkpoints.remove_unfinished(iteration)
                self._output.checkpoints.remove_unused_frozen([new])
            raise

    def _commit(self, iteration: int, written: _Written | Exception, copies: dict[str, NamedCopy], new: str) -> None:
        """`new` is the name of the store for the frozen weights that have been written."""
        if isinstance(written, Exception):
            raise written
        named = {"frozen": copies_to_json(copies)} if copies else {}
        manifest = Manifest(iteration, utc_now(), written.state | named, written.tensors)
        of_frozen, checkpoints = Manifest(iteration, manifest.time, {}, written.frozen), self._output.checkpoints
        if not plan_restore([Holding(Mark(iteration), manifest.tensors | of_frozen.tensors)], {}):
            raise RuntimeError("The ranks' shards do not add up to whole tensors, so no checkpoint could be loaded.")
        for name in frozen_stores_of(manifest) - {new}:
            if not checkpoints.has_frozen(name):
                raise _FrozenStoreGone(errno.ENOENT, "The frozen weights have gone missing, and are written anew", name)
        if of_frozen.tensors:
            self._output.check_files(checkpoints.frozen(new), of_frozen)
            checkpoints.frozen(new).commit(of_frozen)
        self._is_committing = True
        try:
            files = self._output.commit(manifest)
        finally:
            self._is_committing = False
        self.damaged.discard(iteration)
        try:
            self._output.checkpoints.tidy(iteration, files, self._keep, self.damaged, audited_in(manifest))
        except OSError as error:
            log.warning(f"Old checkpoints could not be deleted: {cause_of(error)}")

    def _start(self, work: Callable[[], None]) -> None:
        pending = self.pending = Future[None]()

        def run() -> None:
            try:
                work()
                pending.set_result(None)
            except BaseException as error:
                pending.set_exception(error)

        Thread(target=run, name="checkpoint", daemon=True).start()

"""Saves checkpoints in the background. Training waits only for a copy of its state.

Each rank writes one file, and sends rank 0 what it holds. Rank 0 commits only if all have succeeded, their boxes cover
every tensor, and it still has the output's lock. All ranks then learn the same outcome.
"""

import contextlib
import errno
import heapq
import logging
import time
import uuid
import zlib
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from threading import Thread
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kubetrain.api.errors import cause_of
from kubetrain.api.link import pulse
from kubetrain.distributed.world import World
from kubetrain.session.link import AgentLink
from kubetrain.session.output import Output
from kubetrain.session.progress import RunProgress
from kubetrain.state import tree
from kubetrain.state.checkpoints import frozen_stores_of, new_frozen_name
from kubetrain.state.frozen import FrozenWeights, NamedCopy, copies_to_json, parameters_by_key
from kubetrain.state.manifest import Manifest, joined
from kubetrain.state.plan import Holding, Mark, plan_restore
from kubetrain.state.shards import Shard, is_cut_in_boxes, is_distributed, is_first_replica, own_shard
from kubetrain.state.splitting import split
from kubetrain.state.staging import StagingBuffer
from kubetrain.state.status_file import utc_now

_OF_THE_MODEL = ("weights", "requires_grad", "requires_grad_at_start", "optimizers")
"""The parts of a state in which ranks may have different names. Of the rest, rank 0's is saved."""
_LEAST_BALANCED_BYTES = 4096
_SLOW_SECONDS = 30.0
_POLL_SECONDS = 0.05

log = logging.getLogger("kubetrain")


def is_replicated(key: str, tensor: Tensor) -> bool:
    """Whether a plain tensor is the same on all ranks that have it. A buffer or an extension's need not be."""
    return key.startswith("optimizers/") or (key.startswith("weights/") and isinstance(tensor, nn.Parameter))


def own_share(whole_state: dict[str, Any], world: World) -> tuple[dict[str, Any], list[Shard]]:
    """What this rank adds to a checkpoint's JSON, and the shards that it writes. All ranks must call this.

    A shard is written by its first replica, a large replicated tensor by the least loaded rank, and any other by the
    first rank that has it.
    """
    state, tensors = split(whole_state)
    keys = sorted(key for key in tensors if key.partition("/")[0] in _OF_THE_MODEL)
    common = earlier = set(keys)
    if not (are_alike := world.all_have(zlib.crc32(ascii(keys).encode()))):
        by_rank = world.gather(keys)
        common, earlier = common.intersection(*by_rank), set().union(*by_rank[: world.rank])
    writers, loads = dict.fromkeys(set(keys) - earlier, world.rank), [(0, rank) for rank in range(world.size)]
    for key in [key for key in keys if key in common and not is_distributed(tensors[key])]:
        if is_replicated(key, tensors[key]) and (size := tensors[key].nbytes) >= _LEAST_BALANCED_BYTES:
            writers[key] = heapq.heapreplace(loads, (loads[0][0] + size, loads[0][1]))[1]
    shards = []
    for key, tensor in tensors.items():
        if is_distributed(tensor) and not is_cut_in_boxes(tensor):
            tensor = tensor.detach().full_tensor()  # type: ignore[attr-defined]
        if is_first_replica(tensor) if is_distributed(tensor) else writers.get(key, 0) == world.rank:
            shards.append(own_shard(key, tensor))
    return {name: state[name] for name in state if not world.rank or (name in _OF_THE_MODEL and not are_alike)}, shards


class _FrozenStoreGone(FileNotFoundError):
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
        self.begun_at = 0
        """The iteration of the last save, whether or not it has succeeded."""
        self.damaged: set[int] = set()
        progress.meter.safe_at = time.time()

    def after_iteration(self, *, is_due: bool, is_first: bool) -> None:
        if is_due:
            self.save()
        elif is_first:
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
        write = self._staged()

        def write_or_warn() -> None:
            try:
                write()
            except OSError as error:
                self._progress.meter.failed_saves += 1
                if isinstance(error, _FrozenStoreGone):
                    self._want_save()
                if self._world.rank == 0:
                    log.warning(f"A checkpoint could not be saved, and training goes on without it: {cause_of(error)}")

        self._start(write_or_warn)

    def save_and_wait(self) -> None:
        """For the last checkpoint. A failure reaches all ranks alike, so they try again together."""
        write = self._staged()

        def attempt() -> None:
            nonlocal write
            try:
                write()
            except _FrozenStoreGone:
                (write := self._staged())()

        self._output.wait_to_save(attempt)

    def wait(self) -> None:
        """Wait for the save in the background, unless it needs ranks that are lost.

        It might then never end: gloo can overlook a send that was under way when its peer died.
        """
        pending, self.pending, link = self.pending, None, AgentLink.current
        if pending:
            while not wait([pending], _POLL_SECONDS).done:
                if self._world.size > 1 and link and link.is_broken_off and not self._is_committing:
                    raise RuntimeError("The round was broken off before its checkpoint was whole.")
            pending.result()

    def _staged(self) -> Callable[[], None]:
        started, progress, meter = time.monotonic(), self._progress, self._progress.meter
        self.begun_at = iteration = progress.position.iteration
        self.wait()  # There is one buffer, which bounds memory however often the trigger fires.
        if time.monotonic() - started > _SLOW_SECONDS and self._world.rank == 0:
            log.warning(
                f"{self._output.location} is slow: training has waited over {_SLOW_SECONDS:.0f} s for one save to end "
                "before the next. Save less often (checkpoint.trigger), or choose a faster output."
            )
        staged, world, taken_at = self._stage(iteration), self._world.in_background, time.time()
        meter.last_pause_seconds = pause = time.monotonic() - started
        progress.paused, meter.pause_seconds = progress.paused + pause, meter.pause_seconds + pause

        def write() -> None:
            begun = time.monotonic()
            self._write(world, staged)
            self._warn_if_longer_than_grace(time.monotonic() - begun)
            progress.saved_at, progress.checkpoint = iteration, self._output.checkpoints.at(iteration).location
            meter.saves, meter.safe_at, meter.last_save_seconds = meter.saves + 1, taken_at, time.monotonic() - started

        return write

    def _stage(self, iteration: int) -> _Staged:
        state, shards = own_share(whole := self._capture(), self._world)
        kept, new = self._frozen.sort(self._world, parameters_by_key(whole["weights"]), shards)
        # In a buffer of their own, which goes once they are written.
        new_shards = StagingBuffer(torch.device("cpu")).copy([each for each in shards if each.key in new])
        shards = self._buffer.copy([each for each in shards if each.key not in kept and each.key not in new])
        return _Staged(iteration, state, shards, kept, new, new_shards)

    def _warn_if_longer_than_grace(self, seconds: float) -> None:
        link = AgentLink.current
        if link and seconds > link.grace_seconds and self._world.rank == 0 and not self._has_warned_of_grace:
            self._has_warned_of_grace = True
            log.warning(
                f"A save took {seconds:.0f} s, and a pod has {link.grace_seconds:.0f} s to stop. So a suspend or an "
                "eviction may lose the work since the last checkpoint. Raise terminationGracePeriodSeconds."
            )

    def _write(self, world: World, staged: _Staged) -> None:
        # While rank 0 cannot reach the output, it could neither commit the others' files nor remove them.
        world.by_first(self._output.confirm, sharing=Exception)
        name = world.by_first(new_frozen_name) if staged.new else ""
        # A new name each time: a second save at one iteration must not harm the first until it has been committed.
        checkpoints, file = self._output.checkpoints, f"rank-{world.rank}-{uuid.uuid4().hex[:8]}.bin"
        try:
            frozen = checkpoints.frozen(name).put(file, staged.new_shards)[0] if staged.new else {}
            part: Any = staged.state, checkpoints.at(staged.iteration).put(file, staged.shards)[0], frozen
        except Exception as error:
            part = error
        parts = world.gather_on_first(part)
        copies = staged.kept | {key: replace(each, store=name) for key, each in staged.new.items()}
        try:
            world.by_first(partial(self._commit_or_remove, staged.iteration, parts, copies, name), sharing=Exception)
        except _FrozenStoreGone:
            self._frozen.forget_stores()
            raise
        self._frozen.copies = copies

    def _commit_or_remove(self, iteration: int, parts: list[Any], copies: dict[str, NamedCopy], new: str) -> None:
        try:
            self._commit(iteration, parts, copies, new)
        except Exception:
            with contextlib.suppress(OSError):  # Or else after the next save.
                self._output.confirm()
                self._output.checkpoints.remove_unfinished(iteration)
                self._output.checkpoints.remove_unused_frozen([new])
            raise

    def _commit(self, iteration: int, parts: list[Any], copies: dict[str, NamedCopy], new: str) -> None:
        """`new` is the name of the store for the frozen weights that these parts have."""
        if errors := [part for part in parts if isinstance(part, Exception)]:
            raise errors[0]
        states, tensors, frozen = zip(*parts, strict=True)
        named = {"frozen": copies_to_json(copies)} if copies else {}
        manifest = Manifest(iteration, utc_now(), tree.merged(states) | named, joined(tensors))
        of_frozen, checkpoints = Manifest(iteration, manifest.time, {}, joined(frozen)), self._output.checkpoints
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
            self._output.checkpoints.tidy(iteration, files, self._keep, self.damaged)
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

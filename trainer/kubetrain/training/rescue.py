"""Hands a survivor's last whole iteration to the next round, so that nothing is done twice."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from kubetrain.api.heartbeat import RESCUE, Resumption
from kubetrain.api.link import pulse
from kubetrain.distributed import torch_internals
from kubetrain.distributed.world import abort_device_collectives
from kubetrain.extensions.log import Log
from kubetrain.session.link import AgentLink
from kubetrain.state import parcel, tree
from kubetrain.training.capture import joined, load_trainer_state
from kubetrain.training.run import position_in

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer

_BUCKET_BYTES = 2**26

log = logging.getLogger("kubetrain")


@dataclass(frozen=True)
class Offer:
    rank: int
    label: parcel.Label


class Rescue:
    def __init__(self, trainer: "Trainer", folder: Path) -> None:
        self._trainer, self._folder, self._run, self._world = trainer, folder, trainer._run, trainer.strategy.world
        self._pieces: list[memoryview] = []

    @staticmethod
    def if_possible(trainer: "Trainer") -> "Rescue | None":
        folder = AgentLink.current and AgentLink.current.rescue_folder
        return Rescue(trainer, folder) if folder and trainer.strategy.replicates_state else None

    def hand_on(self, undo: Callable[[], None], capture: Callable[[], dict[str, Any]], *, is_ending: bool) -> None:
        """With no collective. After `undo`, nothing of a later iteration may be left in the state."""
        trainer, run = self._trainer, self._run
        if trainer.iteration == (run.saved_at or 0):
            return
        extras = {
            "is_ending": is_ending,
            "has_fired": trainer._extensions.has_fired,
            "unconfirmed": trainer._extensions.unconfirmed,
            "saved_at": run.saved_at,
            "save_wanted_at": trainer.iteration if run.wants_checkpoint else run.save_begun_at,
            "log": [each.recent() for each in trainer._extensions.of_type(Log)],
        }
        # Rank 0 wins a tie, since an extension may keep more there, and that is what a checkpoint would hold.
        standing = trainer.iteration, trainer._extensions.settled, int(trainer.rank == 0)
        try:
            if trainer.device.type == "cuda":
                abort_device_collectives()  # The copy to the host would queue behind one that can never end.
            undo()
            parcel.write(self._folder, standing, lambda: capture() | {"rescue": extras}, pulse.tick)
        except Exception as error:
            log.warning(f"Rank {trainer.rank} could not hand on its state: {type(error).__name__}: {error}")

    def best_offer(self) -> Offer | None:
        label = None
        if self._world.local_rank == 0:
            parcel.clear_drafts(self._folder)
            if path := parcel.best_in(self._folder):
                label, self._pieces = parcel.read(path)
        standings = self._world.gather(label.standing if label else ())
        if not any(standings):
            return None
        rank = standings.index(max(standings))
        label = self._world.gather(label if self._world.rank == rank else None)[rank]
        assert label is not None
        return Offer(rank, label)

    def take_up(self, offer: Offer) -> None:
        """Connect the model, and give every rank the offered state."""
        trainer, label = self._trainer, offer.label
        trainer._parts.has_weights = True
        trainer._parts.connect(position_in(tree.join(label.state["run"], {})))
        tensors = {key: torch.empty(shape, dtype=kind, device="cpu") for key, (kind, shape) in label.tensors.items()}
        raw = [parcel.bytes_of(tensor) for tensor in tensors.values()]
        if self._world.rank == offer.rank:
            for target, piece in zip(raw, self._pieces, strict=True):
                target.numpy().data[:] = piece
        if self._world.size > 1:
            filled = [each for each in raw if len(each)]
            torch_internals.broadcast(filled, offer.rank, self._world.background_group, _BUCKET_BYTES)
        load_trainer_state(trainer, joined(label.state, tensors, trainer.device), changed=())
        self._run.resumed = Resumption(source=RESCUE, iteration=label.iteration)
        if trainer.rank == 0:
            log.info(f"Rescued iteration {label.iteration} from a survivor, so nothing is redone.")

    def let_go(self) -> None:
        self._pieces = []

    def discard_older(self) -> None:
        """Once the run has moved on, they would pass for a rescue and be none."""
        if self._world.local_rank == 0:
            parcel.discard(self._folder, (self._trainer.iteration,))

"""Finds a script's place in its job: its peers, its agent, and which of its sessions this is."""

import os
import pickle
from collections import Counter
from multiprocessing.connection import Client
from pathlib import Path
from typing import ClassVar

import torch
import torch.distributed as dist

from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.link import LINK_VARIABLE, LinkOffer, SessionNote, offer_stack, pulse
from kubetrain.distributed.world import World
from kubetrain.session.link import COLLECTIVE_TIMEOUT, AgentLink
from kubetrain.session.snapshots.slots import WorkerMemory
from kubetrain.state.storage import Storage


class Attachment:
    """A script may train several times, one session after another. Each has a folder of its own in the output."""

    _offer: ClassVar[LinkOffer | None] = None
    _finished: ClassVar[Counter[str | None]] = Counter()

    def __init__(self, device: torch.device, output: str | None) -> None:
        self.world, self._output = _world_on(device), output
        earlier = self._finished[output]
        self.location = output and f"{output.rstrip('/')}/session{f'-{earlier + 1}' if earlier else ''}"
        if not self._offer and (file := os.environ.get(LINK_VARIABLE)):
            self._take_up(pickle.loads(Path(file).read_bytes()))
        self.offer, self.link = self._offer, AgentLink.current
        if self.offer and self.link:
            last = self.offer.terms["checkpoint"]
            self.link.checkpoint = last if f"{last}".startswith(f"{self.location}/") else None

    def claim_memory(self, keep: int) -> bool:
        """All ranks call this. Returns whether the agents' stores and snapshots are this session's to use.

        They are not while a restarted script passes again through the sessions that it had finished.
        """
        if not (self.offer and self.link):
            return False
        note, number = SessionNote.read(self.offer.folder), self._finished.total()
        latest = self.world.largest(note.number if note else 0)
        if latest > number:
            return False
        if note and note.number != number:
            WorkerMemory(self.link.slots).release()
            self.link.forget_stores()
        self.world.barrier()
        if self.world.local_rank == 0:
            SessionNote(number, self.location, keep).write(self.offer.folder)
        return True

    def note_finished(self) -> None:
        self._finished[self._output] += 1

    def _take_up(self, offer: LinkOffer) -> None:
        """A script that starts ranks of its own gets no link."""
        if (self.world.rank, self.world.size) == (offer.rank.rank, offer.rank.groups * offer.rank.local_size):
            pulse.share(offer.pulse_file)
            offer_stack(offer.stack_file)
            Storage.copies_folder, World.timeout = offer.copies_folder, COLLECTIVE_TIMEOUT
            Attachment._offer = offer
            AgentLink.current = link = AgentLink(pipe=Client(offer.address, "AF_UNIX"), **offer.terms)
            link.out_of_memory_advice = "Lower the script's batch size, or shard its model."


def _world_on(device: torch.device) -> World:
    if not dist.is_initialized():
        if (size := int(os.environ.get("WORLD_SIZE", 1))) > 1:
            raise MisconfigurationException(
                f"This is one of {size} ranks, and they have not met. Call init_process_group() before the session."
            )
        return World([device])
    rank, size = dist.get_rank(), dist.get_world_size()
    local_rank, local_size = os.environ.get("LOCAL_RANK", rank), os.environ.get("LOCAL_WORLD_SIZE", size)
    return World([device], rank, size, int(local_rank), int(local_size))

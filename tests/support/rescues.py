"""A rescue within one process: the worker's side is real, and no agent listens."""

import contextlib
import os
from unittest import mock

import pytest

from kubetrain.api.heartbeat import Ledger
from kubetrain.api.spec.lifecycle import FailurePolicy
from kubetrain.session.link import AgentLink
from kubetrain.state.lock import Holder
from tests.support.tasks import fit


class Unheard(AgentLink):
    def _listen(self):
        pass

    def _send(self, message):
        pass


@contextlib.contextmanager
def handing_on_to(folder, slots=()):
    folder.mkdir(exist_ok=True)
    about = {
        "name": "job",
        "namespace": "",
        "holder": Holder(name="job"),
        "policy": FailurePolicy(),
        "ledger": Ledger(),
    }
    link = Unheard(pipe=None, has_peers=False, may_restart=True, rescue_folder=folder, slots=slots, **about)
    with mock.patch.object(AgentLink, "current", link), mock.patch.dict(os.environ, {"RANK": os.getenv("RANK", "0")}):
        yield


def rescued(task, folder, after, **settings):
    """The trainer that goes on from a survivor, whose backward pass has failed after that many iterations."""

    def arm(trainer):
        if trainer.iteration == after:
            next(each for each in trainer.task.parameters() if each.requires_grad).register_hook(lambda _: 1 / 0)

    with handing_on_to(folder):
        with pytest.raises(ZeroDivisionError):
            fit(task, **settings | {"extensions": [*settings.get("extensions", ()), arm]})
        trainer = fit(task, **settings)
    assert (trainer.progress.meter.resumed.source, trainer.progress.meter.resumed.iteration) == ("Rescue", after)
    return trainer

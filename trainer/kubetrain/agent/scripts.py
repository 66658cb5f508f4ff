"""Starts a `script` once for each device, as torchrun would."""

import contextlib
import os
import socket
import sys
from pathlib import Path

from kubetrain.agent.group import Launcher, Round, WorkerGroup
from kubetrain.agent.programs import Programs
from kubetrain.api.assignment import rewrite_word
from kubetrain.api.errors import FieldError, did_you_mean
from kubetrain.api.processes import threads_for
from kubetrain.api.rendezvous import RankInfo


class ScriptLauncher(Launcher):
    def start(self, round: Round, store: socket.socket | None) -> WorkerGroup:
        spec = round.assignment.spec
        script = Path(str(spec.script))
        if not script.exists():
            hint = did_you_mean(str(script), [str(each) for each in script.parent.glob("*.py")])
            advice = hint or ("" if spec.source else " Put it into the image, or bring it with spec.source.")
            raise FieldError(("script",), f"there is no {script} in {Path.cwd()}.{advice}")
        group = Programs(leads=round.ranks[0].rank == 0, reserved=_hand_over(store) if store else None)
        try:
            for info in round.ranks:
                variables = _variables(round, info)
                known = {**os.environ, **variables}
                arguments = [rewrite_word(word, known, known.__getitem__, str) for word in spec.args]
                group.add(f"rank {info.rank}", info.rank, [sys.executable, "-u", str(script), *arguments], variables)
        except BaseException:
            group.kill()
            raise
        return group


def _variables(round: Round, info: RankInfo) -> dict[str, str]:
    basic = info.variables()
    defaults = {
        "OMP_NUM_THREADS": threads_for(info.local_size),
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    }
    return {
        **{name: os.environ.get(name, value) for name, value in defaults.items()},
        **basic,
        "GROUP_WORLD_SIZE": str(info.groups),
        "ROLE_NAME": "default",
        "ROLE_RANK": basic["RANK"],
        "ROLE_WORLD_SIZE": basic["WORLD_SIZE"],
        "TORCHELASTIC_RUN_ID": round.assignment.job,  # By this, Lightning and others know to start no processes.
        "TORCHELASTIC_RESTART_COUNT": str(round.ledger.restarts + round.membership.counted_restarts),
        "TORCHELASTIC_MAX_RESTARTS": str(round.membership.failure_policy.max_restarts),
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # Rank 0 hosts the store, as the agent does not import torch.
    }


def _hand_over(store: socket.socket) -> socket.socket:
    """Free the port for rank 0, but for no one else: Linux lets it listen beside a socket that is only bound."""
    address, placeholder = store.getsockname(), socket.socket(store.family)
    store.close()
    if sys.platform == "linux":
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with contextlib.suppress(OSError):
            placeholder.bind(address)
    return placeholder

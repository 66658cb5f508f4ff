"""A task that injures itself as its plan says, each time once, and notes what every rank did."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

import kubetrain as kt
from kubetrain.api.link import GPUActivity, pulse
from kubetrain.api.processes import stat_of
from kubetrain.session.link import AgentLink
from kubetrain.session.saving import Saver
from kubetrain.session.snapshots.limits import TimeBudget
from tests.support.tasks import Line, Noisy


def note(name, *words):
    with Path(f"{name}.notes").open("a") as file:
        file.write(" ".join(map(str, words)) + "\n")


def notes(folder, name):
    path = Path(folder, f"{name}.notes")
    return [tuple(map(int, line.split())) for line in path.read_text().splitlines()] if path.exists() else []


def _raise():
    raise ValueError("my own words")


def hang_for_ever():
    time.sleep(10**6)


def _freeze():
    os.kill(os.getpid(), signal.SIGSTOP)
    hang_for_ever()  # It is woken to show its stack.


def _agent():
    return stat_of(os.getppid()).parent


def _kill_agent():
    os.kill(_agent(), signal.SIGKILL)
    hang_for_ever()


def _freeze_agent():
    os.kill(_agent(), signal.SIGSTOP)
    hang_for_ever()


def _exhaust_memory():
    if (device := Now.trainer.device).type == "cuda":
        torch.empty(2**44, dtype=torch.uint8, device=device)
    raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")


def _report_ecc():
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")


def flipped(gradient, bit=22):
    wrong = gradient.clone()
    wrong.view(-1).view(torch.int32)[1] ^= 1 << bit
    return wrong


def flip_a_bit_once(weight):
    def flip(gradient):
        hook.remove()
        return flipped(gradient)

    hook = weight.register_hook(flip)


def _index_out_of_range():
    """On a GPU this is a device-side assert, after which every call into CUDA fails."""
    device = Now.trainer.device
    torch.zeros(2, device=device)[torch.tensor([7], device=device)].item()


def _hang_device():
    """On a GPU the host goes on, until it waits for the device as every other rank's host does."""
    torch.cuda._sleep(10**13) if Now.trainer.device.type == "cuda" else hang_for_ever()


def _act_hung_gpu():
    """With no GPU: the host waits in torch.distributed as its peers do, and only the pulse says otherwise."""
    pulse.gpu = GPUActivity.COMPUTING
    torch.distributed.recv(torch.zeros(1), 0)


INJURIES = {
    "act-hung-gpu": _act_hung_gpu,
    "exhaust": _exhaust_memory,
    "ecc": _report_ecc,
    "flip": lambda: flip_a_bit_once(Now.trainer.task.net[0].weight),
    "assert": _index_out_of_range,
    "hang-device": _hang_device,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stop": _freeze,
    "raise": _raise,
    "poison": _raise,
    "hang": hang_for_ever,
    "dawdle": lambda: time.sleep(5),
    "kill-agent": _kill_agent,
    "kill-parent": lambda: os.kill(os.getppid(), signal.SIGKILL),
    "stop-parent": lambda: os.kill(os.getppid(), signal.SIGSTOP),
    "freeze-agent": _freeze_agent,
}


class Now:
    """The trainer of this process, once `Witness` has seen it."""

    trainer = None


def injure(place, iteration):
    """The plan has entries such as `kill 1 forward 3`: the injury, the rank, the place and the iteration."""
    for entry in filter(None, os.environ.get("PLAN", "").split(",")):
        injury, *where = entry.split()
        done = Path(f"done {entry}")
        if where == [os.environ.get("RANK"), place, str(iteration)] and (injury == "poison" or not done.exists()):
            done.touch()
            INJURIES[injury]()


class InjuredAdam(torch.optim.AdamW):
    place = "step"

    def step(self):
        injure(self.place, Now.trainer.iteration + 1)
        note(self.place, Now.trainer.rank, Now.trainer.iteration + 1)
        super().step()


class Fragile(Noisy):
    """With BatchNorm, whose statistics differ from rank to rank."""

    def __init__(self, size: int = 32, evaluates: bool = True):
        super().__init__(size, evaluates=evaluates)
        self.net.insert(1, nn.BatchNorm1d(9))

    def prepare(self):
        injure("start", 0)

    def compute_loss(self, batch):
        loss = super().compute_loss(batch)
        injure("forward" if self.training else "evaluation", Now.trainer.iteration + self.training)
        if self.training:
            loss.register_hook(lambda _: injure("backward", Now.trainer.iteration + 1))
        if os.environ.get("SLOW") == str(Now.trainer.rank):
            time.sleep(0.05)
        return loss

    def make_optimizer(self):
        return InjuredAdam(self.parameters(), self.lr)


class TwoSteps(Fragile):
    def objectives(self):
        first, second = InjuredAdam(self.net[0].parameters()), InjuredAdam(self.net[1:].parameters())
        second.place = "second-step"
        return [kt.Objective("a", self.compute_loss, first), kt.Objective("b", self.second_loss, second)]

    def second_loss(self, batch):
        injure("second-forward", Now.trainer.iteration + 1)
        return Noisy.compute_loss(self, batch)


class Abreast(Fragile):
    """No rank is injured in a pass before all have begun it, so no fault meets the vote before."""

    def compute_loss(self, batch):
        Now.trainer.strategy.world.gather(None)
        return super().compute_loss(batch)


class Regrowing(Fragile):
    """Notes the job's size and micro-batches. With fewer than so many ranks it is slow, so that the others catch up."""

    def __init__(self, ranks: int):
        super().__init__(size=32, evaluates=False)
        self.ranks = ranks

    def compute_loss(self, batch):
        note("samples", len(batch[0]))
        return super().compute_loss(batch)

    def make_optimizer(self):
        optimizer = super().make_optimizer()
        optimizer.register_step_post_hook(self._after_step)
        return optimizer

    def _after_step(self, *_):
        trainer = Now.trainer
        if trainer.rank == 0:
            note("size", trainer.iteration + 1, trainer.world_size)
        deadline = time.monotonic() + 120
        while trainer.world_size < self.ranks and not AgentLink.current.regrouping and time.monotonic() < deadline:
            time.sleep(0.05)


class Centered(Fragile):
    """A new instance has no such buffer as the one that it gets from its first batch."""

    def __init__(self, size: int):
        super().__init__(size)
        self.register_buffer("center", None)

    def _load_from_state_dict(self, state, prefix, *arguments):
        self.center = state.get(f"{prefix}center", self.center)
        super()._load_from_state_dict(state, prefix, *arguments)

    def compute_loss(self, batch):
        self.center = batch[0].mean(0) if self.center is None else self.center
        return super().compute_loss([batch[0] - self.center, *batch[1:]])


class StuckSaves(Fragile):
    """Lets a plan stop a rank's background save where a collective might."""

    def prepare(self):
        write = Saver._write

        def injured_write(saver, world, staged):
            injure("write", staged.iteration)
            write(saver, world, staged)

        Saver._write = injured_write


class Tracked(Line):
    """It has a secret among its params."""

    def __init__(self, hf_token: str, lr: float = 0.1, evaluates: bool = False):
        super().__init__(lr=lr, evaluates=evaluates)


class Witness(kt.Extension):
    def __init__(self):
        TimeBudget.share = TimeBudget.most_seconds = 1e6  # What a fault costs must not depend on the machine's speed.

    def initialize(self, trainer):
        Now.trainer = trainer

    def __call__(self, trainer):
        injure("extension", trainer.iteration)
        note("extension", trainer.rank, trainer.iteration)
        if Path("enough").exists() or os.environ.get("ENOUGH") == str(trainer.iteration):
            trainer.stop()

    def state_dict(self):
        injure("save", Now.trainer.iteration)
        return {}

    def load_state_dict(self, state):
        injure("recovery", 0)

    def finalize(self, trainer):
        injure("end", trainer.iteration)


class InjuredStopping(kt.EarlyStopping):
    def __call__(self, trainer):
        injure("stopping", trainer.iteration)
        super().__call__(trainer)


def shrink(trainer):
    """Changes the weights, so a second call for one iteration would show, and so would another random draw."""
    with torch.no_grad():
        trainer.task.net[0].bias.mul_(1 - torch.rand(()) / 10)

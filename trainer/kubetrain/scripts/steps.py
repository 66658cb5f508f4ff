"""Tells from a script's optimizers where its iterations end, since several batches may make one."""

from functools import partial

from torch.optim import Optimizer

from kubetrain.distributed.torch_internals import writes_to
from kubetrain.scripts.objects import Objects


class Steps:
    def __init__(self, objects: Objects) -> None:
        self._engine = engine.model if (engine := objects.engine) and engine.is_deepspeed else None
        self._optimizers = [] if self._engine else objects.all_optimizers
        self._hooks = [each.register_step_post_hook(partial(self._note_step, each)) for each in self._optimizers]
        self._stepped: set[Optimizer] = set()
        self._accumulating: set[Optimizer] = set()
        self._before: dict[Optimizer, object] = {}
        self._has_batch = self.has_just_stepped = False

    @property
    def is_settled(self) -> bool:
        """Whether the last batch has ended an iteration, and left no gradients for a later step. None are saved."""
        return self.has_just_stepped and not self._accumulating

    def note_batch(self) -> None:
        self._has_batch, self._engine_steps = True, self._engine and self._engine.global_steps
        if self._optimizers[1:]:
            self._before = {each: _gradient_of(each) for each in self._optimizers}

    def take(self) -> bool:
        """Whether an iteration has ended since the last call. With no optimizer to go by, each batch is one."""
        had_batch, stepped, self._has_batch, self._stepped = self._has_batch, self._stepped, False, set()
        if not (had_batch or stepped):
            return False
        now = {each: _gradient_of(each) for each in self._before}
        changed = {each for each in now if now[each] != self._before[each]}
        self._accumulating = {each for each in self._accumulating | changed if now[each] and each not in stepped}
        if self._engine:
            self.has_just_stepped = self._engine.global_steps != self._engine_steps
        else:
            self.has_just_stepped = bool(stepped) or not self._optimizers
        return self.has_just_stepped

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _note_step(self, optimizer: Optimizer, *_: object) -> None:
        self._stepped.add(optimizer)


def _gradient_of(optimizer: Optimizer) -> object:
    """Changes when a backward pass reaches the first of its parameters that has a gradient. None if none has."""
    gradients = (each.grad for group in optimizer.param_groups for each in group["params"])
    return next(((id(each), writes_to(each)) for each in gradients if each is not None), None)

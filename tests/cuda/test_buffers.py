"""Large buffers, which are watched and not copied; and state that an aborted broadcast must not reach."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import kubetrain as kt
from kubetrain.distributed import torch_internals
from kubetrain.training import buffers
from kubetrain.training.buffers import BufferCopy
from tests.support.devices import on_two_ranks
from tests.support.tasks import Line, assert_same, at, fit

pytestmark = pytest.mark.versions

LARGE = 2**15


class Tabled(Line):
    def __init__(self):
        super().__init__(size=48)
        self.register_buffer("table", torch.rand(LARGE))
        self.register_buffer("count", torch.zeros(()))

    def compute_loss(self, batch):
        self.count += 1
        return super().compute_loss([batch[0] + self.table[:4], *batch[1:]])


class Traffic(TorchDispatchMode):
    """Counts the copies and the broadcasts of large tensors."""

    large = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.__name__.startswith(("clone", "copy_", "cat", "broadcast_")):
            tensors = args[0] if isinstance(args[0], list) else [args[0]]
            self.large += any(each.numel() >= LARGE for each in tensors)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_large_constant_buffer_is_neither_copied_nor_sent_in_an_iteration(accelerator, strategy):
    def train():
        counts = []
        with Traffic() as traffic:
            note = lambda _: counts.append(traffic.large)  # noqa: E731
            fit(Tabled, strategy=strategy, accelerator=accelerator, epochs=1, extensions=[note])
        return counts

    for counts in on_two_ranks(train):
        assert counts == [counts[0]] * 6
        assert counts[0] > 0  # Once, at the start.


WRITES = {
    "in place": lambda task: task.table.add_(1),
    "through data": lambda task: task.table.data.mul_(2),
    "through a view": lambda task: task.table[5:].zero_(),
    "by a new tensor": lambda task: setattr(task, "table", task.table + 1),
    "by a part of itself": lambda task: setattr(task, "table", task.table[1:]),
    "by batch norm": lambda task: nn.functional.batch_norm(
        task.table.new_ones(2, LARGE), task.table, task.table.new_ones(LARGE), training=True
    ),
}


@pytest.mark.parametrize("is_tested", [True, False])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_any_write_to_a_large_buffer_is_undone(device, write, is_tested, monkeypatch):
    monkeypatch.setattr(torch_internals, "is_tested", is_tested and torch_internals.is_tested)
    task = Tabled().to(device)
    copy = BufferCopy(task)
    for _ in range(2):  # While it passes for a constant, and once it is known to change.
        copy.take()
        before = task.table.clone()
        copy.take()
        write(task)
        assert not torch.equal(task.table, before)
        copy.put_back()
        assert torch.equal(task.table, before)


def test_filler_leaves_a_large_buffer_at_its_address(accelerator):
    """A CUDA graph goes on writing to the address that it was captured with."""

    def train():
        class Queued(Tabled):
            def compute_loss(self, batch):
                self.table.add_(1)
                addresses.append(self.table.data_ptr())
                return super().compute_loss(batch)

        addresses = []
        fit(Queued, strategy="ddp", accelerator=accelerator, batch_size=47)  # The last batch has one sample.
        return len(addresses), len(set(addresses))

    assert on_two_ranks(train) == [(4, 1)] * 2


def test_a_cache_may_have_another_size_on_each_rank_when_a_layer_is_frozen(accelerator):
    def train():
        class Caching(Line):
            def compute_loss(self, batch):
                self.register_buffer("cache", batch[0].new_ones(5 + torch.distributed.get_rank()), persistent=False)
                return super().compute_loss(batch)

        freeze = kt.make_extension(at(2))(lambda trainer: trainer.task.net.bias.requires_grad_(False))
        return len(fit(Caching, strategy="ddp", accelerator=accelerator, extensions=[freeze]).task.cache)

    assert on_two_ranks(train) == [5, 6]


def test_a_write_through_numpy_is_undone_too():
    task = Tabled()
    array, before, copy = task.table.numpy(), task.table.clone(), BufferCopy(task)
    copy.take()
    array += 1
    copy.put_back()
    assert array.tolist() == task.table.tolist() == before.tolist()


@pytest.mark.parametrize("writer", [0, 1])
def test_a_large_buffer_that_one_rank_changes_late_trains_as_a_small_one_does(accelerator, writer):
    def train(least_watched):
        class Drifting(Tabled):
            def compute_loss(self, batch):
                if self.count >= 3 and torch.distributed.get_rank() == writer:
                    self.table.data.mul_(0.5)
                return super().compute_loss(batch)

        buffers._LEAST_WATCHED_BYTES = least_watched
        task = fit(Drifting, strategy="ddp", accelerator=accelerator).task
        return {name: each.cpu() for name, each in task.state_dict().items()}

    (watched, copied), (other_ranks, _) = on_two_ranks(lambda: (train(LARGE), train(2**40)))
    assert_same([watched, other_ranks], [copied] * 2)


@pytest.mark.parametrize("moment", ["an evaluation", "a new DDP"])
def test_what_an_aborted_broadcast_leaves_is_never_adopted(accelerator, moment):
    """As in an abort: the host's connections fail first, and then a collective ends with stale bytes and no error."""

    def train():
        class Aborted(kt.DDPStrategy):
            is_aborted = False

            def share(self, tensors):
                if not self.is_aborted:
                    super().share(tensors)
                    return
                self.world.sum = lambda _: 1 / 0
                for tensor in tensors:
                    tensor.data.fill_(7)

        class Evaluated(Tabled):
            def val_data(self):
                return self.train_data() if moment == "an evaluation" else None

        @kt.make_extension(at(6), priority=1000)
        def abort(trainer):
            whole.update({name: each.clone() for name, each in trainer.task.state_dict().items()})
            trainer.task.net.bias.requires_grad_(False)
            trainer.strategy.is_aborted = True

        whole = {}
        trainer = kt.Trainer(
            Evaluated, strategy=Aborted(), accelerator=accelerator, batch_size=8, epochs=2, extensions=[abort]
        )
        with pytest.raises(ZeroDivisionError):
            trainer.fit()
        assert trainer.iteration == 6
        assert_same(dict(trainer.task.state_dict()), whole)

    on_two_ranks(train)


def test_weights_that_an_aborted_gather_left_are_not_given_out(accelerator):
    def train():
        trainer = fit(strategy="fsdp", accelerator=accelerator)
        trainer.strategy.world.sum = lambda _: 1 / 0
        for only_first in (False, True):
            with pytest.raises(ZeroDivisionError), trainer.strategy.unsharded(only_first=only_first):
                pytest.fail("the weights were given out before the vote")

    on_two_ranks(train)

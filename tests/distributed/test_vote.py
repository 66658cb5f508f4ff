"""What the ranks agree on, and what each of them does."""

import pytest
import torch
import torch.distributed as dist

import kubetrain as kt
from kubetrain.conformance.ranks import on_ranks
from kubetrain.distributed.topology import Topology
from kubetrain.distributed.vote import Ballot, Means, Verdict, vote
from kubetrain.distributed.world import World
from tests.support.tasks import Noisy, assert_same, fit, weights_of


@pytest.mark.slow
def test_each_field_of_a_ballot_comes_back_under_its_own_name_on_all_ranks():
    flags = ["not_finite", "stop", "signal", "save", "new_extension"]

    def verdicts():
        world, means = World.of_this_process("cpu", 1), Means()
        world.join()
        is_last = world.rank == 2
        found = [vote(world, Ballot(**{flag: is_last})) for flag in flags]
        means.add({"all": float(world.rank)} | ({"own": 5.0} if is_last else {}), 1 + is_last)
        found.append(
            vote(world, Ballot(clock=7.0 + world.rank, path=2**39 + 5, used=[0, is_last, 1], tally=[2, is_last]), means)
        )
        return [*found, vote(world, Ballot(samples=is_last)), vote(world, Ballot(path=is_last << 39))]

    quiet = Verdict({}, False, 0.0, False, False, False, False, False, [], tally=[])
    expected = [quiet._replace(**{flag: True}) for flag in flags]
    expected += [quiet._replace(means={"all": 1.25, "own": 5.0}, clock=7.0, used=[0, 1, 3], tally=[6, 1])]
    expected += [quiet._replace(samples_differ=True)]
    assert on_ranks(verdicts, 3) == [[*expected, quiet._replace(paths_differ=True)]] * 3


@pytest.mark.parametrize(
    ("axes", "data_ranks", "counting", "shards"),
    [
        ({"replicate": 4}, "0123", "1111", "0000"),
        ({"shard": 4}, "0123", "1111", "0123"),
        ({"replicate": 2, "shard": 3}, "012345", "111111", "012012"),
        ({"replicate": 2, "shard": 2, "tensor": 2}, "00112233", "10101010", "01230123"),
        ({"tensor": 2, "replicate": 3}, "012012", "111000", "000111"),
    ],
)
def test_a_ranks_samples_and_shard_follow_from_the_axes(axes, data_ranks, counting, shards):
    ranks = [Topology(rank, axes) for rank in range(len(shards))]
    names = ("data_rank", "counts_its_samples", "state_shard")
    assert ["".join(str(int(getattr(each, name))) for each in ranks) for name in names] == [
        data_ranks,
        counting,
        shards,
    ]
    assert ranks[0].data_size == len(set(data_ranks))


@pytest.mark.slow
def test_ranks_that_share_a_loss_get_the_same_samples_and_count_them_once():
    torchmetrics = pytest.importorskip("torchmetrics")

    class InPairs(kt.Strategy):
        distributed_backend = "ddp"

        def make_topology(self):
            return Topology(self.world.rank, {"replicate": 2, "tensor": 2})

        def bind(self, model, optimizers):
            super().bind(model, optimizers)
            self.group = self.make_topology().device_mesh(self.world).get_group("replicate")

        def train_pass(self, forward, last):
            forward().backward()
            for parameter in self.model.parameters() if last else ():
                dist.all_reduce(parameter.grad.div_(2), group=self.group)

    class Weighed(Noisy):
        def __init__(self):
            super().__init__(evaluates=True)
            self.count = torchmetrics.SumMetric()

        def loss_weight(self, batch):
            return (batch[2] + 1).sum()

        def compute_loss(self, batch):
            self.count.update(torch.ones(len(batch[0])))
            kt.report(count=self.count)
            return super().compute_loss(batch)

    def train(**settings):
        trainer = fit(Weighed, micro_batch_size=2, **settings)
        return weights_of(trainer), dict(trainer.observation), trainer.task.seen

    found, (weights, observation, _) = on_ranks(lambda: train(strategy=InPairs()), 4), train()
    assert found[0][2] == found[1][2] != found[2][2] == found[3][2]
    assert (found[3][1], observation["val_count"]) == (pytest.approx(observation, abs=1e-5), 7)
    assert_same(found[3][0], weights, 1e-6)

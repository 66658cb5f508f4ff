"""What goes wrong between ranks in other trainers, each on real processes."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import IterableDataset, TensorDataset

import kubetrain as kt
from kubetrain.conformance.plain_loop import train_plainly
from kubetrain.conformance.ranks import RankFailed, on_ranks
from kubetrain.conformance.tasks import Adversaries
from tests.support.tasks import Line, Noisy, assert_same, at, fit, points, weights_of

pytestmark = pytest.mark.slow
each_family = pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_stage_2"])


class Values(kt.Task):
    """The loss is the weight's product with the mean sample, so the gradient is that mean."""

    def __init__(self, values: list):
        super().__init__()
        self.values = torch.tensor(values)
        self.weight = nn.Parameter(torch.ones(self.values.shape[1]))

    def train_data(self):
        return TensorDataset(self.values)

    val_data = train_data

    def compute_loss(self, batch):
        return (self.weight * batch[0]).sum(-1).mean()

    def make_optimizer(self):
        return torch.optim.SGD(self.parameters(), 1.0)


@each_family
def test_evaluating_0_to_4_on_two_ranks_gives_2(strategy):
    def validate():
        return kt.Trainer(Values([[0.0], [1.0], [2.0], [3.0], [4.0]]), batch_size=2, strategy=strategy).validate()

    assert on_ranks(validate, 2) == [{"val_loss": 2.0}] * 2


@each_family
def test_10_tokens_at_loss_1_and_100_at_loss_2_give_210_over_110(strategy):
    class Tokens(Values):
        def loss_weight(self, batch):
            return {1: 10, 2: 100}[batch[0].item()]

    def train():
        trainer = fit(Tokens([[1.0], [2.0]]), batch_size=2, epochs=1, strategy=strategy)
        return trainer.observation["loss"], 1 - weights_of(trainer)["weight"].item()

    assert on_ranks(train, 2) == [pytest.approx((210 / 110, 210 / 110))] * 2


class Counting(Line):
    def __init__(self, stream: bool = False):
        super().__init__(size=9)
        self.stream = stream
        self.net = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))

    def train_data(self):
        class Stream(IterableDataset):
            def __iter__(self):
                return iter(points(11))

        return Stream() if self.stream else points(11)


@each_family
@pytest.mark.parametrize("stream", [False, True])
def test_a_rank_left_with_no_samples_does_not_hang_or_touch_batchnorm_or_metrics(strategy, stream):
    def train():
        states, means = [], []
        trainer = kt.Trainer(
            Counting(stream), batch_size=8, micro_batch_size=4, epochs=1, shuffle=False, strategy=strategy
        )
        trainer.extend(lambda _: states.append([each.clone() for each in trainer.task.buffers()]))
        trainer.extend(lambda _: means.append(trainer.observation["index"]))
        trainer.fit()
        return states, means

    (first, means), (second, other_means) = on_ranks(train, 2)
    assert means == other_means == [3.5, 9.0]
    assert [each[-1] for each in first] == [1, 2]  # Batches that BatchNorm has counted.
    assert_same(second, first)  # Rank 0 hands them over before each step.


@each_family
def test_filler_on_rank_0_leaves_batchnorm_as_it_was(strategy):
    class Weightless(Counting):
        def train_data(self):
            return points(16)

        def loss_weight(self, batch):
            return 0 if batch[2][0] == 8 else 4

    def train():
        states = []
        trainer = kt.Trainer(Weightless(), batch_size=8, epochs=1, shuffle=False, strategy=strategy)
        trainer.extend(lambda _: states.append([each.clone() for each in trainer.task.buffers()]))
        trainer.fit()
        return states

    for before, after in on_ranks(train, 2):
        assert before[-1] == 1
        assert_same(after, before)


@pytest.mark.parametrize("strategy", ["ddp_sharded", "fsdp", "deepspeed_stage_1", "deepspeed_stage_3"])
def test_shards_with_gradients_3_and_4_clip_to_06_and_08(strategy):
    def train():
        clip = {"algorithm": "norm", "value": 1}
        return (
            1
            - weights_of(fit(Values([[3.0, 4.0]] * 2), batch_size=2, epochs=1, strategy=strategy, gradient_clip=clip))[
                "weight"
            ]
        )

    assert_same(on_ranks(train, 2), [torch.tensor([0.6, 0.8])] * 2, 1e-6)


@each_family
def test_nan_on_rank_1_at_iteration_3_is_skipped_by_all_and_many_fail_the_job(strategy):
    def train(last_bad):
        values = [[torch.nan if index % 2 and 5 <= index <= last_bad else 1.0] for index in range(40)]
        seen = []
        trainer = kt.Trainer(Values(values), batch_size=2, iterations=15, shuffle=False, strategy=strategy)
        trainer.extend(
            lambda _: seen.append((weights_of(trainer)["weight"].item(), trainer.observation.get("skipped_iterations")))
        )
        trainer.fit()
        return seen[:4]

    assert on_ranks(lambda: train(5), 2) == [[(0, None), (-1, None), (-1, 1), (-2, None)]] * 2
    with pytest.raises(RankFailed, match="non-finite"):
        on_ranks(lambda: train(40), 2)


def test_a_gan_on_two_ranks_takes_10_batches_and_equals_one_process():
    def train():
        trainer = fit(Adversaries, batch_size=5, epochs=1, shuffle=False, strategy="ddp")
        return trainer.iteration, set(trainer.observation), weights_of(trainer)

    torch.manual_seed(0)
    expected = train_plainly(Adversaries(), batch_size=5, epochs=1)
    for iteration, names, weights in on_ranks(train, 2):
        assert (iteration, names) == (10, {"loss", "critic_loss", "generator_loss"})
        assert_same(weights, dict(expected), 1e-5)


def test_a_key_that_only_rank_0_reports_gives_one_decision_on_all_ranks():
    class Partial(Line):
        def compute_loss(self, batch):
            if torch.distributed.get_rank() == 0 and len(self.seen) != 1:
                kt.report(score=[5, None, 3, 4, 2, 9][len(self.seen)])
            return super().compute_loss(batch)

    def train():
        best, fired = [float("inf")], []

        def is_best(trainer):
            best.append(min(best[-1], trainer.observation.get("score", best[-1])))
            return best[-1] < best[-2]

        fit(Partial, strategy="ddp", extensions=[kt.make_extension(is_best)(lambda t: fired.append(t.iteration))])
        return fired

    assert on_ranks(train, 2) == [[1, 3, 5]] * 2


def test_one_ranks_stop_ends_all_at_that_iteration():
    stop = kt.make_extension(at(4))(lambda trainer: trainer.rank == 2 and trainer.stop())
    assert on_ranks(lambda: fit(extensions=[stop]).iteration, 3) == [4, 4, 4]


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 2), ("ddp", 3), ("fsdp", 3)])
def test_augmentation_and_dropout_are_the_same_at_any_world_size(strategy, ranks):
    expected = weights_of(fit(Noisy, micro_batch_size=2))
    assert_same(
        on_ranks(lambda: weights_of(fit(Noisy, micro_batch_size=2, strategy=strategy)), ranks), [expected] * ranks, 1e-5
    )


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_instances_with_other_weights_on_each_rank_start_from_rank_0s(strategy):
    def train():
        torch.manual_seed(kt.Trainer(Line).rank)
        return weights_of(fit(Line(), strategy=strategy))

    assert_same(on_ranks(train, 2), [weights_of(fit())] * 2, 1e-5)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_layer_unfrozen_during_the_run_is_trained_as_in_one_process(strategy):
    class Thawing(Noisy):
        def __init__(self):
            super().__init__()
            self.net[0].requires_grad_(False)

    def train(strategy):
        thaw = kt.make_extension(at(2))(lambda trainer: trainer.task.requires_grad_(True))
        return weights_of(fit(Thawing, micro_batch_size=2, strategy=strategy, extensions=[thaw]))

    assert_same(on_ranks(lambda: train(strategy), 2), [train("auto")] * 2, 1e-5)


def test_ddp_reduces_on_the_last_micro_batch_only():
    def train():
        reductions = []

        class Counted(kt.DDPStrategy):
            def _wrap(self):
                ddp = super()._wrap()
                ddp.register_comm_hook(
                    None, lambda state, bucket: reductions.append(1) or allreduce_hook(state, bucket)
                )
                return ddp

        fit(strategy=Counted(), micro_batch_size=1, iterations=2)
        return len(reductions)

    assert on_ranks(train, 2) == [2, 2]


def test_prepare_runs_once_in_each_pod_before_any_rank_reads(tmp_path):
    class Preparing(Line):
        def prepare(self):
            (tmp_path / str(torch.distributed.get_rank())).touch()

    assert (
        on_ranks(lambda: (fit(Preparing), sorted(each.name for each in tmp_path.iterdir()))[1], 2, 2)
        == [["0", "2"]] * 4
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy": "dp"}, "Set replicas to 1, or write ddp2"),
        ({"micro_batch_size": 8}, "too few for 2 ranks"),
        ({"batch_size": 1}, "too few for 2 ranks"),
    ],
)
def test_two_ranks_refuse(settings, message):
    with pytest.raises(RankFailed, match=message):
        on_ranks(lambda: fit(**settings), 2)


def test_data_that_the_user_has_sharded_already_is_refused():
    with pytest.raises(RankFailed, match="another length on each rank"):
        on_ranks(lambda: fit(Line(size=20 + kt.Trainer(Line).rank)), 2)

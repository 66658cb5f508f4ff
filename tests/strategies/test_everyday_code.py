"""Things that people write in tasks, which go wrong only on several ranks."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import kubetrain as kt
from kubetrain.conformance.ranks import RankFailed, on_ranks
from tests.support.tasks import Line, Noisy, assert_same, fit, sigterm_at, weights_of

pytestmark = pytest.mark.slow


def trained(task, **settings):
    return weights_of(fit(task, **{"micro_batch_size": 2} | settings))


class Routed(Line):
    def __init__(self):
        super().__init__()
        self.net = nn.ModuleList(nn.Linear(4, 1) for _ in range(2))

    def compute_loss(self, batch):
        return (self.net[batch[2][0] // 2 % 2](batch[0]) - batch[1]).square().mean()


def test_ranks_that_call_different_blocks_are_refused_and_the_advice_works():
    with pytest.raises(RankFailed, match="same blocks in the same order"):
        on_ranks(lambda: trained(Routed, shuffle=False, strategy="fsdp"), 2)
    as_one = on_ranks(lambda: trained(Routed, shuffle=False, strategy="fsdp", strategy_options={"blocks": []}), 2)
    assert_same(as_one[0], trained(Routed, shuffle=False), 1e-5)


class Centred(Line):
    """Reads a buffer that it also updates, and keeps a cache whose size differs between ranks."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4))
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def compute_loss(self, batch):
        self.cache = torch.zeros(int(batch[2].sum()))
        self.centre = 0.5 * (self.centre + batch[0].mean(0))
        return super().compute_loss([batch[0] - self.centre, *batch[1:]])


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed_stage_2"])
def test_a_buffer_that_the_forward_pass_reads_behaves_as_under_ddp_and_resumes_exactly(tmp_path, strategy):
    def train():
        trained(Centred, strategy=strategy, output=tmp_path, extensions=[sigterm_at(4)])
        return (
            trained(Centred, strategy=strategy, output=tmp_path),
            trained(Centred, strategy=strategy),
            trained(Centred, strategy="ddp"),
        )

    resumed, unbroken, replicated = on_ranks(train, 2)[0]
    assert_same(resumed, unbroken)
    assert_same(unbroken, replicated, 1e-5)


class Meddling(kt.Plugin):
    def __init__(self, noise=0.0):
        self.noise = noise

    def connect(self, model, optimizers, schedulers):
        self.model = model

    def post_optimizer_step(self, optimizer, optimizer_idx):
        for parameter in self.model.parameters():
            parameter.data.clamp_(-0.2, 0.2).add_(self.noise * torch.randn_like(parameter))


@pytest.mark.parametrize("strategy", ["ddp", "deepspeed_stage_2"])
def test_a_hook_that_changes_weights_at_random_does_the_same_on_all_ranks(strategy):
    expected = trained(Noisy, plugins=[Meddling(0.1)])
    assert_same(on_ranks(lambda: trained(Noisy, strategy=strategy, plugins=[Meddling(0.1)]), 2), [expected] * 2, 1e-5)


class Shadow(kt.Extension):
    shadow = None

    def __call__(self, trainer):
        own = [each.detach() for each in trainer.task.parameters()]
        self.shadow = [0.5 * (old + new) for old, new in zip(self.shadow or own, own, strict=True)]

    def state_dict(self):
        return self.shadow

    def load_state_dict(self, state):
        self.shadow = state


def test_an_extensions_sharded_state_comes_back_sharded_at_another_size(tmp_path):
    def train(*stops):
        trained(Noisy, strategy="fsdp", output=tmp_path, extensions=[extension := Shadow(), *stops])
        return [each.full_tensor() for each in extension.shadow]

    on_ranks(lambda: train(sigterm_at(2)), 2)
    trained(Noisy, extensions=[expected := Shadow()])
    assert_same(on_ranks(train, 3)[0], expected.shadow, 1e-5)


def test_a_key_that_only_rank_0s_extension_reports_gives_one_decision_on_all_ranks():
    def train():
        fired = []
        write = kt.make_extension(priority=300)(lambda t: t.rank == 0 and kt.report(score=t.iteration % 3))
        read = kt.make_extension(lambda t: t.observation["score"] == 0)(lambda t: fired.append(t.iteration))
        fit(extensions=[write, read])
        return fired

    assert on_ranks(train, 2) == [[3, 6]] * 2


def test_with_lockstep_a_loss_may_hold_a_collective_though_a_rank_has_no_samples():
    class Gathering(Line):
        def compute_loss(self, batch):
            torch.distributed.all_reduce(torch.ones(1))
            return super().compute_loss(batch)

    settings = {"params": {"evaluates": True}, "validation": {"batch_size": 6}}
    found = on_ranks(lambda: trained(Gathering, strategy="ddp", strategy_options={"lockstep": True}, **settings), 3)
    assert_same(found[0], trained(Line, **settings), 1e-5)


class Reentrant(Noisy):
    def compute_loss(self, batch):
        return checkpoint(self.net[3], self.net[0](batch[0]), use_reentrant=True).square().mean()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: fit(Reentrant), "use_reentrant=False"),
        (lambda: fit(fit(Noisy, strategy="fsdp").task), "sharded by another trainer"),
    ],
    ids=["reentrant checkpointing", "a second trainer"],
)
def test_what_cannot_work_is_refused_in_plain_words(attempt, message):
    with pytest.raises(RankFailed, match=f"(FieldError|MisconfigurationException): .*{message}"):
        on_ranks(attempt, 2)

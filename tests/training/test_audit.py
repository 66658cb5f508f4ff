"""`Audit` on real ranks, one of which computes wrongly."""

import logging
import os
from functools import partial

import pytest
import torch
from torch import nn

import kubetrain as kt
from kubetrain.api.errors import Corruption, CorruptPeer
from kubetrain.conformance.ranks import on_ranks
from kubetrain.training.audit import accused_by
from tests.support.faults import flipped
from tests.support.tasks import Noisy, assert_same, fit, weights_of, with_methods

ALWAYS = {"type": "Audit", "trigger": "1 iteration"}
SETTINGS = {"batch_size": 12, "micro_batch_size": 2, "iterations": 4, "epochs": None}


class Unreliable(Noisy):
    """On one rank, the lowest bit of one gradient is wrong in those of its passes."""

    def __init__(self, rank: int = -1, passes: list[int] | None = None):
        super().__init__(size=48)
        first, self.head = nn.Linear(self.net[0].in_features, 10), nn.Linear(10, self.net[3].out_features)
        self.net = nn.Sequential(first, nn.BatchNorm1d(10), *self.net[1:3])
        self.is_faulty, self.faulty_passes, self.passes = os.environ.get("RANK", "0") == str(rank), passes, 0

    def tensor_parallel_plan(self):
        return {"net.0": "colwise_gather_output"}

    def compute_loss(self, batch):
        batch[0].mul_(2)
        self.passes += 1
        hidden = self.net(batch[0])
        weight, bias = self.head.weight.clone(), self.head.bias
        if self.is_faulty and (self.faulty_passes is None or self.passes in self.faulty_passes):
            weight.register_hook(partial(flipped, bit=0))
        return (nn.functional.linear(hidden, weight, bias) - batch[1]).square().mean()


def outcome(strategy, task=Unreliable, **params):
    try:
        fit(task, params=params, strategy=strategy, extensions=[ALWAYS], **SETTINGS)
    except (Corruption, CorruptPeer) as error:
        return "guilty" if getattr(error, "is_located", False) else type(error).__name__
    return "finished"


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_one_flipped_bit_is_caught_and_blamed_on_its_rank(strategy):
    # After the first, an iteration has the repetition of a peer's micro-batch, and then two real passes.
    cases = [{"rank": 0}, {"rank": 1, "passes": [3]}, {"rank": 2, "passes": [4]}, {}]
    found = on_ranks(lambda: [outcome(strategy, **each) for each in cases], 3)
    expected = [["guilty" if rank == guilty else "CorruptPeer" for guilty in range(3)] for rank in range(3)]
    assert found == [[*each, "finished"] for each in expected]


@pytest.mark.slow
def test_two_ranks_can_blame_only_one_that_contradicts_itself():
    cases = [{"rank": 1, "passes": [5]}, {"rank": 1}]
    found = on_ranks(lambda: [outcome("ddp", **each) for each in cases], 2)
    assert found == [["CorruptPeer", "Corruption"], ["guilty", "Corruption"]]


def test_one_process_catches_its_own_slip():
    assert outcome("single_device", rank=0, passes=[8]) == "guilty"


def with_and_without(variants):
    def run(variant, extensions):
        trainer = fit(Unreliable, extensions=extensions, **SETTINGS | variant)
        return weights_of(trainer), trainer.observation["loss"], trainer.progress.audited_at

    return [(run(each, [ALWAYS]), run(each, [])) for each in variants]


@pytest.mark.slow
def test_audits_change_neither_the_weights_nor_the_reports():
    variants = [{"strategy": each} for each in ("ddp", "fsdp", "hsdp")]
    variants += [{"strategy": each, "deterministic": True, "precision": "bf16"} for each in ("ddp", "fsdp")]
    variants += [{"strategy": "mesh", "strategy_options": {"tensor": 2}}]
    for audited, plain in on_ranks(partial(with_and_without, variants), 2, 2)[0]:
        assert_same(audited[:2], plain[:2])
        assert (audited[2], plain[2]) == (3, None)


def test_a_loss_that_never_repeats_turns_it_off_and_blames_nobody(caplog):
    def compute_loss(self, batch):
        return Noisy.compute_loss(self, batch) * (1 + int.from_bytes(os.urandom(4), "little") / 2**34)

    with caplog.at_level(logging.WARNING, "kubetrain"):
        trainer = fit(with_methods(Noisy, compute_loss=compute_loss), extensions=[ALWAYS], **SETTINGS)
    assert (trainer.iteration, trainer.progress.audited_at) == (4, None)
    assert "Audit is off, as a micro-batch gives other gradients when it is repeated" in caplog.text


def test_a_strategy_that_cannot_repeat_a_pass_is_refused():
    with pytest.raises(kt.MisconfigurationException, match="dp cannot have one rank repeat"):
        fit(strategy="dp", extensions=[kt.Audit()])


@pytest.mark.slow
def test_a_loss_over_all_ranks_is_refused():
    task = with_methods(compute_loss=lambda self, batch: kt.gather(self.net(batch[0])).square().sum(0).sqrt()[0])
    with pytest.raises(RuntimeError, match="this loss depends on those of the other ranks"):
        on_ranks(lambda: fit(task, extensions=[kt.Audit()]).iteration, 2)


@pytest.mark.parametrize(
    ("ranks", "checksums", "accused"),
    [
        ("0102", "xaaa", {0}),
        ("0102", "xaxa", {0}),
        ("0102", "axaa", {1}),
        ("0102", "xaya", {0}),
        ("0102", "abac", None),
        ("0101", "xaaa", {0}),
        ("0101", "xaya", {0}),
        ("0101", "abab", set()),
        ("0101", "abcd", None),
        ("0000", "axaa", {0}),
        ("0000", "abab", None),
    ],
)
def test_who_is_outvoted(ranks, checksums, accused):
    assert accused_by(list(zip(map(int, ranks), checksums, strict=True))) == accused


def test_the_last_checkpoint_that_an_audit_vouches_for_is_kept(tmp_path):
    audit = {"type": "Audit", "trigger": "at 3 iterations"}
    fit(
        iterations=9,
        epochs=None,
        output=tmp_path,
        extensions=[audit],
        checkpoint={"trigger": "2 iterations", "keep": 1},
    )
    assert sorted(int(each.name[-3:]) for each in (tmp_path / "checkpoints").iterdir()) == [2, 9]


def test_a_loss_that_sets_itself_up_or_counts_in_a_buffer_is_neither_blamed_nor_changed():
    class Counting(Noisy):
        def __init__(self):
            super().__init__(size=48)
            self.scale = None
            self.register_buffer("calls", torch.zeros(()), persistent=False)

        def collate(self, samples):
            return type("Local", (list,), {})(torch.utils.data.default_collate(samples))

        def compute_loss(self, batch):
            self.calls += 1
            self.scale = 2.0 if self.scale is None else 1.0
            return super().compute_loss(batch) * self.scale / self.calls.item()

    audited, plain = (fit(Counting, extensions=each, **SETTINGS) for each in ([ALWAYS], []))
    assert_same(weights_of(audited), weights_of(plain))
    assert audited.progress.audited_at == 3


@pytest.mark.slow
def test_a_batch_that_leaves_a_rank_idle_is_audited_too():
    settings = SETTINGS | {"params": {"size": 14}, "iterations": 2, "extensions": [ALWAYS]}
    assert on_ranks(lambda: fit(Noisy, **settings).progress.audited_at, 2) == [1, 1]


def test_failed_audits_in_a_row_go_back_no_further_than_the_first_and_take_the_best_weights_along(tmp_path):
    def fail(passes):
        task = with_methods(Unreliable, val_data=lambda self: None)
        extensions = [{"type": "Audit", "trigger": "4 iterations"}, kt.KeepBest("count", "max"), count]
        settings = {"output": tmp_path, "checkpoint": {"trigger": "2 iterations"}, "resume": "allowChanges"}
        with pytest.raises(Corruption):
            fit(task, params={"rank": 0, "passes": passes}, extensions=extensions, epochs=9, batch_size=12, **settings)
        return max(each.name for each in (tmp_path / "checkpoints").iterdir()), (tmp_path / "best.safetensors").exists()

    count = kt.make_extension(priority=kt.PRIORITY_WRITER)(lambda trainer: kt.report(count=trainer.iteration))
    assert [fail(passes) for passes in ([12], [3], [3])] == [("iteration-000000004", False)] * 3

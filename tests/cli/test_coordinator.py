"""Replica 0's decisions, as a table: no process and no clock."""

from dataclasses import replace

import pytest

from kubetrain.agent.rounds import Coordinator, Report, RoundAction, Stall, Standing
from kubetrain.agent.watchdog import straggler_warning
from kubetrain.api.assignment import Membership
from kubetrain.api.heartbeat import Fault, Heartbeat, Ledger
from kubetrain.api.rendezvous import RoundPlan

MEMBERS = Membership(generation=2, replicas=2)
NEW = Report(standing=Standing.READY)
BUSY = Report(standing=Standing.BUSY, round=1, generation=2)
READY, FINISHED = replace(BUSY, standing=Standing.READY), replace(BUSY, standing=Standing.FINISHED)
KILLED = Fault(reason="WorkerKilled", rank=1, time=9.0, iteration=5)
LOST = Fault(reason="PeerLost", rank=0, time=1.0, iteration=5)


def at_work():
    coordinator = Coordinator(lambda: 1234)
    assert coordinator.decide(MEMBERS, [NEW, None], 0).action is RoundAction.BREAK
    assert coordinator.decide(MEMBERS, [NEW, NEW], 0).action is RoundAction.WORK
    return coordinator


def stalled(rank, is_waiting):
    return replace(BUSY, stall=Stall(fault=Fault(reason="Stalled", rank=rank), is_waiting=is_waiting))


@pytest.mark.parametrize(
    ("reports", "action", "blamed"),
    [
        ([BUSY, NEW], RoundAction.WORK, None),
        ([FINISHED, BUSY], RoundAction.WORK, None),
        ([FINISHED, FINISHED], RoundAction.FINISH, None),
        ([FINISHED, None], RoundAction.BREAK, None),
        ([replace(BUSY, fault=LOST), replace(BUSY, fault=KILLED)], RoundAction.BREAK, 1),
        ([BUSY, stalled(1, is_waiting=False)], RoundAction.WORK, None),
        ([stalled(0, is_waiting=True), stalled(1, is_waiting=False)], RoundAction.BREAK, 1),
        ([FINISHED, stalled(1, is_waiting=True)], RoundAction.BREAK, 1),
        ([replace(BUSY, fault=KILLED), NEW], RoundAction.BREAK, 1),
    ],
)
def test_a_round_ends_when_all_have_finished_or_at_the_first_fault(reports, action, blamed):
    decision = at_work().decide(MEMBERS, reports, 0)
    assert (decision.action, decision.round, decision.cause and decision.cause.rank) == (action, 1, blamed)


def test_no_round_starts_on_a_report_from_before_the_last_one():
    coordinator = at_work()
    assert coordinator.decide(MEMBERS, [replace(READY, fault=KILLED), NEW], 0).action is RoundAction.BREAK


@pytest.mark.parametrize(
    ("reports", "reasons", "counted"),
    [
        ([replace(READY, fault=LOST), replace(READY, fault=KILLED)], ["WorkerKilled"], 1),
        ([replace(READY, fault=LOST), READY], ["PeerLost"], 1),
        ([replace(READY, fault=LOST, lost_touch=True), READY], ["PeerLost"], 0),
        ([NEW, replace(READY, generation=1, fault=LOST)], [], 0),
        ([NEW, replace(READY, generation=1, fault=KILLED)], ["WorkerKilled"], 1),
    ],
    ids=["the cause", "unexplained", "a partition", "a lost pod", "a fault and then a lost pod"],
)
def test_each_fault_is_entered_once_even_by_a_new_replica_0(reports, reasons, counted):
    decision = Coordinator(lambda: 1234).decide(MEMBERS, reports, 0)
    assert (decision.action, decision.round) == (RoundAction.WORK, 2)
    assert ([each.reason for each in decision.ledger.faults], decision.ledger.counted) == (reasons, counted)


@pytest.mark.parametrize(
    ("membership", "ledger"),
    [
        (MEMBERS, Ledger(restarts=5, counted=3)),
        (replace(MEMBERS, ledger=Ledger(restarts=3, counted=3)), None),
        (replace(MEMBERS, counted_restarts=1), Ledger(restarts=2, counted=2)),
    ],
)
def test_the_budget_is_shared_with_the_operator_and_outlives_any_agent(membership, ledger):
    decision = Coordinator(lambda: 1234).decide(membership, [NEW, replace(READY, fault=KILLED, ledger=ledger)], 0)
    assert (decision.action, decision.cause, decision.replica) == (RoundAction.GIVE_UP, KILLED, 1)


def test_a_fault_that_repeats_with_no_progress_is_followed_by_a_pause():
    coordinator = Coordinator(lambda: 1234)
    reports = [READY, replace(READY, fault=KILLED, ledger=Ledger(restarts=2, counted=2, faults=[KILLED] * 2))]
    orders = [coordinator.decide(MEMBERS, reports, now) for now in (0, 1.9, 2)]
    assert [(each.action, each.ledger.restarts) for each in orders] == [(RoundAction.BREAK, 3)] * 2 + [
        (RoundAction.WORK, 3)
    ]


@pytest.mark.parametrize(
    ("stack_samples", "named"),
    [
        ([[(100, 600), (110, 600)], [(400, 600), (90, 600)]], "Rank 2 (replica 1)"),
        ([[(300, 600)], [(340, 600)]], None),
        ([[(0, 10)], [(9, 10)]], None),
        ([[(600, 600)]], None),
        ([[], [(100, 600), (600, 600)]], None),
    ],
    ids=["slower", "alike", "too soon", "alone", "a pod is missing"],
)
def test_a_straggler_is_named_only_on_good_evidence(stack_samples, named):
    warning = straggler_warning(RoundPlan.in_order(len(stack_samples)), stack_samples)
    assert (warning and warning.partition(" is ")[0]) == named


def test_a_straggler_is_named_by_the_rank_that_the_plan_gave_it():
    warning = straggler_warning(RoundPlan([0, 2, 1]), [[(100, 600)], [(100, 600)], [(400, 600)]])
    assert warning.startswith("Rank 1 (replica 2) is")


def test_a_round_starts_with_a_plan_that_has_every_pod():
    assert at_work().decision.plan == RoundPlan([0, 1])


def test_a_last_word_keeps_the_totals_and_the_cause_however_long_the_ledger():
    fault = replace(KILLED, message="é" * 2000)
    beat = Heartbeat(job="uid", fault=fault, ledger=Ledger(restarts=40, counted=30, faults=[fault] * 10))
    short = Heartbeat.parse(beat.to_bytes(4096))
    assert (short.ledger.restarts, short.ledger.counted, short.fault.reason) == (40, 30, "WorkerKilled")
    assert short.fault.message.startswith("é" * 100)


def test_the_stall_of_a_pod_that_has_left_since_is_not_entered_again():
    copy = Fault(reason="Stalled", rank=1, replica=1)
    decision = Coordinator(lambda: 1234).decide(MEMBERS, [replace(READY, generation=1, fault=copy), NEW], 0)
    assert (decision.action, decision.ledger.restarts) == (RoundAction.WORK, 0)


@pytest.mark.parametrize(("other", "is_shared"), [(LOST, None), (replace(KILLED, rank=0, replica=0, time=10.0), True)])
def test_the_ledger_says_whether_the_other_pods_stayed_well(other, is_shared):
    reports = [replace(READY, fault=other), replace(READY, fault=replace(KILLED, replica=1))]
    assert Coordinator(lambda: 1234).decide(MEMBERS, reports, 0).ledger.faults[0].is_shared == is_shared

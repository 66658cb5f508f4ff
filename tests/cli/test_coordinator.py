"""Replica 0's decisions, as a table: no process and no clock."""

from dataclasses import replace

import pytest

from kubetrain.agent.coordinator import Coordinator
from kubetrain.agent.messages import Action, Report, Stall, Standing
from kubetrain.agent.stragglers import straggler_warning
from kubetrain.api.assignment import Membership
from kubetrain.api.heartbeat import Fault, Heartbeat, Ledger

MEMBERS = Membership(generation=2, replicas=2)
NEW = Report(standing=Standing.READY)
BUSY = Report(standing=Standing.BUSY, round=1, generation=2)
READY, FINISHED = replace(BUSY, standing=Standing.READY), replace(BUSY, standing=Standing.FINISHED)
KILLED = Fault(reason="WorkerKilled", rank=1, time=9.0, iteration=5)
LOST = Fault(reason="PeerLost", rank=0, time=1.0, iteration=5)


def at_work():
    coordinator = Coordinator(lambda: 1234)
    assert coordinator.decide(MEMBERS, [NEW, None], 0).action is Action.BREAK
    assert coordinator.decide(MEMBERS, [NEW, NEW], 0).action is Action.WORK
    return coordinator


def stalled(rank, is_waiting):
    return replace(BUSY, stall=Stall(fault=Fault(reason="Stalled", rank=rank), is_waiting=is_waiting))


@pytest.mark.parametrize(
    ("reports", "action", "blamed"),
    [
        ([BUSY, NEW], Action.WORK, None),
        ([FINISHED, BUSY], Action.WORK, None),
        ([FINISHED, FINISHED], Action.FINISH, None),
        ([FINISHED, None], Action.BREAK, None),
        ([replace(BUSY, fault=LOST), replace(BUSY, fault=KILLED)], Action.BREAK, 1),
        ([BUSY, stalled(1, is_waiting=False)], Action.WORK, None),
        ([stalled(0, is_waiting=True), stalled(1, is_waiting=False)], Action.BREAK, 1),
        ([FINISHED, stalled(1, is_waiting=True)], Action.BREAK, 1),
        ([replace(BUSY, fault=KILLED), NEW], Action.BREAK, 1),
    ],
)
def test_a_round_ends_when_all_have_finished_or_at_the_first_fault(reports, action, blamed):
    order = at_work().decide(MEMBERS, reports, 0)
    assert (order.action, order.round, order.cause and order.cause.rank) == (action, 1, blamed)


def test_no_round_starts_on_a_report_from_before_the_last_one():
    coordinator = at_work()
    assert coordinator.decide(MEMBERS, [replace(READY, fault=KILLED), NEW], 0).action is Action.BREAK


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
    order = Coordinator(lambda: 1234).decide(MEMBERS, reports, 0)
    assert (order.action, order.round) == (Action.WORK, 2)
    assert ([each.reason for each in order.ledger.faults], order.ledger.counted) == (reasons, counted)


@pytest.mark.parametrize(
    ("membership", "ledger"),
    [
        (MEMBERS, Ledger(restarts=5, counted=3)),
        (replace(MEMBERS, ledger=Ledger(restarts=3, counted=3)), None),
        (replace(MEMBERS, counted_restarts=1), Ledger(restarts=2, counted=2)),
    ],
)
def test_the_budget_is_shared_with_the_operator_and_outlives_any_agent(membership, ledger):
    order = Coordinator(lambda: 1234).decide(membership, [NEW, replace(READY, fault=KILLED, ledger=ledger)], 0)
    assert (order.action, order.cause, order.replica) == (Action.GIVE_UP, KILLED, 1)


def test_a_fault_that_repeats_with_no_progress_is_followed_by_a_pause():
    coordinator = Coordinator(lambda: 1234)
    reports = [READY, replace(READY, fault=KILLED, ledger=Ledger(restarts=2, counted=2, faults=[KILLED] * 2))]
    orders = [coordinator.decide(MEMBERS, reports, now) for now in (0, 1.9, 2)]
    assert [(each.action, each.ledger.restarts) for each in orders] == [(Action.BREAK, 3)] * 2 + [(Action.WORK, 3)]


@pytest.mark.parametrize(
    ("looks", "named"),
    [
        ([[(100, 600), (110, 600)], [(400, 600), (90, 600)]], "Rank 2 (replica 1)"),
        ([[(300, 600)], [(340, 600)]], None),
        ([[(0, 10)], [(9, 10)]], None),
        ([[(600, 600)]], None),
        ([[], [(100, 600), (600, 600)]], None),
    ],
    ids=["slower", "alike", "too soon", "alone", "a pod is missing"],
)
def test_a_straggler_is_named_only_on_good_evidence(looks, named):
    warning = straggler_warning(looks)
    assert (warning and warning.partition(" is ")[0]) == named


def test_a_last_word_keeps_the_totals_and_the_cause_however_long_the_ledger():
    fault = replace(KILLED, message="é" * 2000)
    beat = Heartbeat(job="uid", fault=fault, ledger=Ledger(restarts=40, counted=30, faults=[fault] * 10))
    short = Heartbeat.parse(beat.to_bytes(4096))
    assert (short.ledger.restarts, short.ledger.counted, short.fault.reason) == (40, 30, "WorkerKilled")
    assert short.fault.message.startswith("é" * 100)

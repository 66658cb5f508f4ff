"""The leader of a flexible job, as a table: no process and no clock. And the output, which settles a tie."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from kubetrain.agent.lineups import GATHERING_SECONDS, FlexibleCoordinator, line_up
from kubetrain.agent.rounds import Regrouping, Report, RoundAction, Standing
from kubetrain.api.assignment import Assignment, Candidate, Membership
from kubetrain.api.codec import decode
from kubetrain.api.errors import Outvoted
from kubetrain.api.faults import points_at_the_node
from kubetrain.api.heartbeat import Fault
from kubetrain.api.spec import Spec
from kubetrain.state.sides import Side, has_trained_last, take_side
from kubetrain.state.storage import open_storage

TASK = {"task": "a:B", "epochs": 1, "replicas": 4, "minReplicas": 1, "output": "out"}
MEMBERS = Membership(generation=1, replicas=4, roster=[1] * 4, leaders=[Candidate(replica=0, address="a")])
NEW = Report(standing=Standing.READY)
BUSY = Report(standing=Standing.BUSY, round=1, generation=1)
READY = replace(BUSY, standing=Standing.READY)
LOST = replace(READY, lost_touch=True, fault=Fault(reason="PeerLost"))
ELSEWHERE = Report(standing=Standing.ELSEWHERE)


def leading(replica=0, **fields):
    spec = decode(Spec, {name: value for name, value in (TASK | fields).items() if value})
    return FlexibleCoordinator(
        Assignment(job="j", name="j", namespace="n", replica=replica, spec=spec), lambda: 1, None
    )


def training(coordinator, reports, *times, members=MEMBERS):
    decision = [coordinator.decide(members, reports, now) for now in times or [0]][-1]
    return decision.plan.replicas if decision.action is RoundAction.WORK else None


def test_it_starts_at_once_with_all_its_pods_and_with_fewer_after_a_while():
    assert training(leading(), [NEW] * 4) == [0, 1, 2, 3]
    assert training(leading(), [NEW, NEW, None, NEW], 0, GATHERING_SECONDS - 1) is None
    assert training(leading(), [NEW, NEW, None, NEW], 0, GATHERING_SECONDS) == [0, 1, 3]
    assert training(leading(minReplicas=4), [NEW, NEW, None, NEW], 0, 1000) is None


@pytest.mark.parametrize(
    ("leader", "reports", "fields", "expected"),
    [
        (1, [None, LOST, LOST, LOST], {}, [1, 2, 3]),
        (0, [LOST, None, None, None], {}, None),
        (2, [None, None, LOST, LOST], {}, [2, 3]),
        (2, [None, None, LOST, LOST], {"output": None}, None),
        (0, [LOST, LOST, None, None], {"output": None}, [0, 1]),
        (1, [None, NEW, NEW, NEW], {"output": None}, None),
        (1, [None, LOST, LOST, BUSY], {}, None),
        (1, [None, LOST, LOST, LOST], {"strategy": "mesh", "strategyOptions": {"tensor": 2}}, [1, 2]),
    ],
    ids=["most", "few", "a tie", "no arbiter", "the first", "newcomers", "one hands on", "pairs"],
)
def test_which_side_of_a_partition_may_try(leader, reports, fields, expected):
    coordinator = leading(leader, **fields)
    assert training(coordinator, reports, 0, 1000) == expected
    assert coordinator.decision.ledger.restarts == 0


def test_a_new_leader_waits_for_pods_that_have_yet_to_turn_to_it():
    assert training(leading(1), [None, LOST, LOST, ELSEWHERE], 0, 1) is None
    assert training(leading(1), [None, LOST, LOST, ELSEWHERE], 0, 5) == [1, 2]


def test_a_spare_takes_the_place_of_a_lost_pod_at_once():
    members, coordinator = replace(MEMBERS, replicas=3), leading(replicas=3, minReplicas=None, spares=1)
    assert training(coordinator, [NEW] * 4, members=members) == [0, 1, 2]
    assert training(coordinator, [BUSY, BUSY, BUSY, None], members=members) == [0, 1, 2]
    assert training(coordinator, [READY, None, READY, READY], members=members) == [0, 3, 2]


@pytest.mark.parametrize(("last", "seconds"), [(NEW, 0), (None, GATHERING_SECONDS)], ids=["all", "some"])
def test_newcomers_end_the_round_in_peace_and_that_is_no_fault(last, seconds):
    coordinator, members = leading(), replace(MEMBERS, roster=[1, 1, 0, 0])
    assert training(coordinator, [NEW, NEW], -100, 0, members=members) == [0, 1]
    regrouping = [coordinator.decide(MEMBERS, [BUSY, BUSY, NEW, last], now).regroup for now in (0, seconds)]
    assert regrouping == [None if seconds else Regrouping.KEEP, Regrouping.KEEP]
    done = replace(READY, lost_touch=True)
    assert training(coordinator, [done, BUSY, NEW, last], seconds) == [0, 1]
    assert training(coordinator, [done, done, NEW, last], seconds) == [0, 1, 2, 3][: 4 if last else 3]
    assert coordinator.decision.ledger.restarts == 0


def test_before_a_pod_that_trains_is_left_out_the_state_is_saved():
    coordinator = leading()
    training(coordinator, [NEW] * 4)
    assert coordinator.decide(replace(MEMBERS, replicas=2), [BUSY] * 4, 0).regroup is Regrouping.SAVE


def test_a_workers_fault_counts_though_a_pod_is_missing():
    coordinator, failed = leading(), replace(READY, fault=Fault(reason="WorkerError"))
    assert training(coordinator, [LOST, failed, LOST, None]) == [0, 1, 2]
    assert coordinator.decision.ledger.counted == 1


@pytest.mark.parametrize(("message", "counted"), [("Gloo connectFullMesh failed", 1), ("Outvoted: elsewhere", 0)])
def test_a_lost_peer_counts_unless_a_pod_that_trained_is_gone_or_the_output_is_another_sides(message, counted):
    coordinator, failed = leading(), replace(READY, fault=Fault(reason="PeerLost", message=message))
    training(coordinator, [NEW, NEW, NEW, None], 0, GATHERING_SECONDS)
    assert training(coordinator, [failed, READY, READY, None], 100, 110) == [0, 1, 2]
    assert coordinator.decision.ledger.counted == counted


def test_a_lineup_has_its_leader_first_and_moves_no_other_pod_that_can_stay():
    dice = random.Random(0)
    for _ in range(500):
        before, available = dice.sample(range(8), dice.randint(0, 6)), dice.sample(range(8), dice.randint(1, 8))
        size, leader = dice.randint(1, len(available)), dice.choice(available)
        found = line_up(leader, before, available, size)
        assert (found[0], len(set(found)), set(found) <= set(available)) == (leader, size, True)
        assert all(found[at] == each for at, each in enumerate(before[:size]) if at and each in found[1:])
        assert len(set(found[1:]) & set(before)) == min(size - 1, len(set(before) & set(available) - {leader}))


def side(pods, roster="abcd"):
    return Side("job", frozenset(pods), frozenset(pods), frozenset(roster))


def wins(storage, one):
    try:
        take_side(storage, one)
    except Outvoted:
        return False
    return True


def test_of_two_sides_that_try_at_once_exactly_one_gets_the_output(tmp_path):
    for number in range(30):
        storage = open_storage(str(tmp_path / str(number)))
        storage.check()
        take_side(storage, side("abcd"))
        with ThreadPoolExecutor(2) as threads:
            results = list(threads.map(wins, itertools.repeat(storage), [side("ab"), side("cd")]))
        assert sorted(results) == [False, True]
        assert [has_trained_last(storage, "job", pod) for pod in "ac"] == results


def test_the_loser_gets_it_only_with_a_winner_or_once_the_operator_has_given_those_up(tmp_path):
    storage = open_storage(str(tmp_path))
    tries = [side("abcd"), side("ab"), side("cd"), side("cde", "abcde"), side("bc"), side("ad"), side("ad", "ad")]
    assert [wins(storage, each) for each in tries] == [True, True, False, False, True, False, True]


@pytest.mark.parametrize(
    ("earlier", "own", "left", "expected"),
    [
        ([1, 1], {}, 5, True),
        ([1], {}, 5, False),
        ([1], {}, 1, True),
        ([1, 1], {}, 0, False),
        ([1, 1, 0], {}, 5, False),
        ([1, 1], {"reason": "Stalled"}, 5, False),
        ([1, 1], {"exit_code": 137}, 5, False),
        ([1, 1], {"is_shared": True}, 5, False),
    ],
)
def test_a_pod_suspects_its_node_only_if_the_last_faults_were_all_alike_and_its_own(earlier, own, left, expected):
    faults = [Fault(reason="WorkerKilled", replica=each) for each in earlier]
    assert points_at_the_node(replace(Fault(reason="WorkerKilled", replica=1), **own), faults, left) == expected

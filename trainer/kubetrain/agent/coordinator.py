"""Replica 0's decisions: when a round starts, when it is broken off, whose fault that was, and when to give up."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from kubetrain.agent.messages import Action, Order, Report, Standing
from kubetrain.api.assignment import Membership
from kubetrain.api.faults import latest_ledger, restarts_left, with_fault
from kubetrain.api.heartbeat import MISCONFIGURED, PEER_LOST, Fault

_LONGEST_PAUSE = 20.0


class Coordinator:
    """It needs nothing from before its generation but the reports, so replica 0 can be lost like any other."""

    def __init__(self, open_store: Callable[[], int]) -> None:
        self.order, self._open_store = Order(), open_store
        self._start_at: float | None = None

    def decide(self, membership: Membership, reports: Sequence[Report | None], now: float) -> Order:
        """`reports` are by replica, with None for one that is out of touch."""
        present = [report for report in reports if report]
        are_all_here = len(present) == len(reports)
        if self.order.action is Action.WORK:
            self._watch(present, are_all_here)
        is_ready = (each.standing is Standing.READY and each.round >= self.order.round for each in present)
        if self.order.action is Action.BREAK and are_all_here and all(is_ready):
            if self._start_at is None:
                self._start_at = now + self._judge(membership, present)
            if self.order.action is Action.BREAK and now >= self._start_at:
                number, self._start_at = max(each.round for each in present) + 1, None
                self.order = Order(
                    action=Action.WORK, round=number, store_port=self._open_store(), ledger=self.order.ledger
                )
        return self.order

    def _watch(self, reports: list[Report], are_all_here: bool) -> None:
        current = [each for each in reports if each.round == self.order.round]
        faults = [each.fault for each in current if each.fault]
        busy = [each for each in current if each.standing is Standing.BUSY]
        stalls = [each.stall for each in busy if each.stall]
        if faults or not are_all_here or any(each.standing is Standing.READY or each.lost_touch for each in current):
            self._break(min(faults, key=lambda fault: fault.blame_order, default=None))
        elif len(current) == len(reports) and not busy:
            self.order = replace(self.order, action=Action.FINISH)
        elif len(current) == len(reports) and len(stalls) == len(busy):
            # All of them, or a rank would be blamed for waiting while another compiles or saves.
            self._break(min(stalls, key=lambda stall: (stall.is_waiting, stall.fault.iteration or 0)).fault)

    def _break(self, cause: Fault | None) -> None:
        self.order = replace(self.order, action=Action.BREAK, cause=cause)

    def _judge(self, membership: Membership, reports: list[Report]) -> float:
        """Enter the last round's fault in the ledger, or give up. Returns how long to pause."""
        ledger = latest_ledger([self.order.ledger, *(each.ledger for each in reports), membership.ledger])
        self.order = replace(self.order, ledger=ledger, cause=None)
        last = max(each.round for each in reports)
        faults = [(each.fault, replica) for replica, each in enumerate(reports) if each.fault and each.round == last]
        unexplained = Fault(reason=PEER_LOST, message="the pods lost touch with each other.")
        cause, replica = min(faults, key=lambda each: each[0].blame_order, default=(unexplained, 0))
        is_effect = cause.reason == PEER_LOST
        if is_effect and any(each.generation != membership.generation for each in reports):
            return 0.0  # A pod was lost, and whoever replaced it keeps that record.
        counts = not (is_effect and any(each.lost_touch for each in reports))
        left = restarts_left(membership.failure_policy, membership.counted_restarts + ledger.counted)
        if cause.reason == MISCONFIGURED or (counts and not left):
            self.order = replace(self.order, action=Action.GIVE_UP, cause=cause, replica=replica)
            return 0.0
        ledger = with_fault(ledger, cause if counts else replace(unexplained, iteration=cause.iteration), counts=counts)
        self.order = replace(self.order, ledger=ledger)
        return _pause_after(ledger.faults)


def _pause_after(faults: list[Fault]) -> float:
    """None after progress. Without it, what went wrong may need time to mend, as an outage of the storage does."""
    repeats = sum(1 for _ in itertools.takewhile(lambda each: each.iteration == faults[-1].iteration, faults[-2::-1]))
    return min(2.0 ** (repeats - 1), _LONGEST_PAUSE) if repeats else 0.0

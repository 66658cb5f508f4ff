"""The gang's states, and each transition from each state that it is made in."""

import re
from pathlib import Path

import pytest

import kubetrain_operator
from kubetrain.api.codec import encode
from kubetrain.api.status import Gang, Tally
from kubetrain.api.times import format_time
from kubetrain_operator.builders.names import pod_names
from kubetrain_operator.model.job import TrainingJob
from kubetrain_operator.model.pod import Pod
from kubetrain_operator.plan import gang
from kubetrain_operator.plan.scene import Scene
from tests.operator.world import SETTINGS, START, TASK, UID, job_body

THEN, NOW, SOON = (format_time(START + seconds) for seconds in (-60, 0, 5))

# As release 4be1517 stores them.
CREATING = {"generation": 3, "replicas": 2, "fingerprint": "f", "setbacks": 1}
STARTING = {**CREATING, "created": True, "placedAt": THEN}
RUNNING = {**STARTING, "startedAt": THEN}
REPLACING = {
    **RUNNING,
    "generation": 4,
    "firstGeneration": 3,
    "replaced": {"1": 4},
    "unmade": [1],
    "waitingSince": THEN,
}
FINISHING = {**RUNNING, "finishedAt": THEN}
CLOSED = {**RUNNING, "closed": True, "retryAt": THEN}
EACH_STATE = [CREATING, STARTING, RUNNING, REPLACING, FINISHING, CLOSED]


def scene_of(stored, replicas=(), *, old_pod_runs=False):
    """These replicas have a pod on a node."""
    job = TrainingJob.parse({**job_body(TASK), "status": {"gang": stored} if stored else {}})
    names = [pod_names(job, job.status.gang)[replica] for replica in replicas] + ["retired"] * old_pod_runs
    pods = [Pod(namespace="default", name=name, uid=name, version=1, owner=UID, node="node") for name in names]
    return Scene(job=job, pods=pods, now=START, settings=SETTINGS)


def outcome(before, after):
    """The new state, and the stored fields that differ."""
    old, new = encode(before.gang), encode(after.gang)
    return after.gang.state.name, {key: new.get(key) for key in old.keys() | new.keys() if old.get(key) != new.get(key)}


@pytest.mark.parametrize(
    ("stored", "state"),
    [
        (None, "CLOSED"),
        (CREATING, "CREATING"),
        ({**CREATING, "placedAt": THEN}, "CREATING"),
        (STARTING, "STARTING"),
        (RUNNING, "RUNNING"),
        ({**RUNNING, "suspect": "pod", "suspectedAt": THEN}, "RUNNING"),
        ({**RUNNING, "finished": [0]}, "RUNNING"),
        (REPLACING, "REPLACING"),
        ({**REPLACING, "unmade": []}, "REPLACING"),
        ({**REPLACING, "unmade": [], "waitingSince": None, "wholeAt": THEN}, "RUNNING"),
        *[({**each, "finishedAt": THEN}, "FINISHING") for each in (STARTING, RUNNING, REPLACING)],
        *[({**each, "closed": True}, "CLOSED") for each in EACH_STATE],
    ],
)
def test_the_state_follows_from_the_stored_fields(stored, state):
    found = scene_of(stored).gang
    assert found.state.name == state
    assert "state" not in encode(found)


@pytest.mark.parametrize(
    ("stored", "pods", "seen", "state", "changes"),
    [
        (CREATING, [0], "", "CREATING", {}),
        (CREATING, [0, 1], "", "STARTING", {"created": True, "placedAt": NOW}),
        (CREATING, [0, 1], "started", "RUNNING", {"created": True, "placedAt": NOW, "startedAt": NOW}),
        (STARTING, [0], "", "STARTING", {}),
        (STARTING, [0, 1], "started", "RUNNING", {"startedAt": NOW}),
        (STARTING, [0, 1], "done", "FINISHING", {"finishedAt": NOW}),
        (RUNNING, [], "", "RUNNING", {}),
        (RUNNING, [0, 1], "started done", "FINISHING", {"finishedAt": NOW}),
        (REPLACING, [0], "", "REPLACING", {}),
        (REPLACING, [0, 1], "", "REPLACING", {"unmade": None}),
        (REPLACING, [0, 1], "started old", "REPLACING", {"unmade": None}),
        (REPLACING, [0, 1], "started", "RUNNING", {"unmade": None, "waitingSince": None, "wholeAt": NOW}),
        (REPLACING, [0], "done", "FINISHING", {"finishedAt": NOW}),
        (FINISHING, [], "", "FINISHING", {}),
    ],
)
def test_a_gang_follows_its_pods_and_does_not_go_back_when_one_is_lost(stored, pods, seen, state, changes):
    before = scene_of(stored, pods, old_pod_runs="old" in seen)
    after = gang.advance_gang(before, set(), started="started" in seen, work_is_done="done" in seen)
    assert outcome(before, after) == (state, changes)


FIRST_LOSS = {"generation": 4, "firstGeneration": 3, "replaced": {"1": 4}, "unmade": [1], "waitingSince": NOW}
SECOND_LOSS = {"generation": 5, "replaced": {"0": 5, "1": 4}, "unmade": [0, 1]}


@pytest.mark.parametrize(
    ("stored", "transition", "arguments", "state", "changes"),
    [
        (RUNNING, gang.replace_pods, ([1], "", "", 0), "REPLACING", {**FIRST_LOSS, "setbacks": 0}),
        (RUNNING, gang.replace_pods, ([1], "", "", 5), "REPLACING", {**FIRST_LOSS, "setbacks": 2, "retryAt": SOON}),
        (REPLACING, gang.replace_pods, ([0], "", "", 0), "REPLACING", {**SECOND_LOSS, "setbacks": 0}),
        (REPLACING, gang.rename_pods, ([1],), "REPLACING", {"generation": 5, "replaced": {"1": 5}}),
        (REPLACING, gang.postpone_replacement, (5,), "REPLACING", {"retryAt": SOON}),
        (CREATING, gang.close_gang, ("", "", 5), "CLOSED", {"closed": True, "setbacks": 2, "retryAt": SOON}),
        (RUNNING, gang.close_gang, ("", ""), "CLOSED", {"closed": True, "setbacks": 0, "placedAt": None}),
        (REPLACING, gang.close_gang, ("", ""), "CLOSED", {"closed": True, "setbacks": 0, "placedAt": None}),
        (STARTING, gang.suspend_gang, (), "CLOSED", {"closed": True, "setbacks": 0, "placedAt": None}),
        (CLOSED, gang.suspend_gang, (), "CLOSED", {"retryAt": None, "setbacks": 0, "placedAt": None}),
        (FINISHING, gang.end_gang, (), "CLOSED", {"closed": True}),
        (CLOSED, gang.end_gang, (), "CLOSED", {"retryAt": None}),
        (RUNNING, gang.note_suspect, ("pod",), "RUNNING", {"suspect": "pod", "suspectedAt": NOW}),
        (RUNNING, gang.note_heard, (Tally(restarts=2),), "RUNNING", {"heard": {"restarts": 2, "counted": 0}}),
        (RUNNING, gang.note_lowest_iteration, (7,), "RUNNING", {"iteration": 7}),
        (RUNNING, gang.note_saving_time, (1.5,), "RUNNING", {"savingSeconds": 1.5}),
        (RUNNING, gang.note_recovering_time, (1.5,), "RUNNING", {"recoveringSeconds": 1.5}),
    ],
)
def test_a_decision_changes_these_fields_and_no_others(stored, transition, arguments, state, changes):
    before = scene_of(stored)
    assert outcome(before, transition(before, *arguments)) == (state, changes)


@pytest.mark.parametrize("stored", EACH_STATE)
def test_the_next_gang_has_the_next_generation_and_nothing_of_the_old_pods(stored):
    scene = scene_of({**stored, "closed": True})
    opened = gang.open_gang(scene).gang
    assert opened.state.name == "CREATING"
    assert opened == Gang(
        generation=stored["generation"] + 1, replicas=2, fingerprint=scene.job.fingerprint, revision=1
    )


@pytest.mark.parametrize("transition", [gang.suspend_gang, gang.end_gang])
def test_a_job_that_never_had_pods_gets_no_gang(transition):
    assert transition(scene_of(None)).status.gang is None


def test_only_one_module_changes_the_gang():
    files = Path(kubetrain_operator.__file__).parent.rglob("*.py")
    assert [file.name for file in files if re.search(r"\bgang=", file.read_text())] == ["gang.py"]

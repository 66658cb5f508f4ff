"""The planner, on success, suspension, deadlines and removal."""

import json

import pytest

from kubetrain.api.enums import TrainerState
from kubetrain.api.heartbeat import Progress
from kubetrain.api.status import Phase
from kubetrain_operator.model.job import TrainingJob
from kubetrain_operator.runtime.events import Events
from tests.operator.world import COMMAND, TASK, World, end, request_deletion, run


def holding(world):
    return [condition.type for condition in world.status.conditions if condition.status == "True"]


def test_success_needs_every_replica_and_takes_the_last_word():
    world = World(TASK).start()
    world.exit(0, 0, state=TrainerState.FINISHED, metrics={"loss": "0.5"}, checkpoint="pvc://runs/x/checkpoints/9")
    world.step()
    assert holding(world) == ["Running"]
    world.exit(1, 0, state=TrainerState.FINISHED)
    world.step()
    assert (holding(world), world.status.state) == (["Complete"], "FINISHED")
    assert (world.status.metrics, world.status.checkpoint) == ({"loss": "0.5"}, "pvc://runs/x/checkpoints/9")
    assert len(world.all_pods) == 2


def test_one_agent_that_says_finished_is_success_whatever_becomes_of_the_other_pods():
    world = World({**TASK, "replicas": 4}).start()
    request_deletion(world.pods[0], world.now, grace=3600)
    world.exit(1, 0, state=TrainerState.FINISHED)
    world.exit(2, 137)
    world.step()
    assert (holding(world), len(world.all_pods)) == (["Running"], 4)
    assert world.wake() == 600
    assert (holding(world), world.status.failures) == (["Complete"], [])


def test_a_job_that_finishes_while_a_pod_is_being_replaced_does_not_wait_for_the_replacement():
    world = World(TASK).start()
    leaving = world.pods[0]
    request_deletion(leaving, world.now)
    world.step()
    run(world.pods[0], world.now)
    word = world.beat(generation=1, state=TrainerState.FINISHED, progress=Progress(iteration=9))
    end(leaving, world.now, 0, word.to_bytes().decode())
    world.exit(1, 0, generation=1, state=TrainerState.FINISHED)
    world.step()
    assert (holding(world), world.status.progress.iteration) == (["Complete"], 9)


def test_an_agent_that_is_killed_after_its_heartbeat_said_finished_cannot_fail_the_job():
    world = World({**TASK, "replicas": 1, "failurePolicy": {"maxRestarts": 0}}).start()
    world.heartbeat = world.beat(state=TrainerState.FINISHED)
    world.step()
    assert holding(world) == ["Running"]
    world.exit(0, 137)
    world.step()
    assert (holding(world), world.status.failures) == (["Complete"], [])


def test_a_pod_that_will_not_go_does_not_hold_up_the_deletion_of_its_job():
    world = World(TASK).start()
    world.body["metadata"]["deletionTimestamp"] = "2027-01-01T00:00:00Z"
    for pod in world.pods:
        request_deletion(pod, world.now)
    world.step()
    assert (world.names, world.wake(), world.names) == (["1-0", "1-1"], 140, [])


def test_an_earlier_poll_does_not_replace_the_last_word_once_the_pods_are_gone():
    world = World({**TASK, "replicas": 1}).start()
    world.heartbeat = world.beat(progress=Progress(iteration=3))
    world.exit(0, 0, state=TrainerState.FINISHED, progress=Progress(iteration=9))
    world.step()
    world.all_pods.clear()
    world.step()
    assert world.status.progress.iteration == 9


def test_a_command_that_exits_with_0_because_it_was_deleted_has_not_succeeded():
    world = World({**COMMAND, "replicas": 1}).start()
    request_deletion(world.pods[0], world.now)
    world.exit(0, 0)
    world.step()
    assert (world.status.phase, world.status.reason) == (Phase.RESTARTING, "PodDeleted")


@pytest.mark.parametrize("code", [0, 1])
@pytest.mark.parametrize("edit", [{"replicas": 3}, {"suspend": True}, {"failurePolicy": {"maxRestarts": 9}}, {}])
def test_an_ended_job_stays_ended(code, edit):
    world = World({**COMMAND, "failurePolicy": {"maxRestarts": 0}}).start()
    world.exit(0, code)
    world.exit(1, code)
    world.step()
    conditions = world.status.conditions
    world.all_pods.clear()
    world.edit(**edit)
    world.step(3600)
    assert (world.status.conditions, world.all_pods) == (conditions, {})
    assert holding(world) == ["Failed" if code else "Complete"]


def test_a_job_is_suspended_once_its_pods_have_saved_and_gone():
    world = World(TASK).start()
    world.edit(suspend=True)
    assert (holding(world), world.status.reason) == (["Running"], "Suspending")
    world.exit(0, 143, state=TrainerState.INTERRUPTED, progress=Progress(iteration=7), checkpoint="7")
    world.exit(1, 143, state=TrainerState.INTERRUPTED)
    world.step()
    world.reap()
    status = world.status
    assert (holding(world), status.state, status.checkpoint, status.failures) == (["Suspended"], "INTERRUPTED", "7", [])
    world.edit(suspend=False)
    assert (world.status.phase, world.status.progress.iteration) == (Phase.PENDING, 7)
    assert holding(world.start()) == ["Running"]


@pytest.mark.parametrize("edit", [{"suspend": True}, {"replicas": 3}])
@pytest.mark.parametrize("saved", [5, 40])
def test_a_stop_whose_save_outlasts_the_grace_period_says_what_was_lost_in_status_and_in_an_event(edit, saved):
    world, checkpoint = World(TASK).start(), f"pvc://runs/x/checkpoints/iteration-{saved:09d}"
    world.heartbeat = world.beat(state=TrainerState.RUNNING, progress=Progress(iteration=40), checkpoint=checkpoint)
    world.edit(**edit)
    before, events = TrainingJob.parse(world.body), Events(None)
    world.step(120)
    world.exit(0, 137)
    world.exit(1, 137)
    world.step()
    world.reap()
    lost = (
        "The job was killed at the end of its grace period, which was 120 s. "
        "Iterations 6 to 40 are lost, and will be done again. Raise terminationGracePeriodSeconds."
    )
    assert world.status.warnings == [lost] * (saved == 5)
    events.post_changes(before, world.status)
    events.post_changes(TrainingJob.parse(world.body), world.status)
    posted = [events._line.get_nowait() for _ in range(events._line.qsize())]
    assert [each["message"] for each in posted if each["type"] == "Warning"] == world.status.warnings


@pytest.mark.parametrize(("output", "is_told"), [("pvc://runs/x", True), ("/tmp/x", False)])
def test_a_new_pod_is_told_of_the_last_checkpoint_if_that_should_still_be_there(output, is_told):
    world = World({**TASK, "output": output}).start()
    world.heartbeat = world.beat(state=TrainerState.RUNNING, checkpoint="last")
    world.edit(replicas=3)
    world.reap()
    assignment = json.loads(world.pods[0]["metadata"]["annotations"]["kubetrain.dev/assignment"])
    assert (assignment.get("checkpoint") == "last") == is_told


def test_a_job_that_is_applied_suspended_gets_nothing():
    world = World({**TASK, "suspend": True})
    assert (world.status.phase, world.status.state, world.created) == (Phase.SUSPENDED, "INITIALIZING", [])


def test_resuming_before_the_pods_have_stopped_waits_for_them():
    world = World(TASK).start()
    world.edit(suspend=True)
    world.edit(suspend=False)
    assert (world.status.phase, world.status.gang.generation) == (Phase.RESTARTING, 1)
    world.reap()
    assert (world.start().status.phase, world.status.restarts) == (Phase.RUNNING, 0)


def test_life_cycle_fields_change_without_touching_the_pods():
    world = World(TASK).start()
    world.edit(activeDeadlineSeconds=99, ttlSecondsAfterFinished=1, failurePolicy={"maxRestarts": 0})
    assert (world.status.phase, world.status.observed_generation, len(world.created)) == (Phase.RUNNING, 2, 4)


def test_the_deadline_does_not_count_time_spent_suspended_and_halts_the_pods():
    world = World({**COMMAND, "activeDeadlineSeconds": 30}).start()
    world.step(10)
    world.edit(suspend=True)
    world.reap()
    world.step(3600)
    world.edit(suspend=False)
    assert world.start().wake() == 20
    assert (world.status.phase, world.status.reason) == (Phase.FAILED, "DeadlineExceeded")
    assert [pod["spec"]["activeDeadlineSeconds"] for pod in world.pods] == [1, 1]


def test_the_ttl_also_removes_a_job_whose_spec_cannot_be_read():
    world = World({**TASK, "batchSize": "many", "ttlSecondsAfterFinished": 5})
    assert (world.status.reason, world.created) == ("Misconfigured", [])
    assert "spec.batchSize" in world.status.message
    assert (world.deleted, world.wake(), world.deleted) == (False, 5, True)


def test_a_job_that_is_being_deleted_gets_no_new_pods():
    world = World(TASK).start()
    world.body["metadata"]["deletionTimestamp"] = "2027-01-01T00:00:00Z"
    world.all_pods.clear()
    world.step(60)
    assert (world.all_pods, world.status.failures) == ({}, [])

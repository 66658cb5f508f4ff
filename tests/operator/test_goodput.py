"""Where a job's time goes, in status and in the operator's metrics."""

import itertools

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from kubetrain.api.enums import TrainerState
from kubetrain.api.heartbeat import Fault, Progress
from kubetrain.api.status import Goodput
from kubetrain_operator.model.job import TrainingJob
from kubetrain_operator.runtime.cache import Cache
from kubetrain_operator.runtime.cost import CostMeter
from kubetrain_operator.runtime.metrics import JobMetrics
from tests.operator.world import COMMAND, TASK, UID, World, set_condition


def training(seconds, saving=0, state=TrainerState.RUNNING):
    progress = Progress(iteration=int(seconds), iterations=5000)
    return {"state": state, "progress": progress, "training_seconds": seconds, "saving_seconds": saving}


def report(world, after, *arguments):
    world.heartbeat = world.beat(**training(*arguments))
    world.step(after)


def scrape(world, after=0):
    text = generate_latest(JobMetrics([TrainingJob.parse(world.body)], world.now + after)).decode()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    assert all((s.labels.pop("namespace"), s.labels.pop("trainingjob")) == ("default", "job") for s in samples)
    return {(sample.name.removeprefix("kubetrain_"), *sample.labels.values()): sample.value for sample in samples}


def test_a_job_that_queues_saves_crashes_and_is_suspended_has_each_second_in_one_place():
    world = World({**TASK, "replicas": 1})
    world.step(100)
    world.start()
    report(world, 20, 0)
    report(world, 65, 60, 5)  # Its checkpoint holds 40 of these 60 seconds.
    world.exit(0, 1, fault=Fault(reason="WorkerError"), **training(60, 5))
    world.step()
    world.step(7)
    world.start()
    report(world, 8, 40)
    report(world, 52, 90, 2)
    world.edit(suspend=True)
    world.reap()
    world.step(3600)
    assert world.status.goodput == Goodput(
        queueing_seconds=100,
        starting_seconds=20,
        training_seconds=90,
        saving_seconds=7,
        recovering_seconds=15,
        redone_seconds=20,
    )


def test_restarts_in_place_are_timed_once_whether_or_not_the_operator_saw_them():
    world = World(TASK).start()
    report(world, 0, 0)
    world.heartbeat = world.beat(**training(28), recovering_seconds=2)
    world.step(30)
    assert world.status.goodput == Goodput(training_seconds=28, recovering_seconds=2)
    world.heartbeat = world.beat(**training(30, 0, TrainerState.INTERRUPTED), recovering_seconds=2)
    world.step(3)  # It has been interrupted for a second, and will be for ten.
    assert scrape(world, after=5)["job_time_seconds", "recovering"] == 7
    world.heartbeat = world.beat(**training(24), recovering_seconds=12)  # From a checkpoint, of 20 s.
    world.step(13)
    assert world.status.goodput == Goodput(training_seconds=24, recovering_seconds=12, redone_seconds=10)


def test_a_new_replica_0_starts_its_own_count_of_saving_and_recovering():
    world = World(TASK).start()
    report(world, 0, 0)
    world.heartbeat = world.beat(**training(50, 6), recovering_seconds=4)
    world.step(60)
    del world.all_pods[world.pods[0]["metadata"]["name"]]
    world.step()
    world.step(5)
    world.start()
    report(world, 3, 50)
    world.heartbeat = world.beat(**training(67, 2), recovering_seconds=1)
    world.step(20)
    assert world.status.goodput == Goodput(training_seconds=67, saving_seconds=8, recovering_seconds=13)


def test_the_time_until_a_lost_node_is_missed_is_recovering():
    world = World(TASK).start()
    report(world, 0, 0)
    report(world, 10, 10)
    world.now += 80
    set_condition(world.pods[0], "DisruptionTarget", True, reason="DeletionByTaintManager")
    world.step()
    assert world.status.goodput == Goodput(training_seconds=10, recovering_seconds=80)


def test_a_run_too_short_to_be_seen_running_still_has_its_training_time():
    world = World({**TASK, "replicas": 1}).start()
    world.now += 10
    world.exit(0, 0, **training(3, state=TrainerState.FINISHED))
    world.step()
    assert world.status.goodput == Goodput(starting_seconds=7, training_seconds=3)


def test_a_job_with_no_fault_has_nothing_redone():
    world = World({**TASK, "replicas": 1}).start()
    report(world, 0, 0)
    report(world, 31, 30)  # The heartbeat is a second old.
    assert world.status.goodput == Goodput(training_seconds=30)
    world.now += 12
    world.exit(0, 0, **training(40, state=TrainerState.FINISHED))
    world.step()
    assert world.status.goodput == Goodput(training_seconds=40, saving_seconds=3)


def test_the_final_figures_come_from_any_pod_if_replica_0s_is_gone():
    world = World(TASK).start()
    report(world, 0, 154)
    world.exit(1, 0, metrics={"loss": "0.5"}, **training(500, state=TrainerState.FINISHED))
    del world.all_pods[world.pods[0]["metadata"]["name"]]
    world.step()
    status = world.status
    assert (status.phase, status.progress.iteration, status.metrics) == ("Succeeded", 500, {"loss": "0.5"})


def test_gpu_time_is_counted_by_the_admins_labels_once_and_outlives_the_job():
    meter, cache, versions = CostMeter(["example.com/team"]), Cache(lambda uid: None), itertools.count(2)
    world = World({**TASK, "accelerator": "gpu", "devices": 4}, labels={"example.com/team": "vision"})

    def totals():
        for kind, body in (("TrainingJob", world.body), *(("Pod", pod) for pod in world.pods)):
            body["metadata"]["resourceVersion"] = str(next(versions))
            cache.put(kind, body)
        meter.read(cache, world.now)
        held, trained = (family.samples[0] for family in meter.collect())
        assert held.labels == trained.labels == {"namespace": "default", "label_example_com_team": "vision"}
        return held.value, trained.value

    assert totals() == (0, 0)
    world.step(100)  # Pods with no node hold nothing.
    world.start()
    assert totals() == (0, 0)
    report(world, 10, 0)
    report(world, 60, 60)
    assert totals() == (8 * 70, 8 * 60)
    report(world, 5, 40)  # Back to a checkpoint.
    assert totals() == (8 * 75, 8 * 60)
    report(world, 30, 70)
    assert totals() == (8 * 105, 8 * 70)
    cache.forget_job(UID)
    world.now += 3600
    assert totals() == (8 * 105, 8 * 70)


def test_a_new_leader_counts_no_more_goodput_than_it_has_seen_gpus_held():
    meter, cache, world = CostMeter([]), Cache(lambda uid: None), World({**TASK, "accelerator": "gpu"}).start()
    world.now += 3600
    for version in ("2", "3"):
        for kind, body in (("TrainingJob", world.body), *(("Pod", pod) for pod in world.pods)):
            cache.put(kind, body | {"metadata": body["metadata"] | {"resourceVersion": version}})
        meter.read(cache, world.now)
        report(world, 2, 3600)
    assert [family.samples[0].value for family in meter.collect()] == [4, 4]


def test_training_by_an_earlier_job_on_the_same_output_does_not_count():
    world = World(TASK).start()
    report(world, 0, 1000)
    report(world, 30, 1030)
    assert world.status.goodput == Goodput(training_seconds=30)


def test_time_runs_on_in_the_metrics_with_no_write():
    waiting, running = World(TASK), World(COMMAND).start()
    for world, activity in ((waiting, "queueing"), (running, "training")):
        before = world.status
        world.step(500)
        assert world.status == before
        assert scrape(world)["job_time_seconds", activity] == 500


def test_counters_start_at_0_and_an_ended_job_leaves_its_last_values():
    world = World({**TASK, "accelerator": "gpu", "devices": 4}).start()
    seen = scrape(world)
    assert (seen["job_restarts_total", "PodDeleted"], seen["job_requested_gpus",]) == (0, 8)
    assert ("iterations_total",) not in seen

    del world.all_pods[world.pods[0]["metadata"]["name"]]
    world.step()
    assert scrape(world)["job_info", "Restarting", "PodDeleted"] == 1
    world.start()
    for replica in (0, 1):
        world.exit(replica, 0, metrics={'odd "name"\n': "nan", "loss": "0.25"}, **training(9, 0, TrainerState.FINISHED))
    world.step()
    seen = scrape(world)
    assert (seen["job_restarts_total", "PodDeleted"], seen["job_requested_gpus",]) == (1, 0)
    assert (seen["metric", "loss"], seen["iterations_total",], seen["planned_iterations",]) == (0.25, 9, 5000)
    assert ("metric", 'odd "name"\n') in seen
    assert (seen["job_state", "FINISHED"], seen["job_state", "RUNNING"], seen["job_phase", "Succeeded"]) == (1, 0, 1)

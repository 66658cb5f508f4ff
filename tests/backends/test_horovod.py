"""Real Horovod, over its gloo controller."""

import pytest
from safetensors.torch import load_file

from kubetrain.conformance.ranks import on_ranks
from kubetrain.conformance.suite import run_suite
from tests.backends.tasks import Embedded, Normalised
from tests.support.backends import by_verdict, faults_in, legs, needs, run_with_a_fault
from tests.support.tasks import Noisy, assert_same, fit

pytestmark = needs("horovod")

ADAM = {"params": {"adam": True}, "gradient_clip": {"algorithm": "norm", "value": 0.5}}


@pytest.mark.parametrize(("replicas", "devices"), [(1, 1), (2, 1), (1, 3)])
def test_it_trains_the_model_of_a_plain_torch_loop(replicas, devices):
    results = run_suite("horovod", replicas, devices)
    assert by_verdict(results, "FAILED") | by_verdict(results, "refused") == {}


def test_horovod_carries_the_gradients_and_knows_the_pods(tmp_path, monkeypatch):
    monkeypatch.setenv("HOROVOD_TIMELINE", str(tmp_path / "timeline.json"))

    def train():
        import horovod.torch as hvd

        fit(strategy="horovod")
        place = hvd.rank(), hvd.local_rank(), hvd.cross_rank(), hvd.gloo_enabled()
        hvd.shutdown()
        return place

    assert on_ranks(train, 2, 2) == [(0, 0, 0, True), (1, 1, 0, True), (2, 0, 1, True), (3, 1, 1, True)]
    assert (tmp_path / "timeline.json").read_text().count('"NEGOTIATE_ALLREDUCE"') == 6


def test_nothing_listens_beyond_loopback_and_the_rendezvous_is_closed_again():
    def listeners():
        import os

        import psutil

        fit(strategy="horovod")
        found = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
        return found, int(os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"])

    for found, port in on_ranks(listeners, 2):
        assert {each.ip for each in found} == {"127.0.0.1"}
        assert port not in [each.port for each in found]


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_run_stopped_at_every_iteration_in_turn_is_bit_identical(tmp_path, ranks):
    broken = legs("horovod", ranks, Noisy, [1, 2, 3, 4, 5, None], output=tmp_path, **ADAM)
    assert_same(broken, legs("horovod", ranks, Noisy, **ADAM))


@pytest.mark.parametrize(("first", "second"), [("ddp", "horovod"), ("horovod", "fsdp")])
def test_a_checkpoint_passes_between_strategies(tmp_path, first, second):
    legs(first, 2, Noisy, [2], output=tmp_path, **ADAM)
    assert_same(legs(second, 2, Noisy, output=tmp_path, **ADAM), legs("single_device", 1, Noisy, **ADAM), 1e-5)


def test_batch_norm_is_as_under_ddp():
    assert_same(legs("horovod", 2, Normalised), legs("ddp", 2, Normalised), 1e-5)


def test_sparse_and_bf16_gradients_are_averaged():
    assert_same(legs("horovod", 2, Embedded), legs("single_device", 1, Embedded), 1e-5)


@pytest.mark.parametrize(
    ("rank", "signal", "reason"),
    [(0, "SIGKILL", "WorkerKilled"), (1, "SIGKILL", "WorkerKilled"), (1, "SIGSTOP", "Stalled")],
)
def test_a_killed_or_frozen_worker_is_blamed_and_its_peer_rescues_the_run(tmp_path, rank, signal, reason):
    status = run_with_a_fault(tmp_path, "horovod", rank, signal)
    assert faults_in(status) == [(reason, rank, {"source": "Rescue", "iteration": 3})]
    assert_same(load_file(tmp_path / "out/model.safetensors"), legs("horovod", 2, Noisy))

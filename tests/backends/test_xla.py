"""Real torch_xla, on its CPU device. Each test starts the runtime in processes of its own."""

import os
import sys

import pytest
import torch
from safetensors.torch import load_file

import kubetrain as kt
from kubetrain.conformance.ranks import on_ranks
from kubetrain.conformance.suite import run_suite
from kubetrain.conformance.tasks import Classifier
from kubetrain.strategies import xla
from kubetrain_operator.builders.accelerators import device_variables
from kubetrain_operator.model.job import TrainingJob
from tests.backends.tasks import Normalised
from tests.operator.world import TASK, job_body
from tests.support import processes
from tests.support.backends import by_verdict, faults_in, legs, needs, run_with_a_fault
from tests.support.tasks import Line, Noisy, assert_same, fit, status_of, weights_of

pytestmark = needs("xla")

CLIPPED = {"gradient_clip": {"algorithm": "norm", "value": 0.5}}


class Plain(Noisy):
    """XLA draws other random numbers than the CPU does, so a comparison between them can have no dropout."""

    def __init__(self):
        super().__init__(adam=True)
        self.net[2].p = 0.0


@pytest.mark.parametrize(("strategy", "ranks"), [("xla", 1), ("tpu_spawn", 2)])
def test_it_trains_the_model_of_a_plain_torch_loop(strategy, ranks):
    results = run_suite(strategy, 1, ranks)
    assert by_verdict(results, "FAILED") == {}
    assert by_verdict(results, "refused").keys() == {"fp16 native", "fp16 apex"}


@pytest.mark.parametrize(
    ("strategy", "replicas", "devices"),
    [("ddp", 3, 1), ("ddp2", 2, 2), ("ddp_sharded", 2, 1), ("fsdp", 2, 1), ("hsdp", 2, 2)],
)
def test_the_other_strategies_do_so_on_the_oldest_torch_that_is_supported(strategy, replicas, devices):
    results = run_suite(strategy, replicas, devices)
    assert torch.__version__.startswith("2.9.")
    assert by_verdict(results, "FAILED") | by_verdict(results, "refused") == {}


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_with_dropout_that_is_stopped_at_every_iteration_is_bit_identical(tmp_path, ranks):
    settings = {"params": {"adam": True}, **CLIPPED}
    broken = legs("xla", ranks, Noisy, [1, 2, 3, 4, 5, None], output=tmp_path, **settings)
    assert_same(broken, legs("xla", ranks, Noisy, **settings))


def test_dropout_is_the_same_at_any_size_and_follows_the_seed():
    def draws(seed):
        seen = []

        class Watched(Line):
            def compute_loss(self, batch):
                seen.append(torch.rand(1, device=batch[0].device))
                return super().compute_loss(batch)

        fit(Watched, strategy="xla", seed=seed, micro_batch_size=2, iterations=2)
        return [each.item() for each in seen]

    ((alone, other_seed),) = on_ranks(lambda: (draws(0), draws(1)), 1)
    first, second = on_ranks(lambda: draws(0), 2)
    assert (sorted(first + second), len({*alone, *other_seed})) == (sorted(alone), 16)


@pytest.mark.parametrize(("first", "second"), [("ddp", "xla"), ("xla", "ddp")])
def test_a_checkpoint_passes_between_strategies(tmp_path, first, second):
    legs(first, 2 if first == "ddp" else 1, Plain, [2], output=tmp_path, **CLIPPED)
    resumed = legs(second, 2 if second == "ddp" else 1, Plain, output=tmp_path, **CLIPPED)
    assert_same(resumed, legs("single_device", 1, Plain, **CLIPPED), 1e-5)


def test_buffers_and_weights_come_from_rank_0():
    def train():
        torch.manual_seed(int(os.environ["RANK"]))
        trainer = fit(Normalised(), strategy="xla")
        return {name: each.cpu() for name, each in weights_of(trainer).items()}

    first, second = on_ranks(train, 2)
    assert_same(first, second)
    assert first["net.1.num_batches_tracked"] == 6


@pytest.mark.parametrize(
    ("params", "settings"),
    [({}, {}), ({"adam": True, "dropout": 0.2}, {"micro_batch_size": 4, "precision": "bf16", **CLIPPED})],
    ids=["sgd", "adam, dropout, accumulation, clipping and bf16"],
)
def test_steady_iterations_compile_nothing_and_read_the_device_once(tmp_path, params, settings):
    def train():
        from torch_xla.debug import metrics

        rows = []

        def count(_):
            names = "CompileTime", "TransferFromDeviceTime"
            rows.append([(metrics.metric_data(name) or [0])[0] for name in names])

        # 49 samples: four iterations to an epoch, and the last has another shape. The rate changes at each.
        fit(
            Classifier,
            params=params,
            strategy="xla",
            batch_size=16,
            epochs=6,
            output=tmp_path,
            extensions=[count],
            **settings,
        )
        return rows, [name for name in metrics.counter_names() if name.startswith("aten::")]

    ((rows, fallbacks),) = on_ranks(train, 1)
    compiled, read = torch.tensor(rows).diff(dim=0, prepend=torch.zeros(1, 2, dtype=torch.long)).T.tolist()
    assert (compiled[4:], fallbacks) == ([0] * 20, [])
    assert sum(compiled) <= 10
    assert read == [1, 1, 1, 2] * 6  # The second is the validation's.


def test_fit_spawns_the_ranks_and_its_own_process_takes_no_device(tmp_path):
    trainer = fit(strategy="tpu_spawn", devices=2, output=tmp_path, extensions=[kt.WeightAverage(0.5)])
    assert_same(weights_of(trainer), weights_of(fit()), 1e-5)
    assert "torch_xla" not in sys.modules


def test_a_tpu_job_runs_on_the_cpu_device_only_when_told_to_and_says_so(tmp_path):
    extensions = [{"type": name} for name in ("GradientNorm", "ParameterStatistics", "WeightAverage", "KeepBest")]
    spec = {"task": "kubetrain.examples.digits:Digits", "accelerator": "tpu", "batchSize": 64, "epochs": 3}
    done = processes.kubetrain(
        "run", processes.job_file(tmp_path, **spec, extensions=extensions), "--output", "out", cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    status = status_of(tmp_path / "out")
    assert "runs on XLA's CPU device" in done.stderr
    assert float(status["metrics"]["val_accuracy"]) > 0.9


def test_a_tpu_job_with_no_chip_is_refused_even_after_torch_xla_has_fallen_back_to_the_cpu(tmp_path):
    (tmp_path / "mine.py").write_text("import torch_xla\nfrom tests.support.tasks import Line\n")
    job = processes.job_file(tmp_path, task="mine:Line", accelerator="tpu", batchSize=8, epochs=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(processes.ENVIRONMENT, "PJRT_DEVICE")
        done = processes.kubetrain("run", job, cwd=tmp_path)
    assert (done.returncode, "1 TPU chip(s) here, but torch_xla finds none" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"compile": True}, "compiles every step by itself"), ({"accelerator": "gpu"}, "leave the GPUs idle")],
)
def test_what_it_cannot_honour_is_refused(settings, words):
    with pytest.raises(kt.MisconfigurationException, match=words):
        fit(strategy="xla", **settings)


def test_torch_xla_reads_the_operators_variables_and_libtpu_stays_off_the_agents_port():
    job = TrainingJob.parse(job_body({**TASK, "accelerator": "tpu", "replicas": 2, "devices": 4}))
    ours = {name: value for name, value in device_variables(job, 1).items() if name.startswith("TPU_")}
    # What GKE's device plugin adds. The first keeps torch_xla from asking a metadata server.
    plugins = {
        "TPU_SKIP_MDS_QUERY": "true",
        "TPU_ACCELERATOR_TYPE": "v4-16",
        "TPU_HOST_BOUNDS": "1,1,2",
        "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1",
    }

    def configure():
        os.environ.update(plugins | ours)
        from torch_xla._internal import tpu

        xla.keep_off_the_agents_port(3, 4)
        tpu.configure_topology(3, 4)
        return dict(os.environ)

    (found,) = on_ranks(configure, 1)
    hosts = ours["TPU_WORKER_HOSTNAMES"].split(",")
    assert found["TPU_PROCESS_ADDRESSES"] == ",".join(f"{host}:{port}" for host in hosts for port in range(8477, 8481))
    assert (found["CLOUD_TPU_TASK_ID"], found["TPU_PROCESS_PORT"], found["TPU_PROCESS_BOUNDS"]) == (
        "7",
        "8480",
        "2,2,2",
    )


def test_a_killed_worker_is_restarted_and_the_model_is_the_same(tmp_path):
    status = run_with_a_fault(tmp_path, "xla", rank=0, signal="SIGKILL")
    assert faults_in(status) == [("WorkerKilled", 0, {"source": "Rescue", "iteration": 3})]
    assert_same(load_file(tmp_path / "out/model.safetensors"), legs("xla", 2, Noisy))

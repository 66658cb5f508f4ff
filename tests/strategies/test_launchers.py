import os
import subprocess
import sys
import threading
import time

import pytest
from jupyter_client.manager import start_new_kernel
from safetensors.torch import load_file

import kubetrain as kt
from kubetrain.api.rendezvous import ON_LOOPBACK, listen
from kubetrain.conformance.ranks import RankFailed, on_ranks
from tests.support.processes import ENVIRONMENT, children_of, frozen, is_gone, until
from tests.support.tasks import Line, Noisy, assert_same, fit, log_of, sigterm_at, weights_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("strategy", "devices"), [("auto", 2), ("ddp_spawn", 3), ("ddp_sharded_spawn", 2)])
def test_a_spawn_strategy_hands_the_weights_back(strategy, devices):
    settings = {"micro_batch_size": 2, "params": {"evaluates": True}}
    trainer, expected = fit(Noisy, strategy=strategy, devices=devices, **settings), fit(Noisy, **settings)
    assert (trainer.state, trainer.iteration, trainer.world_size, trainer.task.seen) == ("FINISHED", 6, devices, [])
    assert trainer.observation == pytest.approx(dict(expected.observation), abs=1e-5)
    assert_same(weights_of(trainer), weights_of(expected), 1e-5)


def test_a_spawned_run_stops_resumes_and_evaluates(tmp_path):
    trainer = fit(Noisy, params={"evaluates": True}, devices=2, output=tmp_path, extensions=[sigterm_at(2, rank=1)])
    assert (trainer.state, trainer.iteration) == ("INTERRUPTED", 2)
    trainer.fit()
    assert [row["iteration"] for row in log_of(tmp_path)] == [1, 2, 3, 4, 5, 6]
    assert trainer.validate()["val_loss"] == log_of(tmp_path)[-1]["val_loss"]


def test_a_spawned_ranks_own_error_is_raised_not_its_peers():
    def fail(trainer):
        if trainer.rank == 1:
            raise ZeroDivisionError("mine")

    trainer = kt.Trainer(Line, epochs=2, devices=2, extensions=[fail])
    with pytest.raises(ZeroDivisionError, match="mine") as raised:
        trainer.fit()
    assert ("rank 1" in str(raised.value.__cause__), trainer.state) == (True, "INTERRUPTED")


def test_a_killed_spawned_rank_is_named():
    with pytest.raises(RuntimeError, match="rank 1 was killed by SIGKILL"):
        fit(devices=2, extensions=[lambda trainer: trainer.rank and os.kill(os.getpid(), 9)])


def test_a_stopped_spawned_rank_ends_with_the_program_that_called_fit(tmp_path):
    hold = "lambda trainer: (open(f'rank{trainer.rank}', 'w'), time.sleep(300))"
    program = f"import time\nfrom tests.support.tasks import fit\nfit(devices=2, extensions=[{hold}])"
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, env=ENVIRONMENT) as caller:
        try:
            until(lambda: len(list(tmp_path.glob("rank*"))) == 2)
            ranks = children_of(caller.pid)
            assert len(ranks) == 2
            with frozen(*ranks):
                caller.kill()
                until(lambda: all(map(is_gone, ranks)), 30)
        finally:
            caller.kill()


def test_what_cannot_be_sent_to_a_spawned_rank_is_refused():
    task = Line()
    task.lock = threading.Lock()
    with pytest.raises(kt.MisconfigurationException, match=r"sends the task.*lock"):
        fit(task, devices=2)


def test_fit_works_under_torchrun(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "from kubetrain.session import shares\nfrom tests.support.tasks import *\n"
        "shares._LEAST_BALANCED_BYTES = 0\nfit(Noisy, micro_batch_size=2, output='out')"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with listen("127.0.0.1") as free:
        torchrun.append(f"--master-port={free.getsockname()[1]}")
    subprocess.run([*torchrun, script], cwd=tmp_path, env=ENVIRONMENT | ON_LOOPBACK, check=True, timeout=300)
    assert len(list(tmp_path.glob("out/checkpoints/*/rank-*"))) == 2
    assert_same(load_file(tmp_path / "out/model.safetensors"), weights_of(fit(Noisy, micro_batch_size=2)), 1e-5)


CELL = """
import torch, kubetrain as kt

class InACell(kt.Task):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(2))

    def train_data(self):
        return torch.utils.data.TensorDataset(torch.full((8, 2), 3.0))

    def compute_loss(self, batch):
        return (self.weight - batch[0]).square().mean()

    def make_optimizer(self):
        return torch.optim.SGD(self.parameters(), 0.5)

task = InACell()
task.compute_loss([torch.ones(2)]).backward()  # After this, forking would not be safe.
"""


def test_in_a_jupyter_kernel_spawn_trains_and_ddp_lists_what_would(tmp_path):
    manager, client = start_new_kernel(cwd=str(tmp_path), startup_timeout=120)

    def execute(code, expression="None"):
        reply = client.execute_interactive(
            code, user_expressions={"it": expression}, timeout=300, output_hook=lambda _: None
        )
        content = reply["content"]
        return (
            content["user_expressions"]["it"]["data"]["text/plain"] if content["status"] == "ok" else content["evalue"]
        )

    try:
        execute(CELL)
        trained = execute("kt.Trainer(task, strategy='ddp_spawn', devices=2, epochs=2).fit()", "task.weight.tolist()")
        refused = execute("kt.Trainer(task, strategy='ddp', devices=2, epochs=2)")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert trained == "[2.25, 2.25]"
    assert "interactive session. These are: dp, ddp_spawn, ddp_sharded_spawn" in refused


@pytest.mark.parametrize(
    ("on_rank_1", "message"),
    [
        (lambda: time.sleep(600), r"^ranks \[1\] hang$"),
        (lambda: os._exit(0), "^rank 1 failed: it died$"),
        (lambda: 1 / 0, r"(?s)^rank 1 failed: Traceback.*ZeroDivisionError"),
    ],
    ids=["hangs", "exits", "raises"],
)
def test_a_forked_rank_that_gives_no_result_is_named(on_rank_1, message):
    assert on_ranks(lambda: os.environ["RANK"], 2) == ["0", "1"]
    with pytest.raises(RankFailed, match=message):
        on_ranks(lambda: os.environ["RANK"] == "1" and on_rank_1(), 2, timeout=5)

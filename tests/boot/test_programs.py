"""Scripts and commands under their agents. Most import no torch, which keeps these quick."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from functools import partial

import pytest

from kubetrain.agent.member import Member
from kubetrain.agent.programs import Program, Programs, execute
from kubetrain.agent.record import PodRecord
from kubetrain.agent.rounds import Decision, RoundAction
from kubetrain.agent.scripts import ScriptLauncher
from kubetrain.agent.tracebacks import ends_in_a_traceback, fault_of
from kubetrain.api.assignment import Assignment, Membership
from kubetrain.api.codec import decode, encode
from kubetrain.api.heartbeat import Heartbeat
from kubetrain.api.rendezvous import RoundPlan, listen
from kubetrain.api.spec import Spec
from kubetrain.api.spec.lifecycle import FailurePolicy
from tests.support.processes import is_gone, job_file, kubetrain, running, until
from tests.support.tasks import log_of, status_of

IMPORTS = "import os, pathlib, signal, sys, time, kubetrain\nRANK = int(os.environ.get('RANK', 0))\n"


def script_job(folder, code, **spec):
    (folder / "train.py").write_text(IMPORTS + textwrap.dedent(code))
    return job_file(folder, script="train.py", output="out", **spec)


def test_a_script_runs_once_for_each_device_with_torchruns_variables_and_its_arguments(tmp_path):
    code = """
        names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK".split()
        pathlib.Path(f"seen-{RANK}").write_text(" ".join([*map(os.environ.get, names), *sys.argv[1:]]))
        for step in range(1, 1001):
            kubetrain.report(loss=RANK + 1 / step, iteration=step, note="no number")
    """
    job = script_job(tmp_path, code, replicas=2, devices=2, args=["$(KUBETRAIN_OUTPUT)", "$(date);$HOME"])
    done = kubetrain("run", job, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    seen = [(tmp_path / f"seen-{rank}").read_text() for rank in range(4)]
    assert seen == [f"{rank} {rank % 2} 4 2 {rank // 2} {tmp_path / 'out'} $(date);$HOME" for rank in range(4)]
    status = status_of(tmp_path / "out")
    assert (status["progress"]["iteration"], status["metrics"]) == (1000, {"loss": "0.001"})
    assert done.stderr.count("note must be one number") == 4


def test_one_ranks_exception_restarts_all_and_is_named_with_its_traceback(tmp_path):
    code = """
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        pathlib.Path(f"started-{RANK}-{attempt}").touch()
        while RANK == 0 or not pathlib.Path(f"started-0-{attempt}").exists():
            time.sleep(0.01)
        raise ValueError("bad batch")
    """
    done = kubetrain("run", script_job(tmp_path, code, replicas=2, failurePolicy={"maxRestarts": 1}), cwd=tmp_path)
    status = status_of(tmp_path / "out")
    assert (done.returncode, status["restarts"], len(list(tmp_path.glob("started-*")))) == (1, 1, 4)
    failure = status["failures"][0]
    assert (failure["reason"], failure["rank"], failure["exitCode"]) == ("WorkerError", 1, 1)
    assert failure["message"].startswith("ValueError: bad batch\n")
    assert 'train.py", line 8' in failure["message"]


@pytest.mark.serial
def test_silence_is_a_stall_only_after_a_report_and_status_says_where(tmp_path):
    code = """
        time.sleep(2)
        kubetrain.report(iteration=3)
        def read_the_data():
            time.sleep(600)
        read_the_data()
    """
    job = script_job(tmp_path, code, failurePolicy={"stallTimeout": "1s", "maxRestarts": 0})
    assert kubetrain("run", job, cwd=tmp_path).returncode == 1
    (failure,) = status_of(tmp_path / "out")["failures"]
    assert (failure["reason"], failure["rank"], failure["iteration"]) == ("Stalled", 0, 3)
    assert failure["message"].endswith("line 7 in read_the_data")


@pytest.mark.slow
@pytest.mark.serial
def test_under_torch_the_rank_that_fails_or_hangs_is_blamed_and_not_the_one_that_waits_for_it(tmp_path):
    code = """
        from torch import distributed
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        distributed.init_process_group("gloo")
        distributed.barrier()
        if RANK == 0 and attempt == 1:
            kubetrain.report(iteration=1)
        try:
            if RANK == 1 and attempt == 0:
                raise KeyError("label")
            if RANK == 1 and attempt == 1:
                time.sleep(600)
            distributed.barrier()
        finally:
            distributed.destroy_process_group()
    """
    done = kubetrain("run", script_job(tmp_path, code, replicas=2, failurePolicy={"stallTimeout": "5s"}), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    failures = status_of(tmp_path / "out")["failures"]
    assert [(each["reason"], each["rank"]) for each in failures] == [("WorkerError", 1), ("Stalled", 1)]
    assert failures[0]["message"].startswith("KeyError: 'label'")
    assert failures[1]["message"].endswith("line 14 in <module>")


@pytest.mark.parametrize("is_agreed", [True, False], ids=["all pods agree", "a pod was cut off"])
def test_a_scripts_stall_is_a_fault_only_once_replica_0_has_judged_it_one(is_agreed):
    group, policy = Programs(leads=True), FailurePolicy(stall_timeout="1s")
    try:
        words = [sys.executable, "-c", IMPORTS + "kubetrain.report(iteration=1); time.sleep(600)"]
        group.add(Program("rank 0", 0), partial(execute, words), {})
        stall = until(lambda: group.poll(policy))
        assert (stall.fault.reason, group.faults, group.is_running) == ("Stalled", [], True)
        group.break_off(stall.fault if is_agreed else None)
        until(lambda: group.poll(policy) is None and not group.is_running)
    finally:
        group.kill()
    assert [fault.blame_order < stall.fault.blame_order for fault in group.faults] == [True] * is_agreed


@pytest.mark.parametrize(
    ("plan", "rank", "seen"), [(RoundPlan([0, 2, 1]), 3, "3 1 6"), (None, 5, "5 2 6")], ids=["a plan", "an old leader"]
)
def test_a_pods_ranks_come_from_the_plan_and_its_fault_names_its_replica(tmp_path, plan, rank, seen):
    code = """
        if os.environ["LOCAL_RANK"] == "1":
            sys.exit(" ".join(map(os.environ.get, ["RANK", "GROUP_RANK", "WORLD_SIZE"])))
    """
    (script := tmp_path / "train.py").write_text(IMPORTS + textwrap.dedent(code))
    spec = decode(Spec, {"script": str(script), "replicas": 3, "devices": 2})
    assignment = Assignment(job="uid", name="a", namespace="b", replica=2, spec=spec)
    membership = Membership(generation=1, replicas=3, leader="127.0.0.1")
    member = Member(assignment, ScriptLauncher(assignment, tmp_path), tmp_path, PodRecord())
    decision = decode(Decision, encode(Decision(action=RoundAction.WORK, round=1, plan=plan)))
    member.obey(decision, membership, "127.0.0.1", None)
    try:
        fault = until(lambda: member.poll(membership) or member.fault)
    finally:
        member.group.kill()
    assert (fault.rank, fault.replica, fault.message) == (rank, 2, f"rank {rank} exited with code 1: {seen}")


def test_the_log_has_each_iteration_once_with_the_values_of_the_attempt_that_stands(tmp_path):
    code = """
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if attempt and RANK == 0:
            assert os.listdir("out") == []  # Many scripts refuse an output with files and no checkpoint.
        for step in range(301 if attempt else 1, 501):
            kubetrain.report(loss=step + RANK, attempt=attempt, iteration=step, epoch=step // 100)
            if step % 100 == 0:
                kubetrain.report(score=float("nan"), text="no number")
            if (attempt, step, RANK) == (0, 420, 0):
                os.kill(os.getpid(), signal.SIGKILL)
    """
    done = kubetrain("run", script_job(tmp_path, code, devices=2), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    rows = log_of(tmp_path / "out")
    assert (seconds := [row.pop("elapsed") for row in rows]) == sorted(seconds)
    assert rows == [
        {"iteration": step, "epoch": step // 100, "loss": step, "attempt": step > 300}
        | ({} if step % 100 else {"score": None})
        for step in range(1, 501)
    ]


SAVES_SLOWLY = """
    import subprocess
    loader = subprocess.Popen(["sleep", "600"])
    signal.signal(signal.SIGTERM, lambda *_: pathlib.Path("told").touch())
    pathlib.Path("pids").write_text(f"{os.getpid()} {loader.pid}.")
    while not pathlib.Path("go-on").exists():
        time.sleep(0.01)
    pathlib.Path("saved").write_text(f"loader lives: {loader.poll() is None}")
"""


def pids_in(folder):
    text = until(lambda: (file := folder / "pids").exists() and file.read_text().endswith(".") and file.read_text())
    return [int(pid) for pid in text.rstrip(".").split()]


def let_it_save(folder, process):
    pids = pids_in(folder)
    process.send_signal(signal.SIGTERM)
    until((folder / "told").exists)
    (folder / "go-on").touch()
    assert process.wait() == 143
    assert (folder / "saved").read_text() == "loader lives: True"
    until(lambda: all(map(is_gone, pids)))


def test_a_script_that_saves_on_sigterm_is_waited_for_and_has_not_finished(tmp_path):
    with running("run", script_job(tmp_path, SAVES_SLOWLY), cwd=tmp_path) as process:
        let_it_save(tmp_path, process)


def test_a_script_ends_with_its_agent(tmp_path):
    with running("run", script_job(tmp_path, SAVES_SLOWLY), cwd=tmp_path):
        script, loader = pids_in(tmp_path)
    until(lambda: is_gone(script))
    os.kill(loader, signal.SIGKILL)


@contextmanager
def command_agent(folder, code, shell, *, program="sh", port=0):
    (folder / "train.py").write_text(IMPORTS + textwrap.dedent(code))
    (folder / "membership").write_text(json.dumps({"generation": 4, "replicas": 1}))
    start = f"""
        import pathlib, sys
        from kubetrain.agent.agent import Agent
        from kubetrain.api.assignment import Assignment
        from kubetrain.api.spec import Spec
        where = dict(host="127.0.0.1", port={port}, last_word="last-word")
        assignment = Assignment(job="uid", name="a", namespace="b", replica=0, spec=Spec(), **where)
        sys.exit(Agent(pathlib.Path(), assignment, [{program!r}, "-c", {shell!r}, sys.executable]).run())
    """
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(start)], cwd=folder) as process:
        try:
            yield process
        finally:
            process.kill()


def test_sigterm_reaches_a_trainer_under_a_shell_that_does_not_pass_it_on(tmp_path):
    with command_agent(tmp_path, SAVES_SLOWLY, '"$0" train.py; echo never') as process:
        let_it_save(tmp_path, process)
    last_word = Heartbeat.parse((tmp_path / "last-word").read_bytes())
    assert (last_word.state, last_word.fault, last_word.generation) == ("INTERRUPTED", None, 4)


def test_a_command_keeps_its_exit_code_and_any_descendant_can_report(tmp_path):
    code = """
        import multiprocessing
        def work():
            for step in range(1, 4):
                kubetrain.report(loss=float("nan"), iteration=step, iterations=9)
        multiprocessing.get_context("fork").Process(target=work).start()
    """
    with command_agent(tmp_path, code, '"$0" train.py; echo no data; exit 7') as process:
        assert process.wait() == 7
    last_word = Heartbeat.parse((tmp_path / "last-word").read_bytes())
    assert (last_word.progress.iteration, last_word.progress.iterations, last_word.metrics) == (3, 9, {"loss": "nan"})
    assert last_word.fault.message == "the command exited with code 7: no data"


def test_a_command_that_appends_to_a_log_of_its_own_keeps_it(tmp_path, monkeypatch):
    code = """
        kubetrain.report(loss=1, iteration=1)
        while not os.path.exists("out/kubetrain-log.jsonl"):
            time.sleep(0.01)
        with open("out/log.jsonl", "a") as file:
            file.write("mine")
        kubetrain.report(loss=2, iteration=2)
    """
    monkeypatch.setenv("KUBETRAIN_OUTPUT", str(output := tmp_path / "out"))
    with command_agent(tmp_path, code, '"$0" train.py') as process:
        assert process.wait() == 0
    assert (output / "log.jsonl").read_text() == "mine"
    assert [json.loads(line)["loss"] for line in (output / "kubetrain-log.jsonl").read_text().splitlines()] == [1, 2]


def test_a_command_finishes_even_if_another_pod_has_the_agents_port(tmp_path):
    with listen("127.0.0.1") as taken, command_agent(tmp_path, "", "true", port=taken.getsockname()[1]) as process:
        assert process.wait() == 0
    last_word = Heartbeat.parse((tmp_path / "last-word").read_bytes())
    assert last_word == Heartbeat(job="uid", generation=4, state=last_word.state)
    assert last_word.state == "FINISHED"


def test_a_command_that_cannot_be_run_is_misconfigured(tmp_path):
    with command_agent(tmp_path, "", "", program="./missing") as process:
        assert process.wait() == 2
    last_word = Heartbeat.parse((tmp_path / "last-word").read_bytes())
    assert (last_word.fault.reason, last_word.generation) == ("Misconfigured", 4)
    assert last_word.fault.message == "command: cannot run './missing': No such file or directory."


def test_outside_a_job_report_does_nothing_and_needs_no_torch():
    code = "import sys, threading, kubetrain; kubetrain.report(loss=object()); "
    code += "print(threading.active_count(), 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1 False\n", "")


def traceback(error, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 3, in step', error]
    return "".join(f"{prefix}{line}\n" for line in lines)


LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"
LAUNCHER = traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
IGNORED = "Exception ignored in: <function Loader.__del__>\n" + traceback("OSError: late")
AT_EXIT = "Error in atexit._run_exitfuncs:\n" + traceback("OSError: late")
IN_A_THREAD = "Exception in thread Thread-1:\n" + traceback("EOFError")
IN_A_THREAD += "\nDuring handling of the above exception, another exception occurred:\n\n" + traceback("OSError: late")


@pytest.mark.parametrize(
    ("code", "output", "reason", "rank", "headline"),
    [
        (1, traceback("OSError: logged") + traceback("KeyError: 1"), "WorkerError", None, "KeyError: 1"),
        (1, " 4%\r 5%" + traceback("KeyError: 1", "[rank3]: "), "WorkerError", 3, "KeyError: 1"),
        (1, traceback("KeyError: 1", "[rank3]: ") + traceback(LOST, "[rank2]: ") + LAUNCHER, "WorkerError", 3, "KeyE"),
        (1, traceback(LOST, "[rank2]: ") + LAUNCHER, "PeerLost", 2, LOST),
        (1, traceback("ConnectionResetError: Connection reset by peer"), "WorkerError", None, "ConnectionResetError"),
        (1, traceback("torch.OutOfMemoryError: CUDA out of memory."), "GPUOutOfMemory", None, "torch.OutOfMemory"),
        (1, traceback("KeyError: 1") + IGNORED + AT_EXIT + IN_A_THREAD, "WorkerError", None, "KeyError: 1"),
        (1, IN_A_THREAD + traceback("KeyError: 1") + IGNORED + LAUNCHER, "WorkerError", None, "KeyError: 1"),
        (1, traceback(LOST, "[rank2]: ") + IGNORED + LAUNCHER, "PeerLost", 2, LOST),
        (1, IN_A_THREAD, "WorkerError", None, "OSError: late"),
        (-9, traceback("OSError: logged"), "WorkerKilled", None, "it was killed by SIGKILL."),
        (2, "usage: train.py\nerror: no --lr\n", "WorkerError", None, "it exited with code 2: error: no --lr"),
    ],
)
def test_the_cause_is_picked_from_a_programs_output(code, output, reason, rank, headline):
    fault = fault_of("it", None, code, output)
    assert (fault.reason, fault.rank) == (reason, rank)
    assert fault.message.startswith(headline)


def test_a_threads_traceback_alone_does_not_say_that_a_living_program_has_failed():
    outputs = ["", IN_A_THREAD, traceback("KeyError: 1") + IGNORED]
    assert list(map(ends_in_a_traceback, outputs)) == [False, False, True]

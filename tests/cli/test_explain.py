"""`status` in plain words, and what `submit` shows while it follows."""

import contextlib
import fcntl
import os
import pty
import struct
import termios
from datetime import datetime, timedelta, timezone

import pytest

from kubetrain.cli.cluster.follow import JobDisplay, exit_code
from kubetrain.client.explain import explain
from kubetrain.client.jobs import JobState

FAILURE = {"reason": "WorkerError", "rank": 1, "pod": "p", "node": "n", "exitCode": 1, "message": "Boom\ntraceback"}
TRAINING = {"phase": "Running", "state": "RUNNING", "progress": {"iteration": 30, "iterations": 120, "etaSeconds": 95}}


def job(**status):
    spec = {"task": "a:B", "epochs": 1, "replicas": 2, "output": "pvc://runs/a"}
    return JobState.of({"metadata": {"name": "a"}, "spec": spec, **({"status": status} if status else {})})


def test_the_time_of_a_job_that_waits_runs_on_with_no_write():
    since = (datetime.now(timezone.utc) - timedelta(hours=2)).isoformat()
    waiting = job(goodput={"queueingSeconds": 8}, stopwatch={"activity": "queueing", "since": since})
    assert "2h00m, 0% of it training (2h00m queueing)" in explain(waiting)


def test_a_job_that_has_recovered():
    text = explain(
        job(
            **TRAINING,
            metrics={"accuracy": "0.5", "val_loss": "0.25", "loss": "0.123456"},
            restarts=2,
            countedRestarts=1,
            failures=[FAILURE | {"iteration": 21, "resumed": {"source": "Rescue", "iteration": 20}}],
            goodput={"trainingSeconds": 90, "startingSeconds": 8, "recoveringSeconds": 2},
            warnings=["Careful."],
            unprotectedIterations=4,
            fromALaterRelease=True,
        )
    )
    assert text.splitlines() == [
        "a is training on 2 pods.",
        "",
        "Progress:    iteration 30 of 120, about 1m35s left",
        "Metrics:     loss=0.1235, val_loss=0.25, accuracy=0.5",
        "Output:      pvc://runs/a",
        "At risk:     4 iterations would be redone after a fault",
        "Time:        1m40s, 90% of it training (8s starting, 1m30s training, 2s recovering)",
        "Restarts:    2; 1 counted against the limit of 3",
        "Failure:     WorkerError on rank 1 in iteration 21 in pod p on n, exit code 1: Boom",
        "             It went on from a survivor's state or a snapshot at iteration 20.",
        "Warning:     Careful.",
    ]


@pytest.mark.parametrize(
    ("status", "words", "code"),
    [
        ({}, "No operator has seen it yet", 0),
        ({"reason": "Unschedulable", "message": "0/2 nodes"}, "waiting (Unschedulable).\n  0/2 nodes\nAdd nodes", 0),
        ({"phase": "Suspended"}, "when `suspend` is false", 0),
        ({"phase": "Failed", "reason": "OOMKilled"}, "failed (OOMKilled).\nRaise `resources.limits.memory`", 1),
        ({"phase": "Failed", "reason": "Misconfigured", "message": "\x1b]0;x\x07bad"}, "  ?]0;x?bad\nCorrect", 2),
    ],
)
def test_the_cause_comes_with_the_way_out(status, words, code):
    assert words in explain(job(**status))
    assert exit_code(job(**status)) == code


def test_following_says_each_thing_once(capsys):
    display = JobDisplay()
    starting, failed_once = job(reason="Starting"), job(**TRAINING, failures=[FAILURE])
    finished = job(phase="Succeeded", progress={"iteration": 120, "iterations": 120}, metrics={"loss": "0.5"})
    for seen in (job(), starting, starting, job(**TRAINING), failed_once, failed_once, finished):
        display.show(seen)
    assert capsys.readouterr().err.splitlines() == [
        "a is starting 2 pods.",
        "a is training on 2 pods.",
        "iteration 30/120, 1m35s left",
        "WorkerError on rank 1 in pod p on n, exit code 1: Boom",
        "iteration 120/120: loss=0.5",
    ]


@pytest.mark.parametrize(("rows", "start"), [(24, " 25%|"), (0, "iteration 30/120")])
def test_a_terminal_gets_a_bar_if_it_has_a_size(rows, start):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, 80, 0, 0))
    with os.fdopen(screen, "rb", 0) as shown, os.fdopen(terminal, "w") as stream, contextlib.redirect_stderr(stream):
        with contextlib.closing(JobDisplay()) as display:
            display.show(job(**TRAINING))
        print("END", file=stream, flush=True)
        drawn = b""
        while b"END" not in drawn:
            drawn += shown.read(4096)
    last = drawn.decode().partition("END")[0].rstrip().split("\r")[-1].removeprefix("\n")
    assert last.startswith(start)
    assert last.endswith("iteration 30/120, 1m35s left")

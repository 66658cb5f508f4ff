"""What is read of other processes, checked on real ones."""

import multiprocessing
import os
import signal
import subprocess
import sys

import pytest

from kubetrain.api.processes import (
    Children,
    Executed,
    Forked,
    as_in_a_shell,
    is_alive,
    is_stopped,
    signal_name,
    stat_of,
)
from tests.support.processes import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@pytest.mark.parametrize("name", [b"plain", b"a) Z 1 (b", b"\xff\xfe"])
def test_a_process_is_followed_through_its_life_whatever_its_name(name):
    code = f"open('/proc/self/comm', 'wb', 0).write({name!r}); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], start_new_session=True, **pipes) as process:
        pid = process.pid
        try:
            process.stdout.readline()
            assert (stat_of(pid).parent, stat_of(pid).session) == (os.getpid(), pid)
            assert (is_alive(pid), is_stopped(pid)) == (True, False)
            os.kill(pid, signal.SIGSTOP)
            os.waitpid(pid, os.WUNTRACED)
            assert (is_alive(pid), is_stopped(pid)) == (True, True)
        finally:
            os.kill(pid, signal.SIGKILL)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        assert (stat_of(pid).is_zombie, is_alive(pid)) == (True, False)
    assert (stat_of(pid), is_alive(pid), is_stopped(pid)) == (None, False, False)


def by_exec(words):
    return Executed(words, dict(os.environ))


def by_fork(words):
    return Forked(multiprocessing.get_context("spawn"), os.execvp, words[0], words)


@pytest.mark.parametrize("start", [by_exec, by_fork])
def test_children_are_watched_stopped_and_killed_alike_by_fork_and_by_exec(start, tmp_path):
    stubborn = ["sh", "-c", f"trap '' TERM; touch {tmp_path}/ready; exec sleep 600"]
    children = Children(map(start, [["sh", "-c", "exit 3"], ["sleep", "600"], stubborn]))
    try:
        until(lambda: children[0].exit_code and (tmp_path / "ready").exists())
        children.stop()
        children[1].join()
        assert [each.exit_code for each in children] == [3, -signal.SIGTERM, None]
    finally:
        children.kill()
    assert [each.exit_code for each in children] == [3, -signal.SIGTERM, -signal.SIGKILL]


def test_what_a_fork_has_started_is_killed_with_it_even_after_its_end(tmp_path):
    child = by_fork(["sh", "-c", f"sleep 600 & echo $! > {tmp_path}/pid"])
    try:
        until(lambda: child.exit_code == 0)
        grandchild = int((tmp_path / "pid").read_text())
        assert is_alive(grandchild)
    finally:
        child.kill()
    until(lambda: not is_alive(grandchild))


def test_exit_codes_and_signals_are_given_as_a_shell_would():
    assert [as_in_a_shell(code) for code in (0, 3, -9)] == [0, 3, 137]
    assert [signal_name(number) for number in (9, 40)] == ["SIGKILL", "signal 40"]

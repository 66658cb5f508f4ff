"""What is read of other processes, checked on real ones."""

import os
import signal
import subprocess
import sys

import pytest

from kubetrain.api.processes import as_in_a_shell, is_alive, is_stopped, signal_name, stat_of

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


def test_exit_codes_and_signals_are_given_as_a_shell_would():
    assert [as_in_a_shell(code) for code in (0, 3, -9)] == [0, 3, 137]
    assert [signal_name(number) for number in (9, 40)] == ["SIGKILL", "signal 40"]

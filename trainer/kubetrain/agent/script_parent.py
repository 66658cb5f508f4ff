"""The warm parent of one rank of a script: `python -m kubetrain.agent.script_parent SOCKET SCRIPT [FRAMEWORK]`.

It runs the script's leading imports, with that rank's variables, and forks for each round. Where the imports have left
something that a fork would break, it runs the script itself, and the next round gets a new parent.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import socket
import sys
import threading
from pathlib import Path
from types import ModuleType

from kubetrain.agent.script_source import ScriptSource
from kubetrain.api.processes import end_with_parent_thread

MESSAGE_BYTES = 4096
_CUDA_NOT_INITIALIZED = 3


def serve(agent: socket.socket, script: Path) -> None:
    """Returns in the process that is to run the script. The agent hears its id, and later its exit code."""
    own_output, is_warm = [os.dup(1), os.dup(2)], False
    while True:
        file, output, *_ = socket.recv_fds(agent, MESSAGE_BYTES, len(own_output))
        if not file:
            sys.exit()
        sys.argv[1:], variables = json.loads(Path(os.fsdecode(file)).read_bytes())
        os.environ.update(variables)
        _print_to(output)
        for each in output:
            os.close(each)
        if not (is_warm := is_warm or _warm_up(ScriptSource(script))):
            return
        if not (pid := os.fork()):
            os.setsid()
            end_with_parent_thread()
            return
        _print_to(own_output)
        agent.send(str(pid).encode())
        agent.send(str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])).encode())


def _print_to(descriptors: list[int]) -> None:
    for number, each in enumerate(descriptors, 1):
        os.dup2(each, number)


def _warm_up(source: ScriptSource) -> bool:
    """Returns whether this process can be forked."""
    if sys.platform != "linux":
        return False
    gc.disable()  # Imports make little garbage, and a fifth of their time would go to looking for it.
    try:
        exec(compile(source.leading_imports(), sys.argv[0], "exec"), {})
        if "torch" in sys.modules and not source.may_set_up_the_compiler:
            importlib.import_module("torch._dynamo")  # As building the first optimizer would.
            importlib.import_module("kubetrain.scripts.session")
    except Exception:  # The script meets it again, in its own line.
        return False
    finally:
        gc.freeze()  # Or each fork's first full collection would copy every page that it shares with its parent.
        gc.enable()
    return threading.active_count() == 1 and not _has_started_cuda()


def _has_started_cuda() -> bool:
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED)
    return False


def main() -> None:
    descriptor, script, *framework = sys.argv[1:]
    sys.argv, sys.path[0] = [script], str(Path(script).resolve().parent)
    with socket.socket(fileno=int(descriptor)) as agent:
        serve(agent, Path(script))
    if framework:
        importlib.import_module("kubetrain.scripts.frameworks").recover_in(*framework)
    module = sys.modules["__main__"] = ModuleType("__main__")  # runpy's would be gone before the exit handlers run.
    module.__file__ = str(Path(script).absolute())
    exec(compile(Path(script).read_bytes(), module.__file__, "exec"), vars(module))


if __name__ == "__main__":
    main()

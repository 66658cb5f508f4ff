"""Imported by the warm parent alone: everything slow to import, and nothing that runs user code or touches a device."""

import gc
import signal
import weakref

# A signal to the whole group must leave the parent alive, to report how its workers end. Blocked and not ignored,
# so that a worker which gets one just after its fork does not lose it.
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

gc.disable()  # Imports make little garbage, and a fifth of their time would go to looking for it.

import torch  # noqa: E402

import kubetrain.agent.worker  # noqa: E402, F401
from kubetrain.training.settings import Settings, default_extensions, read_settings  # noqa: E402

torch.compiler.disable(print)  # This imports torch's compiler, as building the first optimizer would.

# This compiles patterns, resolves annotations and imports modules, which every round would otherwise pay for.
default_extensions(*read_settings(vars(Settings(output="output", epochs=1))))

# At its exit a worker would otherwise unregister torch's operators one by one, while the next round waits.
for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
    finalizer.atexit = False

gc.freeze()  # Or each worker's first full collection would copy every page that it shares with its parent.
gc.enable()

"""Imported by the warm parent alone: everything slow to import, and nothing that runs user code or touches a device."""

import gc
import signal

# A signal to the whole group must leave the parent alive, to report how its workers end. Blocked and not ignored,
# so that a worker which gets one just after its fork does not lose it.
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

gc.disable()  # Imports make little garbage, and a fifth of their time would go to looking for it.

import torch._dynamo  # noqa: E402, F401  Building the first optimizer would import it.

import kubetrain.agent.worker  # noqa: E402, F401

gc.freeze()  # Or each worker's first full collection would copy every page that it shares with its parent.
gc.enable()

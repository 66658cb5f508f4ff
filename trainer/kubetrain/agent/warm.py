"""Imported by the warm parent alone: everything slow to import, and nothing that runs user code or touches a device."""

import signal

# A signal to the whole group must leave the parent alive, to report how its workers end. Blocked and not ignored,
# so that a worker which gets one just after its fork does not lose it.
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

import torch._dynamo  # noqa: E402, F401  Building the first optimizer would import it.

import kubetrain.agent.worker  # noqa: E402, F401

"""Two real ranks on whatever the machine has."""

from kubetrain.conformance.ranks import on_ranks
from kubetrain.conformance.suite import pose_as_own_host


def on_two_ranks(function):
    """With `accelerator="gpu"`, they share the first GPU, and talk through NCCL."""
    return on_ranks(lambda: pose_as_own_host() or function(), 2)

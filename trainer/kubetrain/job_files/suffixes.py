"""The name and the output of a run that stands beside others of the same file."""

import time

from kubetrain.api.spec import Spec
from kubetrain.job_files.job import MAX_NAME


def time_suffix() -> str:
    return time.strftime("%m%d-%H%M%S")


def suffixed_name(name: str, suffix: str) -> str:
    return f"{name[: MAX_NAME - len(suffix) - 1].rstrip('-.')}-{suffix}"


def suffixed_output(output: str, suffix: str, spec: Spec) -> str:
    """Beside the output. Inside it where there is no room beside it: in a whole claim, bucket or mount, or in `.`."""
    bare = output.rstrip("/")
    is_a_whole_store = "://" in output and "/" not in bare.partition("://")[2]
    is_a_mount = bare in (str(each.get("mountPath")).rstrip("/") for each in spec.volume_mounts)
    is_unnamed = bare.rpartition("/")[2] in ("", ".", "..", "~")
    return f"{bare}{'/' if is_a_whole_store or is_a_mount or is_unnamed else '-'}{suffix}"

"""How long `submit --replace` waits. tests/cluster/test_command_line.py has it succeed."""

from types import SimpleNamespace

import pytest

from kubetrain.cli.cluster.job import Job
from kubetrain.cli.cluster.kubectl import ClusterError
from kubetrain.cli.cluster.submit import _delete


@pytest.mark.parametrize(
    ("fields", "seconds"), [({}, 210), ({"podTemplate": {"spec": {"terminationGracePeriodSeconds": 600}}}, 690)]
)
def test_a_job_that_does_not_go_is_given_up_on_after_its_grace_period(fields, seconds):
    def delete(*arguments):
        assert f"--timeout={seconds}s" in arguments
        raise ClusterError("error: timed out waiting for the condition on trainingjobs/old")

    job = Job.of({"metadata": {"name": "old"}, "spec": {"command": ["true"], **fields}})
    with pytest.raises(ClusterError, match=f"old is still being deleted after {seconds} s"):
        _delete(SimpleNamespace(delete=delete, flags=[]), job)

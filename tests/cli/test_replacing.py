"""How long `submit --replace` waits. tests/cluster/test_command_line.py has it succeed."""

from types import SimpleNamespace

import pytest

from kubetrain.client import submit
from kubetrain.client.errors import ConflictError
from kubetrain.client.jobs import JobState


@pytest.mark.parametrize(
    ("fields", "seconds"), [({}, 210), ({"podTemplate": {"spec": {"terminationGracePeriodSeconds": 600}}}, 690)]
)
def test_a_job_that_does_not_go_is_given_up_on_after_its_grace_period(monkeypatch, fields, seconds):
    def watch_in_vain(connection, jobs, timeout):
        assert timeout == seconds
        yield from (*jobs, None)

    monkeypatch.setattr(submit, "watch_jobs", watch_in_vain)
    job = JobState.of({"metadata": {"name": "old", "uid": "1"}, "spec": {"command": ["true"], **fields}})
    with pytest.raises(ConflictError, match=f"old is still being deleted after {seconds} s"):
        submit._delete(SimpleNamespace(delete=lambda *_, **__: None, flags=[]), job)

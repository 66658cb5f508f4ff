"""The agent's port, with a real agent that is waiting for its peer."""

import http.client
import json
import subprocess
import sys

import pytest

from kubetrain.api.assignment import Assignment, Membership
from kubetrain.api.codec import decode, encode
from kubetrain.api.heartbeat import Heartbeat
from kubetrain.api.spec import Spec
from tests.support.processes import ENVIRONMENT, until

pytestmark = pytest.mark.slow


@pytest.fixture
def agent(tmp_path):
    spec = decode(Spec, {"task": "tests.support.tasks:Line", "epochs": 10**6, "batchSize": 4})
    place = {"host": "127.0.0.1", "port": 0, "last_word": str(tmp_path / "last")}
    assignment = Assignment(job="uid", name="job", namespace="team", replica=0, spec=spec, **place)
    (tmp_path / "assignment").write_text(json.dumps(encode(assignment)))
    with subprocess.Popen([sys.executable, "-m", "kubetrain.agent", tmp_path], env=ENVIRONMENT) as process:
        port = int(until(lambda: (tmp_path / "port").exists() and (tmp_path / "port").read_text()))

        def ask(route, body=None):
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
            connection.request("POST" if body else "GET", route, body)
            response = connection.getresponse()
            return response.status, response.read()

        def begin(replicas):
            membership = Membership(generation=4, replicas=replicas, leader="127.0.0.1", leader_port=port)
            (tmp_path / "membership").write_text(json.dumps(encode(membership)))

        process.ask, process.begin = ask, begin
        yield process
        process.kill()


def test_only_the_jobs_own_agents_of_this_generation_can_join(agent, tmp_path):
    def join(**changes):
        return agent.ask("/join", json.dumps({"job": "uid", "generation": 4, "replica": 1} | changes))

    strangers = {"generation": 3}, {"job": "other"}, {"replica": 3}, {"replica": [1]}
    agent.begin(replicas=3)
    until(lambda: join()[0] == 200)
    assert [join(**each)[0] for each in strangers] == [403] * 4
    assert [agent.ask("/join", body)[0] for body in ("[]", "{" * 900)] == [400] * 2
    assert Heartbeat.parse(agent.ask("/heartbeat")[1]) == Heartbeat(job="uid", generation=4)
    agent.terminate()
    assert (agent.wait(60), Heartbeat.parse((tmp_path / "last").read_bytes()).state) == (143, "INTERRUPTED")


def test_the_agent_serves_progress_and_metrics_while_it_trains(agent):
    agent.begin(replicas=1)
    beat = until(lambda: (beat := Heartbeat.parse(agent.ask("/heartbeat")[1])).metrics and beat)
    assert (beat.state, beat.progress.iterations, "loss" in beat.metrics) == ("RUNNING", 5 * 10**6, True)
    until(lambda: b'kubetrain_metric{name="loss",namespace="team",trainingjob="job"}' in agent.ask("/metrics")[1])

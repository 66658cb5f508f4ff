"""A real Prometheus scrapes a real job."""

import json
import math
import urllib.request

from tests.cluster.kube import OPERATOR_NAMESPACE, REPO, eventually, get, line, needs_own_cluster, prometheus, run

NEED_A_GPU = ("GPU memory", "GPU utilisation")


def panel_queries(variables):
    for path in sorted((REPO / "charts/kubetrain/dashboards").glob("*.json")):
        for panel in json.loads(path.read_text())["panels"]:
            for target in panel["targets"]:
                query = target["expr"]
                for name, value in variables.items():
                    query = query.replace(f"${name}", value)
                yield panel["title"], query


@needs_own_cluster
def test_every_panel_has_data_for_a_healthy_job_that_has_saved_and_promtool_passes_its_metrics(start, name, tasks):
    spec = {**line(tasks), "params": {"pause": 0.1}, "replicas": 2, "iterations": 10_000}
    job = start({**spec, "checkpoint": {"trigger": "20 iterations"}, "output": f"pvc://runs/{name}"})
    job.until(lambda status: "checkpoint" in status)

    variables = {"namespace": "default", "job": name, "metric": ".*", "__rate_interval": "1m", "__range": "1h"}
    queries = list(panel_queries(variables))
    assert len(queries) > 40

    def empty_panels():
        answers = [(title, prometheus(query)) for title, query in queries]  # A bad query raises, for a GPU panel too.
        return [title for title, values in answers if title not in NEED_A_GPU and not any(map(math.isfinite, values))]

    eventually(empty_panels, lambda titles: not titles)
    assert prometheus(f'ALERTS{{trainingjob="{name}", alertstate="firing"}}') == []

    operators = get("pods", "--namespace", OPERATOR_NAMESPACE, "-l", "app.kubernetes.io/name=kubetrain")["items"]
    for pod in job.pods() + [pod for pod in operators if "deletionTimestamp" not in pod["metadata"]]:
        port = pod["spec"]["containers"][0]["ports"][0]["containerPort"]
        with urllib.request.urlopen(f"http://{pod['status']['podIP']}:{port}/metrics") as answer:
            text = answer.read().decode()
        assert "kubetrain_" in text
        run("promtool", "check", "metrics", stdin=text)

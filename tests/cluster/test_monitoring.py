"""A real Prometheus scrapes a real job."""

import json
import math
import urllib.request

from tests.cluster.kube import (
    OPERATOR_NAMESPACE,
    REPO,
    WAITS,
    eventually,
    get,
    kubectl,
    line,
    needs_own_cluster,
    prometheus,
    run,
    set_gpus,
    shell,
)

NEED_A_GPU = ("GPU memory", "GPU utilisation", "MFU")
OF_COST = ("GPU-hours", "GPU goodput", "GPUs held", "GPUs training")
VARIABLES = {"namespace": "default", "metric": ".*", "cost_by": "namespace", "__rate_interval": "1m", "__range": "1h"}


def panel_queries(variables):
    for path in sorted((REPO / "charts/kubetrain/dashboards").glob("*.json")):
        for panel in json.loads(path.read_text())["panels"]:
            for target in panel["targets"]:
                query = target["expr"]
                for name, value in (variables | {"metric": "loss"} if path.stem == "sweep" else variables).items():
                    query = query.replace(f"${name}", value)
                yield panel["title"], query


@needs_own_cluster
def test_every_panel_has_data_for_a_healthy_job_that_has_saved_and_promtool_passes_its_metrics(start, name, tasks):
    spec = {**line(tasks), "params": {"pause": 0.1}, "replicas": 2, "iterations": 10_000}
    spec |= {"checkpoint": {"trigger": "20 iterations"}, "output": f"pvc://runs/{name}"}
    settings = 'params.note="a\\b" {{x}}\n$y'
    job = start(spec, labels={"kubetrain.dev/sweep": name}, annotations={"kubetrain.dev/settings": settings})
    job.until(lambda status: "checkpoint" in status)

    queries = list(panel_queries(VARIABLES | {"job": name, "sweep": name}))
    assert len(queries) > 40

    def empty_panels():
        answers = [(title, prometheus(query)) for title, query in queries]  # A bad query raises, for a GPU panel too.
        empty = [title for title, values in answers if not any(map(math.isfinite, values))]
        return [title for title in empty if title not in NEED_A_GPU + OF_COST]

    eventually(empty_panels, lambda titles: not titles)
    assert prometheus(f"max(kubetrain_job_trial{{settings={json.dumps(settings)}}})") == [1]
    assert prometheus(f'ALERTS{{trainingjob="{name}", alertstate="firing"}}') == []

    operators = get("pods", "--namespace", OPERATOR_NAMESPACE, "-l", "app.kubernetes.io/name=kubetrain")["items"]
    for pod in job.pods() + [pod for pod in operators if "deletionTimestamp" not in pod["metadata"]]:
        port = pod["spec"]["containers"][0]["ports"][0]["containerPort"]
        with urllib.request.urlopen(f"http://{pod['status']['podIP']}:{port}/metrics") as answer:
            text = answer.read().decode()
        assert "kubetrain_" in text
        run("promtool", "check", "metrics", stdin=text)


@needs_own_cluster
def test_the_cost_panels_count_a_jobs_gpus_and_keep_them_once_it_is_deleted(start, namespace, gpu_node):
    set_gpus(gpu_node, 2)
    job = start(shell(WAITS, accelerator="gpu", devices=2), namespace=namespace)
    queries = {title: query for title, query in panel_queries(VARIABLES | {"namespace": namespace}) if title in OF_COST}
    assert len(queries) == len(OF_COST)
    eventually(lambda: all(sum(prometheus(query)) > 0 for query in queries.values()))
    (held,) = prometheus(counter := f'sum(kubetrain_gpu_seconds_total{{namespace="{namespace}"}})')
    kubectl("delete", "tj", job.name, "-n", namespace)
    eventually(lambda: prometheus(f'kubetrain_job_info{{namespace="{namespace}"}}'), lambda left: not left)
    assert prometheus(counter)[0] >= held
    assert 0 < prometheus(queries["GPU goodput"])[0] <= 1

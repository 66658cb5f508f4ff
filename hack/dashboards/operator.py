"""The operator: is one leading, and does it keep up?"""

from hack.dashboards.panels import graph, new_dashboard, number

REQUESTS = "kubetrain_operator_api_requests_total"
RESULT_COLOURS = {"ok": "green", "stale": "blue", "refused": "orange", "error": "red"}


def _quantile(share):
    buckets = "sum by (le) (rate(kubetrain_operator_reconcile_seconds_bucket[$__rate_interval]))"
    return f"histogram_quantile({share}, {buckets}) >= 0"  # With no passes it is NaN.


def _headline():
    leader, names = "max(kubetrain_operator_leader) or vector(0)", {0: ("None", "red"), 1: ("Elected", "green")}
    backlog = 'sum(kubetrain_operator_queue_depth{lane="change"})'
    errors = f'sum(increase({REQUESTS}{{result="error"}}[$__range]))'
    return [
        number("Leader", "Without one, jobs train on but are not restarted.", leader, "none", width=5, names=names),
        number("Replicas", "Those that answer scrapes.", "count(kubetrain_operator_leader)", "none", width=5),
        number("Jobs", "In any phase.", "count(kubetrain_job_info) or vector(0)", "none", width=4),
        number("Backlog", "Jobs with a change that waits to be handled.", backlog, "none", width=5, bad_from=100),
        number("API errors", "In the time shown.", errors, "none", width=5, decimals=0, bad_from=1),
    ]


def _trends():
    depth = {"{{lane}}": "sum by (lane) (kubetrain_operator_queue_depth)"}
    times = {"median": _quantile(0.5), "99th percentile": _quantile(0.99)}
    passes = {"passes": "sum(rate(kubetrain_operator_reconcile_seconds_count[$__rate_interval]))"}
    requests = {"{{result}}": f"sum by (result) (rate({REQUESTS}[$__rate_interval]))"}
    memory = {"{{pod}}": "max by (pod) (kubetrain_operator_memory_bytes)"}
    return [
        graph("Queue depth", "Changes should stay near 0. Progress waits its turn by design.", "none", depth),
        graph("Reconcile time", "One pass over one job, mostly spent waiting for the API server.", "s", times),
        graph("Reconciles", "Passes a second.", "ops", passes),
        graph(
            "API requests",
            "Stale ones are normal. Refused ones mean a quota, a policy or missing rights. Watches are not counted.",
            "reqps",
            requests,
            width=12,
            colours=RESULT_COLOURS,
        ),
        graph("Memory", "Resident. Only the leader holds the jobs.", "bytes", memory, width=12),
    ]


def build_operator():
    board = new_dashboard("Operator", "operator", "The health of kubetrain's operator.")
    for panel in (*_headline(), *_trends()):
        board.with_panel(panel)
    return board

"""All jobs: who runs, who waits and why, and what the GPUs are used for."""

from hack.dashboards.panels import (
    ACTIVITY_COLOURS,
    PHASE_COLOURS,
    graph,
    job_table,
    new_dashboard,
    number,
    or_none,
    variable,
)

WAITING = "Pending|Restarting"


def _per_job(metric, *labels, where=""):
    """One series for a job, whichever pod exported it."""
    return f'max by ({", ".join(("namespace", "trainingjob", *labels))}) ({metric}{{namespace=~"$namespace"{where}}})'


def _in_phase(phases):
    return _per_job("kubetrain_job_phase", "phase", where=f', phase=~"{phases}"')


GPUS = _per_job("kubetrain_job_requested_gpus")
GPUS_BY_PHASE = f"{_in_phase('Running|' + WAITING)} * on (namespace, trainingjob) group_left {GPUS}"
TIME = _per_job("kubetrain_job_time_seconds", "activity")
TRAINING = _per_job("kubetrain_job_time_seconds", where=', activity="training"')
RESTARTS = _per_job("kubetrain_job_restarts_total", "reason")
AVOIDED = _per_job("kubetrain_job_avoided_node", "node", "reason")


def _headline():
    def gpus(phases):
        return f"sum({_in_phase(phases)} * on (namespace, trainingjob) group_left {GPUS})"

    goodput = f"sum({TRAINING}) / sum({TIME})"
    return [
        number("Running", "Jobs whose pods all run.", f"sum({_in_phase('Running')})", "none", width=4, colour="green"),
        number(
            "Waiting",
            "Jobs that are pending or restarting.",
            f"sum({_in_phase(WAITING)})",
            "none",
            width=4,
            colour="yellow",
        ),
        number("Failed", "Failed jobs that still exist.", f"sum({_in_phase('Failed')})", "none", width=4, bad_from=1),
        number("GPUs in use", "Requested by running jobs.", gpus("Running"), "none", width=4),
        number("GPUs waited for", "Requested by waiting jobs.", gpus(WAITING), "none", width=4),
        number(
            "Goodput",
            "The share of all jobs' time that went into work that stands.",
            goodput,
            "percentunit",
            width=4,
            decimals=0,
        ),
    ]


def _jobs():
    by_job = "sum by (namespace, trainingjob)"
    progress = f"{_per_job('kubetrain_iterations_total')} / {_per_job('kubetrain_planned_iterations')}"
    columns = {
        "Progress": (progress, "percentunit"),
        "Time left": (_per_job("kubetrain_eta_seconds"), "s"),
        "Loss": (_per_job("kubetrain_metric", where=', name="loss"'), "short"),
        "Restarts": (f"{by_job} ({RESTARTS})", "none"),
        "Goodput": (f"{TRAINING} / {by_job} ({TIME})", "percentunit"),
        "GPUs": (GPUS, "none"),
        "Queued for": (_per_job("kubetrain_job_time_seconds", where=', activity="queueing"'), "s"),
    }
    jobs = _per_job("kubetrain_job_info", "phase", "reason")
    return job_table(
        "Jobs", "Reason says why a job waits or has failed. Click a job to open it.", jobs, columns, height=9
    )


def _trends():
    by_phase = {"{{phase}}": f"sum by (phase) ({_in_phase('.+')})"}
    waiting = _per_job("kubetrain_job_info", "reason", where=f', phase=~"{WAITING}"')
    why = {"{{reason}}": or_none(f"sum by (reason) ({waiting})", f"sum({_in_phase(WAITING)})")}
    gpus = {"{{phase}}": f"sum by (phase) ({GPUS_BY_PHASE})"}
    time = {"{{activity}}": f"sum by (activity) ({TIME})"}
    restarts = {"{{reason}}": or_none(f"sum by (reason) ({RESTARTS})", f"sum({RESTARTS})")}
    return [
        graph(
            "Jobs by phase",
            "Ended jobs count until they are deleted.",
            "none",
            by_phase,
            stacked=True,
            colours=PHASE_COLOURS,
        ),
        graph("Why jobs wait", "Pending and restarting jobs, by status.reason.", "none", why, stacked=True),
        graph(
            "GPUs requested", "By the phase of the job that asks.", "none", gpus, stacked=True, colours=PHASE_COLOURS
        ),
        graph(
            "Where the time went",
            "Totals over the jobs that exist.",
            "s",
            time,
            width=12,
            stacked=True,
            colours=ACTIVITY_COLOURS,
        ),
        graph("Restarts by reason", "Totals over the jobs that exist.", "none", restarts, width=12, stacked=True),
        graph(
            "Nodes that fail jobs",
            "For each node, the jobs that keep off it after a fault there.",
            "none",
            {"{{node}} {{reason}}": or_none(f"sum by (node, reason) ({AVOIDED})", f"(sum({AVOIDED}) or vector(0))")},
            width=24,
            stacked=True,
        ),
    ]


def _cost():
    def total(metric):
        return f'sum(increase({metric}{{namespace=~"$namespace"}}[$__range]))'

    def rate(metric):
        return f'sum by ($cost_by) (rate({metric}{{namespace=~"$namespace"}}[$__rate_interval]))'

    held, trained = "kubetrain_gpu_seconds_total", "kubetrain_goodput_gpu_seconds_total"
    legend = "{{$cost_by}}"
    return [
        number(
            "GPU-hours", "Held in this time range, even by deleted jobs.", f"{total(held)} / 3600", "short", width=12
        ),
        number(
            "GPU goodput",
            "The share of those that went into training.",
            f"{total(trained)} / {total(held)}",
            "percentunit",
            width=12,
            decimals=0,
        ),
        graph("GPUs held", "By what Cost by names.", "none", {legend: rate(held)}, width=12, stacked=True),
        graph("GPUs training", "Without starts, saves and redone work.", "none", {legend: rate(trained)}, width=12),
    ]


def build_fleet():
    board = new_dashboard("Fleet", "fleet", "All TrainingJobs: who runs, who waits and why.", since="now-6h")
    board.with_variable(
        variable(
            "namespace",
            "Namespace",
            'label_values({__name__=~"kubetrain_(job_info|gpu_seconds_total)"}, namespace)',
            many=True,
        )
    )
    cost_by = variable("cost_by", "Cost by", "label_names(kubetrain_gpu_seconds_total)")
    board.with_variable(cost_by.regex("/^(namespace|label_.+)$/"))
    for panel in (*_headline(), _jobs(), *_trends(), *_cost()):
        board.with_panel(panel)
    return board

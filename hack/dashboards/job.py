"""One job: is it learning, how fast, and where does its time go?

Each query drops the `pod` label, so that a line runs on through restarts, and through a change of leader.
"""

from hack.dashboards.panels import ACTIVITY_COLOURS, PHASE_COLOURS, graph, new_dashboard, number, or_none, variable

JOB = 'namespace="$namespace", trainingjob="$job"'
TIME = f"max by (activity) (kubetrain_job_time_seconds{{{JOB}}})"
RESTARTS = f"max by (reason) (kubetrain_job_restarts_total{{{JOB}}})"
ITERATION = f"max(kubetrain_iterations_total{{{JOB}}})"


def _values(names):
    return f"max by (name) (kubetrain_metric{{{JOB}, {names}}})"


def _rate_by_rank(metric):
    return f"sum by (rank) (rate(kubetrain_rank_{metric}_total{{{JOB}}}[$__rate_interval]))"


def _from_dcgm(metric):
    """By its configuration, DCGM's exporter names the workload in `pod` or in `exported_pod`."""
    renamed = f'label_replace({metric}{{exported_namespace="$namespace"}}, "pod", "$1", "exported_pod", "(.+)")'
    either = f'{renamed} or {metric}{{namespace="$namespace"}}'
    return f"max by (pod, gpu) ({either}) and on (pod) kubetrain_rank_iterations_total{{{JOB}}}"


def _headline():
    phases = dict(enumerate(PHASE_COLOURS.items()))
    phase = " or ".join(f'{n} * max(kubetrain_job_phase{{{JOB}, phase="{p}"}} == 1)' for n, (p, _) in phases.items())
    progress = f"{ITERATION} / max(kubetrain_planned_iterations{{{JOB}}})"
    goodput = f'max(kubetrain_job_time_seconds{{{JOB}, activity="training"}}) / sum({TIME})'
    age = f"time() - max(kubetrain_checkpoint_timestamp_seconds{{{JOB}}})"
    return [
        number("Phase", "The job's status.phase.", phase, "none", names=phases),
        number("Progress", "Iterations completed, out of all.", progress, "percentunit", decimals=0),
        number("Iteration", "Iterations completed.", ITERATION, "locale"),
        number("Time left", "The trainer's estimate.", f"max(kubetrain_eta_seconds{{{JOB}}})", "s", decimals=1),
        number("Loss", "The latest training loss.", _values('name="loss"'), "short"),
        number(
            "Goodput",
            "The share of the job's time that went into work that stands.",
            goodput,
            "percentunit",
            decimals=0,
        ),
        number("Restarts", "For any reason.", f"sum({RESTARTS})", "none", bad_from=3),
        number(
            "Unsaved work",
            "The time since the last checkpoint: what the loss of all pods would cost.",
            age,
            "s",
            decimals=0,
            bad_from=3600,
        ),
    ]


def _learning():
    losses, chosen = (
        _values('name=~".*loss"'),
        _values('name=~"$metric", name!~".*loss|batch_tokens|tokens_per_second|mfu"'),
    )
    size = {"width": 12, "height": 8, "from_zero": False}
    return [
        graph("Loss", "Each value whose name ends in loss, at each scrape.", "short", {"{{name}}": losses}, **size),
        graph("Other reported values", "Choose them under Values, at the top.", "short", {"{{name}}": chosen}, **size),
    ]


def _speed():
    samples = f"sum(rate(kubetrain_samples_total{{{JOB}}}[$__rate_interval]))"
    busy = _rate_by_rank("iteration_seconds")
    tokens, mfu = _values('name="tokens_per_second"'), _values('name="mfu"')
    return [
        graph("Throughput", "Samples a second, over all ranks.", "suffix:/s", {"samples": samples}),
        graph("Tokens", "Tokens a second, over all ranks, if the task counts them.", "suffix:/s", {"tokens": tokens}),
        graph("MFU", "The share of a known GPU's peak that the weights' products use.", "percentunit", {"MFU": mfu}),
        graph(
            "Iteration time by rank",
            "Waiting for data, and the update. Ranks wait for each other, so one slow rank raises all.",
            "s",
            {"rank {{rank}}": f"{busy} / {_rate_by_rank('iterations')}"},
            width=12,
        ),
        graph(
            "Data wait by rank",
            "The share of an iteration spent waiting for data. If it is high, raise loaderWorkers.",
            "percentunit",
            {"rank {{rank}}": f"{_rate_by_rank('data_wait_seconds')} / {busy}"},
            width=12,
        ),
    ]


def _reliability():
    saves = {
        "whole save": f"max(kubetrain_checkpoint_duration_seconds{{{JOB}}})",
        "training paused": f"max(kubetrain_checkpoint_pause_seconds{{{JOB}}})",
    }
    mishaps = {
        "restarts: {{reason}}": or_none(RESTARTS, f"sum({RESTARTS})"),
        "failed saves": f"max(kubetrain_checkpoint_failures_total{{{JOB}}})",
        "skipped iterations": f"max(kubetrain_skipped_iterations_total{{{JOB}}})",
    }
    unprotected = {"iterations": f"max(kubetrain_unprotected_iterations{{{JOB}}})"}
    return [
        graph(
            "Where the time went",
            "In all, since the job was applied.",
            "s",
            {"{{activity}}": TIME},
            stacked=True,
            colours=ACTIVITY_COLOURS,
            width=6,
        ),
        graph("Unprotected work", "The iterations that a fault would have to redo.", "none", unprotected, width=6),
        graph("Checkpoints", "How long the last save took, and how long training waited for it.", "s", saves, width=6),
        graph(
            "Mishaps",
            "Totals of restarts by reason, failed saves, and iterations that were not finite.",
            "none",
            mishaps,
            width=6,
        ),
    ]


def _hardware():
    host = f"max by (rank) (kubetrain_rank_host_memory_bytes{{{JOB}}})"
    device = f"max by (rank, kind) (kubetrain_rank_gpu_memory_bytes{{{JOB}}})"
    busy = _from_dcgm("DCGM_FI_DEV_GPU_UTIL")
    return [
        graph("Host memory", "Each worker's resident memory.", "bytes", {"rank {{rank}}": host}),
        graph("GPU memory", "What torch has allocated, and reserved.", "bytes", {"rank {{rank}} {{kind}}": device}),
        graph("GPU utilisation", "From NVIDIA's DCGM exporter, if it runs.", "percent", {"{{pod}} GPU {{gpu}}": busy}),
    ]


def build_job():
    board = new_dashboard("Job", "job", "How one TrainingJob learns, how fast, and where its time goes.")
    board.with_variable(variable("namespace", "Namespace", "label_values(kubetrain_job_info, namespace)"))
    board.with_variable(variable("job", "Job", 'label_values(kubetrain_job_info{namespace="$namespace"}, trainingjob)'))
    names = f'label_values(kubetrain_metric{{{JOB}, name!~".*loss"}}, name)'
    board.with_variable(variable("metric", "Values", names, many=True))
    for panel in (*_headline(), *_learning(), *_speed(), *_reliability(), *_hardware()):
        board.with_panel(panel)
    return board

"""One sweep: its trials side by side."""

from hack.dashboards.panels import PHASE_COLOURS, graph, job_table, new_dashboard, number, variable

TRIALS = 'max by (namespace, trainingjob, settings) (kubetrain_job_trial{namespace="$namespace", sweep="$sweep"})'
LEGEND = "{{settings}}"


def _of_trials(metric, *labels, where=""):
    """One series for a trial, whichever pod exported it, with its settings."""
    own = f'max by ({", ".join(("namespace", "trainingjob", *labels))}) ({metric}{{namespace="$namespace"{where}}})'
    return f"{own} * on (namespace, trainingjob) group_left (settings) {TRIALS}"


CHOSEN = _of_trials("kubetrain_metric", where=', name="$metric"')
LOSS = _of_trials("kubetrain_metric", where=', name="loss"')
PROGRESS = f"({_of_trials('kubetrain_iterations_total')}) / ({_of_trials('kubetrain_planned_iterations')})"


def _count(phase, description, **style):
    trials = _of_trials("kubetrain_job_phase", where=f', phase="{phase}"')
    return number(phase, description, f"sum({trials})", "none", width=4, **style)


def _headline():
    return [
        _count("Running", "Trials whose pods all run.", colour=PHASE_COLOURS["Running"]),
        _count("Succeeded", "Trials that have run to their end.", colour=PHASE_COLOURS["Succeeded"]),
        _count("Suspended", "Trials that were stopped early, or by hand.", colour=PHASE_COLOURS["Suspended"]),
        _count("Failed", "Trials that have failed.", bad_from=1),
        number("Lowest $metric", "Of all trials' latest values.", f"min({CHOSEN})", "short", width=4),
        number("Highest $metric", "Of all trials' latest values.", f"max({CHOSEN})", "short", width=4),
    ]


def _trials():
    columns = {"Metric": (CHOSEN, "short"), "Loss": (LOSS, "short"), "Progress": (PROGRESS, "percentunit")}
    trials = _of_trials("kubetrain_job_info", "phase")
    return job_table("Trials", "Click a heading to sort by it, or a job to open it.", trials, columns, height=9)


def _curves():
    by_time = (
        "By the clock, so trials that started later are shifted. `kubetrain compare --plot` goes by the iteration."
    )
    return [
        graph("$metric", by_time, "short", {LEGEND: CHOSEN}, width=24, height=10, from_zero=False),
        graph("Training loss", by_time, "short", {LEGEND: LOSS}, width=12, height=9, from_zero=False),
        graph("Progress", "Iterations completed, out of all.", "percentunit", {LEGEND: PROGRESS}, width=12, height=9),
    ]


def build_sweep():
    board = new_dashboard("Sweep", "sweep", "The trials of one sweep, side by side.", since="now-6h")
    of_its_trials = 'kubetrain_metric{namespace="$namespace", trainingjob=~"$sweep-[0-9]+"}'
    board.with_variable(variable("namespace", "Namespace", "label_values(kubetrain_job_trial, namespace)"))
    board.with_variable(variable("sweep", "Sweep", 'label_values(kubetrain_job_trial{namespace="$namespace"}, sweep)'))
    board.with_variable(variable("metric", "Metric", f"label_values({of_its_trials}, name)"))
    for panel in (*_headline(), _trials(), *_curves()):
        board.with_panel(panel)
    return board

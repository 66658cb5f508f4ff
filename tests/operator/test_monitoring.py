"""The alerts, the dashboards and the monitors, with no cluster."""

import json
import re
import subprocess

import pytest
import yaml

from hack.generate import CHART, REPO
from kubetrain.api.metrics import TRAINER_METRICS
from kubetrain_operator.model.metrics import COST_METRICS, JOB_METRICS, OPERATOR_METRICS
from tests.operator.test_generated import render

RULE_FILE = CHART / "files/alerts.yaml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(RULE_FILE.read_text())["groups"][0]["rules"]}
DASHBOARDS = sorted((CHART / "dashboards").glob("*.json"))

RUNNING = {'kubetrain_job_state{state="RUNNING"}': "1x200"}
ENDED = {'kubetrain_job_state{state="RUNNING"}': "0x200"}
MOVING = {"kubetrain_iterations_total{}": "0+100x200"}
STUCK = {"kubetrain_iterations_total{}": "0+100x10 1000x190"}
FAILED = {'kubetrain_job_info{phase="Failed",reason="OOMKilled"}': "_x10 1x190"}
LOSS, RESTARTS = 'kubetrain_metric{name="val_loss"}', "kubetrain_job_restarts_total"
SAVED = "kubetrain_checkpoint_timestamp_seconds{}"

# The alert, whether it fires, at which minute, and the series, with one value a minute.
CASES = [
    ("KubetrainJobStalled", True, 26, RUNNING | STUCK),
    ("KubetrainJobStalled", False, 23, RUNNING | STUCK),
    ("KubetrainJobStalled", True, 16, RUNNING | {"kubetrain_iterations_total{}": "0x200"}),
    ("KubetrainJobStalled", False, 13, RUNNING | {"kubetrain_iterations_total{}": "0x200"}),
    ("KubetrainJobStalled", False, 35, RUNNING | MOVING),
    ("KubetrainJobStalled", False, 35, ENDED | STUCK),
    ("KubetrainJobFailed", True, 11, FAILED),
    ("KubetrainJobFailed", False, 75, FAILED),
    ("KubetrainJobFailed", False, 11, {'kubetrain_job_info{phase="Succeeded"}': "1x200"}),
    (
        "KubetrainJobRestartLoop",
        True,
        20,
        {f'{RESTARTS}{{reason="a"}}': "0 1 2x30", f'{RESTARTS}{{reason="b"}}': "0 1x30"},
    ),
    ("KubetrainJobRestartLoop", False, 40, {f'{RESTARTS}{{reason="a"}}': "0 1 2 3x60"}),
    # A new leader exports the same total under another pod's name.
    ("KubetrainJobRestartLoop", False, 20, {f'{RESTARTS}{{pod="a"}}': "9x10", f'{RESTARTS}{{pod="b"}}': "_x10 9x20"}),
    ("KubetrainJobPendingLong", True, 62, {'kubetrain_job_phase{phase="Pending"}': "1x200"}),
    ("KubetrainJobPendingLong", False, 62, {'kubetrain_job_phase{phase="Pending"}': "1x50 0x150"}),
    ("KubetrainLossNotFinite", True, 8, RUNNING | {LOSS: "1 " + "NaN " * 10}),
    ("KubetrainLossNotFinite", True, 8, RUNNING | {LOSS: "1 " + "Inf " * 10}),
    ("KubetrainLossNotFinite", True, 12, RUNNING | MOVING | {"kubetrain_skipped_iterations_total{}": "0+50x20"}),
    ("KubetrainLossNotFinite", False, 12, RUNNING | MOVING | {"kubetrain_skipped_iterations_total{}": "0+1x20"}),
    ("KubetrainLossNotFinite", False, 8, RUNNING | {LOSS: "1 NaN -2x10"}),
    ("KubetrainCheckpointStale", True, 70, RUNNING | {SAVED: "0x200"}),
    ("KubetrainCheckpointStale", False, 70, RUNNING | {SAVED: "0+60x200"}),
    ("KubetrainNodeFailsJobs", True, 5, {'kubetrain_job_avoided_node{node="a",reason="DeviceFailed"}': "1x10"}),
    ("KubetrainNodeFailsJobs", False, 5, {'kubetrain_job_avoided_node{node="a",reason="Stalled"}': "1x10"}),
    ("KubetrainOperatorDown", True, 20, {"kubetrain_operator_leader{}": "1x5 0x30"}),
    ("KubetrainOperatorDown", True, 20, {"kubetrain_operator_leader{}": "1x5"}),
    (
        "KubetrainOperatorDown",
        False,
        20,
        {'kubetrain_operator_leader{pod="a"}': "1x5", 'kubetrain_operator_leader{pod="b"}': "0x6 1x30"},
    ),
]


def test_each_alert_fires_and_stays_quiet_when_it_should(promtool, tmp_path):
    assert {case[:2] for case in CASES} == {(alert, fires) for alert in RULES for fires in (True, False)}
    tests = []
    for alert, fires, minute, series in CASES:
        labelled = {name.replace("{", '{namespace="n",trainingjob="j",'): values for name, values in series.items()}
        firing = f'count(ALERTS{{alertname="{alert}",alertstate="firing"}}) or vector(0)'
        expected = {"expr": firing, "eval_time": f"{minute}m", "exp_samples": [{"labels": "{}", "value": int(fires)}]}
        inputs = [{"series": name, "values": values.strip()} for name, values in labelled.items()]
        tests.append({"interval": "1m", "input_series": inputs, "promql_expr_test": [expected]})
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump({"rule_files": [str(RULE_FILE)], "tests": tests}))
    done = subprocess.run([promtool, "test", "rules", tmp_path / "tests.yaml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("alert", RULES)
def test_each_alert_has_a_runbook_entry(alert):
    page, _, anchor = RULES[alert]["annotations"]["runbook"].partition("#")
    assert anchor == alert.lower()
    assert f"\n### {alert}\n" in (REPO / page).read_text()


@pytest.mark.parametrize("path", [RULE_FILE, *DASHBOARDS], ids=lambda path: path.name)
def test_only_metrics_that_exist_are_named(path):
    declared = {metric.name for metric in (*TRAINER_METRICS, *JOB_METRICS, *COST_METRICS, *OPERATOR_METRICS)}
    named = {re.sub("_(bucket|count)$", "", name) for name in re.findall(r"kubetrain_\w+", path.read_text())}
    assert named
    assert named <= declared


@pytest.mark.parametrize("path", DASHBOARDS, ids=lambda path: path.name)
def test_panels_have_a_description_the_chosen_data_source_and_a_place_of_their_own(path):
    dashboard = json.loads(path.read_text())
    assert dashboard["uid"] == f"kubetrain-{path.stem}"
    cells = []
    for panel in dashboard["panels"]:
        assert panel["description"]
        assert panel["datasource"]["uid"] == "${datasource}"
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        cells += [(column, row) for column in range(x, x + width) for row in range(y, y + height)]
    assert len(cells) == len(set(cells)) == 24 * (max(row for _, row in cells) + 1)


def test_the_chart_ships_the_dashboards_unchanged_and_monitors_only_where_their_crds_exist(helm):
    monitors = {"ServiceMonitor", "PodMonitor", "PrometheusRule"}
    plain = {item["kind"]: item for item in render(helm)}
    assert not monitors & plain.keys()
    shipped = {name: json.loads(text) for name, text in plain["ConfigMap"]["data"].items()}
    assert shipped == {f"kubetrain-{path.name}": json.loads(path.read_text()) for path in DASHBOARDS}

    objects = render(helm, "--api-versions", "monitoring.coreos.com/v1", monitoring={"labels": {"release": "mine"}})
    full = {item["kind"]: item for item in objects}
    assert [full[kind]["metadata"]["labels"]["release"] for kind in monitors] == ["mine"] * 3
    assert full["PrometheusRule"]["spec"] == yaml.safe_load(RULE_FILE.read_text())
    service = full["Service"]
    assert full["ServiceMonitor"]["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["spec"]["selector"] == full["Deployment"]["spec"]["selector"]["matchLabels"]

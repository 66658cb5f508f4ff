"""The metric reference, in Markdown."""

from kubetrain.api.metrics import TRAINER_METRICS
from kubetrain_operator.model.metrics import COST_METRICS, JOB_METRICS, OPERATOR_METRICS

_SECTIONS = (
    (
        "From training pods",
        "Each also has the labels `namespace` and `trainingjob`. While a job is not `RUNNING`, the operator "
        "exports\nits last `kubetrain_metric`, `kubetrain_iterations_total` and `kubetrain_planned_iterations`.",
        TRAINER_METRICS,
    ),
    ("From the operator, about each job", "Each also has the labels `namespace` and `trainingjob`.", JOB_METRICS),
    (
        "From the operator, about cost",
        "Each has the label `namespace`, and `label_KEY` for each key in the chart's `monitoring.costLabels`.\n"
        "They outlive their jobs, and start from 0 under a new leader, so read them with `increase()`.",
        COST_METRICS,
    ),
    ("From the operator, about itself", "Each replica exports these.", OPERATOR_METRICS),
)


def build_metric_reference() -> str:
    lines = ["# Metric reference", "", "<!-- Generated from the code by `make generate`. Do not edit. -->"]
    for title, note, metrics in _SECTIONS:
        lines += ["", f"## {title}", "", note, "", "| Metric | Type | Labels | Meaning |", "|---|---|---|---|"]
        for metric in metrics:
            labels = ", ".join(f"`{label}`" for label in metric.labels)
            lines.append(f"| `{metric.name}` | {metric.kind} | {labels} | {metric.description} |")
    return "\n".join(lines) + "\n"

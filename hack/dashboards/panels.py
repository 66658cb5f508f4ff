"""The three kinds of panel that the dashboards use, with the defaults that Grafana's SDK leaves out."""

import json

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = kinds.DataSourceRef(type_val="prometheus", uid="${datasource}")
PHASE_COLOURS = {
    "Pending": "yellow",
    "Running": "green",
    "Restarting": "orange",
    "Suspended": "purple",
    "Succeeded": "blue",
    "Failed": "red",
}
ACTIVITY_COLOURS = {
    "training": "green",
    "saving": "blue",
    "queueing": "yellow",
    "starting": "purple",
    "recovering": "orange",
    "redone": "red",
}


def new_dashboard(title, name, description, since="now-1h"):
    others = dashboard.DashboardLink("kubetrain").type(models.DashboardLinkType.DASHBOARDS).tags(["kubetrain"])
    return (
        dashboard.Dashboard(f"kubetrain / {title}")
        .uid(f"kubetrain-{name}")
        .description(description)
        .tags(["kubetrain"])
        .time(since, "now")
        .refresh("30s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(others.keep_time(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    )


def variable(name, label, query, *, many=False):
    return (
        dashboard.QueryVariable(name)
        .label(label)
        .datasource(SOURCE)
        .query(query)
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
        .multi(many)
        .include_all(many)
    )


def or_none(by_reason, total):
    """The reasons that occur. If none does, a line at 0 tells that apart from missing data."""
    return f'{by_reason} > 0 or label_replace({total} == 0, "reason", "none", "", "")'


def to_json(builder):
    built = json.loads(JSONEncoder().encode(builder.build()))
    for number, panel in enumerate(built["panels"], start=1):
        panel["id"] = number
    return json.dumps(built, indent=1, sort_keys=True) + "\n"


def _panel(builder, title, description, width, height):
    return builder.title(title).description(description).datasource(SOURCE).span(width).height(height)


def _query(expression, index=0):
    return prometheus.Dataquery().expr(expression).ref_id(chr(ord("A") + index))


def _fixed(colour):
    return dashboard.FieldColor().mode(models.FieldColorModeId.FIXED).fixed_color(colour)


def _setting(name, value):
    return models.DynamicConfigValue(id_val=name, value=value)


def number(title, description, expression, unit, *, width=3, decimals=None, colour="text", bad_from=None, names=None):
    """One current value. It turns red at `bad_from`; `names` shows a value as a coloured word."""
    panel = _panel(stat.Panel(), title, description, width, 4).unit(unit).text_mode(kinds.BigValueTextMode.VALUE)
    panel.with_target(_query(expression).instant().legend_format(" "))
    panel.graph_mode(kinds.BigValueGraphMode.NONE).reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    steps = [models.Threshold(color=colour), *([models.Threshold(value=bad_from, color="red")] if bad_from else [])]
    panel.thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
    panel.color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.THRESHOLDS)).no_value("-")
    if decimals is not None:
        panel.decimals(decimals)
    if names:
        words = {str(value): models.ValueMappingResult(text=text, color=c) for value, (text, c) in names.items()}
        panel.mappings([models.ValueMap(options=words)])
    return panel


def graph(title, description, unit, series, *, width=8, height=7, stacked=False, from_zero=True, colours=None):
    """`series` maps each legend to its query."""
    panel = _panel(timeseries.Panel(), title, description, width, height).unit(unit)
    panel.color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.PALETTE_CLASSIC))
    panel.draw_style(kinds.GraphDrawStyle.LINE).line_width(1 if stacked else 2).show_points(kinds.VisibilityMode.NEVER)
    legend = common.VizLegendOptions().show_legend(True).display_mode(kinds.LegendDisplayMode.LIST)
    panel.legend(legend.placement(kinds.LegendPlacement.BOTTOM))
    panel.tooltip(common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI).sort(kinds.SortOrder.DESCENDING))
    if from_zero:
        panel.min(0)
    if unit == "none":  # A count.
        panel.decimals(0).axis_soft_max(4).line_interpolation(kinds.LineInterpolation.STEP_AFTER)
    if unit == "percentunit":  # Or a share of 0.5% would fill the graph.
        panel.axis_soft_max(0.2)
    if stacked:
        panel.fill_opacity(60).stacking(common.StackingConfig().mode(kinds.StackingMode.NORMAL))
    for name, colour in (colours or {}).items():
        panel.override_by_name(name, [_setting("color", _fixed(colour).build())])
    for index, (label, expression) in enumerate(series.items()):
        panel.with_target(_query(expression, index).legend_format(label).range())
    return panel


def job_table(title, description, jobs, columns, *, width=24, height=8):
    """A row for each series of `jobs`, linked to its dashboard. `columns` maps a heading to a query and a unit."""
    panel = _panel(table.Panel(), title, description, width, height).min_width(90)
    on_these = [f"({query}) and on (namespace, trainingjob) {jobs}" for query, _ in columns.values()]
    for index, expression in enumerate([jobs, *on_these]):
        panel.with_target(_query(expression, index).instant().format(PromQueryFormat.TABLE))
    headings = {"namespace": "Namespace", "trainingjob": "Job", "phase": "Phase", "reason": "Reason"}
    headings |= {"settings": "Settings"} if "settings" in jobs else {}
    headings |= {f"Value #{chr(ord('B') + index)}": heading for index, heading in enumerate(columns)}
    layout = {
        "excludeByName": {"Time": True, "Value #A": True},
        "indexByName": {name: index for index, name in enumerate(headings)},
        "renameByName": headings,
    }
    panel.with_transformation(models.DataTransformerConfig(id_val="merge", options={}))
    panel.with_transformation(models.DataTransformerConfig(id_val="organize", options=layout))
    for heading, (_, unit) in columns.items():
        panel.override_by_name(heading, [_setting("unit", unit)])
    url = (
        "/d/kubetrain-job?${datasource:queryparam}&${__url_time_range}"
        "&var-namespace=${__data.fields.Namespace}&var-job=${__data.fields.Job}"
    )
    panel.override_by_name("Job", [_setting("links", [{"title": "Open this job", "url": url}])])
    colours = [{"type": "value", "options": {phase: {"color": colour} for phase, colour in PHASE_COLOURS.items()}}]
    coloured = [_setting("mappings", colours), _setting("custom.cellOptions", {"type": "color-text"})]
    return panel.override_by_name("Phase", coloured)

"""`kubetrain doctor`: checks a cluster and a namespace, with the user's own rights."""

import textwrap
from collections.abc import Iterator

from kubetrain.api.assignment import EXIT_FAILED
from kubetrain.api.status import Phase
from kubetrain.cli.cluster.explain import printable
from kubetrain.cli.cluster.kubectl import ClusterError, Kubectl
from kubetrain.cli.doctor import checks
from kubetrain.cli.doctor.finding import Finding, Level
from kubetrain.cli.doctor.trial import run_trial, suspended_job, trial_spec

_INDENT = " " * 20


def doctor(kubectl: Kubectl, profile: str | None, gpus: int | None, *, runs: bool) -> int:
    has_failed = False
    for finding in _findings(kubectl, profile, gpus, runs=runs):
        text = textwrap.indent(f"{finding.text}\n{finding.way_out}".strip(), _INDENT).lstrip()
        print(printable(f"{finding.level.value:<8}{finding.subject:<12}{text}"), flush=True)
        has_failed |= finding.level is Level.FAILED
    return EXIT_FAILED if has_failed else 0


def _findings(kubectl: Kubectl, profile: str | None, gpus: int | None, *, runs: bool) -> Iterator[Finding]:
    try:
        job = suspended_job(kubectl, profile)
    except ClusterError as error:
        way_out = "An admin installs the chart, and gives you the role `edit` in a namespace: see docs/admin.md."
        yield Finding(Level.FAILED, "Operator", str(error), way_out)
        return
    yield checks.check_operator(job)
    if job.status.phase is not Phase.SUSPENDED:
        return
    pod = checks.pod_of(job)
    storage, output = checks.check_storage(kubectl, job)
    nodes = kubectl.find_if_allowed("nodes")
    findings = [
        checks.check_admission(kubectl, pod),
        storage,
        checks.check_gpus(nodes),
        checks.check_queue(kubectl, pod),
    ]
    yield from findings
    if not runs:
        yield checks.check_monitors(kubectl)
    elif any(each.level is Level.FAILED for each in findings) or (job.spec.output and not output):
        yield Finding(Level.UNKNOWN, "Training", "No job was run.", "Mend what is named above first.")
    else:
        yield from run_trial(kubectl, job, trial_spec(job, output, gpus, nodes))

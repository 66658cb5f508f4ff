"""`kubetrain status`"""

import json
import sys

from kubetrain.api.status import Phase
from kubetrain.cli.cluster.follow import exit_code, follow, next_command
from kubetrain.client.connection import Connection, Object
from kubetrain.client.explain import explain
from kubetrain.client.jobs import JobState, fetch_job
from kubetrain.job_files.yaml_file import write_documents


def status(connection: Connection, name: str, form: str | None, *, watch: bool) -> int:
    job = fetch_job(connection, name)
    if watch:
        job = follow(connection, job)
    print_job(connection, job, form)
    return exit_code(job) if watch else 0


def print_job(connection: Connection, job: JobState, form: str | None) -> None:
    if form:
        print_objects([job.body], form)
        return
    print(explain(job))
    if job.status.phase is Phase.FAILED and job.status.failures:
        print(f"\n{next_command(connection, 'logs', job.name)} shows what it printed.")
    elif job.status.phase is Phase.SUCCEEDED and "://" in (job.spec.output or ""):
        print(f"\n{next_command(connection, 'download', job.name)} fetches its output.")


def print_objects(objects: list[Object], form: str) -> None:
    """As kubectl's -o does."""
    objects = [each | {"metadata": _without_managed_fields(each["metadata"])} for each in objects]
    if form == "yaml":
        write_documents(objects, sys.stdout)
    elif form == "json":
        whole = objects[0] if len(objects) == 1 else {"apiVersion": "v1", "kind": "List", "items": objects}
        print(json.dumps(whole, indent=4))
    else:
        for each in objects:
            kind = ".".join([each["kind"].lower(), *each["apiVersion"].split("/")[:-1]])
            print(f"{kind}/{each['metadata']['name']}")


def _without_managed_fields(metadata: Object) -> Object:
    return {key: value for key, value in metadata.items() if key != "managedFields"}

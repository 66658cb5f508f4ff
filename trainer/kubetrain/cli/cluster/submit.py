"""`kubetrain submit`: from a folder to a running job."""

import argparse

from kubetrain.cli.cluster.follow import exit_code, follow, next_command, say
from kubetrain.cli.cluster.status import print_job, print_objects
from kubetrain.client.connection import Connection
from kubetrain.client.submission import namespace_for, pack_code, prepare, shipping_notes
from kubetrain.client.submit import carry_out, plan_submit
from kubetrain.job_files.job import read_job
from kubetrain.job_files.overrides import parse_overrides
from kubetrain.job_files.suffixes import time_suffix


def submit(arguments: argparse.Namespace) -> int:
    file, form, ships = read_job(arguments.job, parse_overrides(arguments.set)), arguments.form, not arguments.no_source
    code = pack_code(file) if ships else None
    submission = prepare(file, code, suffix=time_suffix() if arguments.new else "")
    namespace = namespace_for(file, arguments.namespace)
    connection = Connection(namespace, context=arguments.context, kubeconfig=arguments.kubeconfig, say=say)
    plan = plan_submit(connection, submission, replace=arguments.replace)
    for note in (*(shipping_notes(code, lists_files=arguments.dry_run) if ships else ()), *plan.notes):
        say(note)
    if arguments.dry_run:
        print_objects(plan.objects, form or "name")
        say("This was a dry run: nothing has changed." + f" It would replace {submission.name}." * bool(plan.replaced))
        return 0
    job = carry_out(connection, plan)
    if plan.kept:
        is_same = job.body["metadata"]["generation"] == plan.kept.body["metadata"]["generation"]
        say(f"{job.name} is there already, unchanged." if is_same else f"Updated {job.name}.")
    else:
        say(f"Created {job.name} in {connection.namespace}.")
    if submission.suffix:
        example = next_command(connection, "download", job.name)
        say(f"Give this name to status, logs and download, as in {example}. With none, they mean {file.name}.")
    if arguments.detach or job.spec.suspend:
        print_objects([job.body], form or "name")
        return 0
    if not job.ended:
        say(f"Ctrl-C leaves it running. {next_command(connection, 'logs', job.name, '-f')} shows what it prints.")
    job = follow(connection, job)
    print_job(connection, job, form)
    return exit_code(job)

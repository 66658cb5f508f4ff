"""Runs the command that the command line names."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from kubetrain.api.assignment import EXIT_FAILED, EXIT_MISCONFIGURED
from kubetrain.api.errors import MisconfigurationException
from kubetrain.cli.arguments import build_parser
from kubetrain.client.errors import ClusterError


def _dispatch(arguments: argparse.Namespace) -> int:
    # Each command imports what it needs: most start without torch.
    if arguments.command in ("submit", "status", "logs", "download", "doctor"):
        from kubetrain.cli.cluster.commands import run_on_cluster

        return run_on_cluster(arguments)
    if arguments.command == "sweep":
        from kubetrain.cli.sweep.command import sweep

        return sweep(arguments)
    if arguments.command == "compare":
        from kubetrain.cli.compare.command import compare

        return compare(arguments)
    if arguments.command == "init":
        from kubetrain.cli.init import init

        return init(arguments.folder, arguments.template)
    if arguments.command in ("run", "validate"):
        from kubetrain.job_files.job import read_job
        from kubetrain.job_files.overrides import parse_overrides

        job = read_job(arguments.job, parse_overrides(arguments.set))
    if arguments.command == "run":
        from kubetrain.cli.run import run

        return run(job, arguments.output, new=arguments.new, smoke=arguments.smoke, debug=arguments.debug)
    if arguments.command == "validate":
        from kubetrain.cli.validate import validate

        return validate(job, imports=not arguments.no_import)
    if arguments.command == "convert":
        from kubetrain.cli.convert import convert

        return convert(arguments.job)
    if arguments.command == "schema":
        from kubetrain_operator.schema.editor import build_editor_schema

        print(build_editor_schema(), end="")
        return 0
    if arguments.command == "strategies":
        from kubetrain.cli.strategies import list_strategies

        return list_strategies()
    if arguments.command == "conformance":
        from kubetrain.cli.strategies import check_conformance

        return check_conformance(
            arguments.strategy, arguments.replicas, arguments.devices, arguments.accelerator, arguments.modules
        )
    from kubetrain.cli.checkpoints import list_checkpoints
    from kubetrain.cli.export import export, export_checkpoint

    if arguments.command == "export":
        choices = {"best": arguments.best, "merge": arguments.merge, "base": arguments.base}
        return export(arguments.output, arguments.to, arguments.iteration, arguments.dtype, **choices)
    if arguments.export:
        return export_checkpoint(arguments.output, arguments.iteration, arguments.export)
    return list_checkpoints(arguments.output, arguments.iteration, check=arguments.check)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        return _dispatch(arguments)
    except MisconfigurationException as error:
        print(error, file=sys.stderr)
        return EXIT_MISCONFIGURED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # As under `| head`. Python would complain once more, when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ClusterError) as error:
        print(f"kubetrain: {error}", file=sys.stderr)
        return EXIT_FAILED

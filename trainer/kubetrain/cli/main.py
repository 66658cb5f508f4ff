"""Reads the command line."""

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence
from pathlib import Path

from kubetrain.api.assignment import EXIT_FAILED, EXIT_MISCONFIGURED
from kubetrain.api.errors import MisconfigurationException


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kubetrain", description="PyTorch training on Kubernetes.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("kubetrain"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="run a job file on this machine, with no cluster", allow_abbrev=False)
    run.add_argument("job", type=Path, metavar="JOB.yaml")
    run.add_argument("--output", metavar="DIR", help="write here instead of to spec.output")

    validate = commands.add_parser("validate", help="check a job file, with no cluster", allow_abbrev=False)
    validate.add_argument("job", type=Path, metavar="JOB.yaml")

    convert = commands.add_parser("convert", help="print a Kubeflow job as a TrainingJob", allow_abbrev=False)
    convert.add_argument("job", type=Path, metavar="KUBEFLOW.yaml")

    commands.add_parser("strategies", help="list the strategies, and what each needs")

    conformance = commands.add_parser("conformance", help="compare a strategy with plain torch", allow_abbrev=False)
    conformance.add_argument("strategy", metavar="STRATEGY")
    conformance.add_argument("--replicas", type=int, default=1, metavar="N", help="default: 1")
    conformance.add_argument("--devices", type=int, default=2, metavar="N", help="for each replica; default: 2")
    conformance.add_argument("--accelerator", choices=("cpu", "gpu"), default="cpu")
    conformance.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module that registers the strategy",
    )

    checkpoints = commands.add_parser(
        "checkpoints", help="list, check or export an output's checkpoints", allow_abbrev=False
    )
    checkpoints.add_argument("output", metavar="OUTPUT")
    checkpoints.add_argument("--check", action="store_true", help="read every byte; exit 1 if a checkpoint is damaged")
    checkpoints.add_argument("--export", metavar="FILE", help="write a checkpoint's whole weights as safetensors")
    checkpoints.add_argument(
        "--iteration", type=int, metavar="N", help="only this checkpoint (default: all; to export, the newest good one)"
    )
    return parser


def _dispatch(arguments: argparse.Namespace) -> int:
    # Each command imports what it needs: `run` itself starts without torch.
    if arguments.command == "run":
        from kubetrain.cli.run import run

        return run(arguments.job, arguments.output)
    if arguments.command == "validate":
        from kubetrain.cli.job_file import read_job

        print(f"{arguments.job}: {read_job(arguments.job).name} is a valid TrainingJob.")
        return 0
    if arguments.command == "convert":
        from kubetrain.cli.convert import convert

        return convert(arguments.job)
    if arguments.command == "strategies":
        from kubetrain.cli.strategies import list_strategies

        return list_strategies()
    if arguments.command == "conformance":
        from kubetrain.cli.conformance import check_conformance

        return check_conformance(
            arguments.strategy, arguments.replicas, arguments.devices, arguments.accelerator, arguments.modules
        )
    from kubetrain.cli.checkpoints import export_checkpoint, list_checkpoints

    if arguments.export:
        return export_checkpoint(arguments.output, arguments.iteration, arguments.export)
    return list_checkpoints(arguments.output, arguments.iteration, check=arguments.check)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return _dispatch(arguments)
    except MisconfigurationException as error:
        print(error, file=sys.stderr)
        return EXIT_MISCONFIGURED
    except OSError as error:
        print(f"kubetrain: {error}", file=sys.stderr)
        return EXIT_FAILED

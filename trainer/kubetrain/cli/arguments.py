"""The commands and their options."""

import argparse
import importlib.metadata
import sys
from pathlib import Path
from typing import Any

DEFAULT_FILE = Path("job.yaml")

_EPILOG = "Exit codes: 0 success, 1 the job or the cluster failed, 2 a bad file or option, 130 Ctrl-C."
_A_JOB = f"a job's name, or its file; default: {DEFAULT_FILE}"


class _PrintVersion(argparse.Action):
    """Looks it up only when asked, so that the commands also work from a checkout that is not installed."""

    def __call__(self, parser: argparse.ArgumentParser, *unused: Any) -> None:
        print(importlib.metadata.version("kubetrain"))
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    is_plugin = Path(sys.argv[0]).stem == "kubectl-kubetrain"
    parser = argparse.ArgumentParser(
        prog="kubectl kubetrain" if is_plugin else "kubetrain",
        description="PyTorch training on Kubernetes.",
        epilog=_EPILOG,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="show the version and exit")
    _add_cluster_options(parser, default=None)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for add in (_add_local_commands, _add_cluster_commands, _add_experiments, _add_tools):
        add(commands)
    return parser


def _command(commands: Any, name: str, purpose: str) -> argparse.ArgumentParser:
    description = f"{purpose[0].upper()}{purpose[1:]}."
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=purpose, description=description, allow_abbrev=False
    )
    return parser


def _add_job_file(parser: argparse.ArgumentParser, of_set: str = "such as params.lr=3e-4; repeatable") -> None:
    parser.add_argument(
        "job", type=Path, nargs="?", default=DEFAULT_FILE, metavar="JOB.yaml", help=f"default: {DEFAULT_FILE}"
    )
    parser.add_argument("--set", action="append", default=[], metavar="PATH=VALUE", help=of_set)


def _add_cluster_options(parser: argparse.ArgumentParser, default: str | None = argparse.SUPPRESS) -> None:
    """Before the command or after it, as with kubectl."""
    group = parser.add_argument_group("the cluster")
    group.add_argument("-n", "--namespace", default=default, help="default: the job file's, else the context's")
    group.add_argument("--context", default=default, help="default: the kubeconfig's current one")
    group.add_argument("--kubeconfig", default=default, metavar="FILE", help="default: $KUBECONFIG, or ~/.kube/config")


def _add_form(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", dest="form", choices=("json", "yaml", "name"), help="print the job, not words"
    )


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected 0 or more, got {text!r}")
    return int(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected 1 or more, got {text!r}")
    return int(text)


def _add_local_commands(commands: Any) -> None:
    init = _command(commands, "init", "write a task and a job file that run")
    init.add_argument("folder", type=Path, nargs="?", default=Path(), metavar="FOLDER", help="default: this one")
    init.add_argument("--template", choices=("task", "finetune"), default="task", help="finetune needs no code")

    run = _command(commands, "run", "run a job file on this machine, with no cluster")
    _add_job_file(run)
    run.add_argument("--output", metavar="DIR", help="write here instead of to spec.output")
    where = run.add_mutually_exclusive_group()
    where.add_argument("--new", action="store_true", help="start afresh: add the time to the output")
    where.add_argument("--smoke", action="store_true", help="try the whole path briefly, and keep nothing")
    run.add_argument("--debug", action="store_true", help="one process, for breakpoint() and a post-mortem")

    validate = _command(commands, "validate", "check a job file, with no cluster")
    _add_job_file(validate)
    validate.add_argument("--no-import", action="store_true", help="do not import the task to check its params")


def _add_cluster_commands(commands: Any) -> None:
    submit = _command(commands, "submit", "ship this folder to the cluster, start the job and follow it")
    _add_job_file(submit)
    again = submit.add_mutually_exclusive_group()
    again.add_argument("--new", action="store_true", help="start afresh: add the time to the job's name and output")
    again.add_argument("--replace", action="store_true", help="delete the job of this name, and go on from its output")
    submit.add_argument("--no-source", action="store_true", help="ship nothing: the code is in the image")
    submit.add_argument("-d", "--detach", action="store_true", help="do not follow the job")
    submit.add_argument("--dry-run", action="store_true", help="list the files, ask the server, and change nothing")
    _add_form(submit)

    status = _command(commands, "status", "explain a job in plain words")
    status.add_argument("name", nargs="?", metavar="JOB", help=_A_JOB)
    status.add_argument("-w", "--watch", action="store_true", help="follow it to its end; exit 1 if it fails")
    _add_form(status)

    logs = _command(commands, "logs", "print the logs of a job's pods, merged by time")
    logs.add_argument("name", nargs="?", metavar="JOB", help=_A_JOB)
    logs.add_argument("-f", "--follow", action="store_true", help="go on until the job ends, through new pods too")
    logs.add_argument("--replica", type=_count, action="append", default=[], metavar="N", help="only this; repeatable")
    logs.add_argument("--tail", type=_count, metavar="N", help="only the last N lines of each container")
    logs.add_argument("--timestamps", action="store_true", help="begin each line with its time")

    download = _command(commands, "download", "fetch a job's output")
    download.add_argument("name", nargs="?", metavar="JOB", help=f"pvc://..., s3://..., {_A_JOB}")
    download.add_argument("paths", nargs="*", metavar="PATH", help="only these, such as model.safetensors")
    download.add_argument("--to", type=Path, metavar="DIR", help="default: runs/JOB-download")

    doctor = _command(commands, "doctor", "check that the cluster and the namespace can run jobs")
    doctor.add_argument("--run", action="store_true", help="prove it with a small job on two nodes")
    doctor.add_argument("--profile", metavar="NAME", help="check it for jobs with this profile")
    doctor.add_argument("--gpus", type=_count, metavar="N", help="for each pod; default: the profile's, or 1")

    for parser in (submit, status, logs, download, doctor):
        _add_cluster_options(parser)


def _add_experiments(commands: Any) -> None:
    sweep = _command(commands, "sweep", "run a job with many settings, and name the best")
    _add_job_file(sweep, "values, as params.lr=1e-4,1e-3, or a range, as 0.1..0.5 or log:1e-5..1e-2; repeatable")
    sweep.add_argument(
        "--metric", default="val_loss", metavar="NAME", help="judged at a trial's end; default: val_loss"
    )
    sweep.add_argument("--maximize", action="store_true", help="more is better")
    sweep.add_argument("--trials", type=_positive, metavar="N", help="of a search over ranges; default: 20")
    sweep.add_argument("--parallel", type=_positive, metavar="N", help="trials at once; default: 4, or 1 with --local")
    sweep.add_argument("--stop-early", action="store_true", help="stop a trial that is worse than the others' median")
    sweep.add_argument("--name", help="default: the job's, with a digest of what is swept")
    where = sweep.add_mutually_exclusive_group()
    where.add_argument("--local", action="store_true", help="run the trials on this machine, in runs/NAME")
    where.add_argument("--no-source", action="store_true", help="ship nothing: the code is in the image")

    compare = _command(commands, "compare", "show how runs differ in their settings and results")
    compare.add_argument(
        "runs", nargs="+", metavar="RUN", help="an output, a job, sweep/NAME or a local sweep's folder"
    )
    compare.add_argument("--metric", action="append", default=[], metavar="NAME", help="only this result; repeatable")
    compare.add_argument("-o", "--output", dest="form", choices=("json", "csv"), help="default: a table")
    compare.add_argument("--plot", type=Path, metavar="FILE", help="draw the curves, as .png, .svg or .pdf")

    for parser in (sweep, compare):
        _add_cluster_options(parser)


def _add_tools(commands: Any) -> None:
    convert = _command(commands, "convert", "print a Kubeflow job as a TrainingJob")
    convert.add_argument("job", type=Path, metavar="KUBEFLOW.yaml")

    _command(commands, "schema", "print the JSON Schema of a job file, for editors")
    _command(commands, "strategies", "list the strategies, and what each needs")

    conformance = _command(commands, "conformance", "compare a strategy with plain torch")
    conformance.add_argument("strategy", metavar="STRATEGY")
    conformance.add_argument("--replicas", type=int, default=1, metavar="N", help="default: 1")
    conformance.add_argument("--devices", type=int, default=2, metavar="N", help="for each replica; default: 2")
    conformance.add_argument("--accelerator", choices=("cpu", "gpu", "tpu", "ipu"), default="cpu")
    conformance.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module that registers the strategy",
    )

    checkpoints = _command(commands, "checkpoints", "list, check or export an output's checkpoints")
    checkpoints.add_argument("output", metavar="OUTPUT")
    checkpoints.add_argument("--check", action="store_true", help="read every byte; exit 1 if a checkpoint is damaged")
    checkpoints.add_argument("--export", metavar="FILE", help="write a checkpoint's whole weights as safetensors")
    checkpoints.add_argument(
        "--iteration", type=int, metavar="N", help="only this checkpoint (default: all; to export, the newest good one)"
    )

    export = _command(commands, "export", "write an output's model for others to load, with none of its code")
    export.add_argument("output", metavar="OUTPUT")
    export.add_argument("--to", default="export", metavar="DIR", help="a new folder, or s3://...; default: export")
    which = export.add_mutually_exclusive_group()
    which.add_argument(
        "--iteration", type=int, metavar="N", help="default: the run's end, or its newest good checkpoint"
    )
    which.add_argument("--best", action="store_true", help="the weights that KeepBest has kept")
    export.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), help="default: as it was trained")
    export.add_argument("--merge", action="store_true", help="the whole model with its LoRA added, not the adapter")
    export.add_argument(
        "--base", metavar="DIR", help="the pretrained model's folder, if it is not where the run had it"
    )

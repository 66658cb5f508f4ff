"""Runs kubetrain's GPU path on one GPU, in under ten minutes, and writes a table of results and each part's log.

It needs torch and kubetrain's other dependencies for a pod, and PyYAML. Set PYTHON to choose the interpreter.
"""

import argparse
import contextlib
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from hack.gpu_check import conformance, recovery, speed, unit_tests
from hack.gpu_check.row import FAILED, PASSED, SKIPPED, Row
from kubetrain.api.processes import usable_cpus

SECONDS_IN_ALL, SECONDS_ALONE = 570, 150

# Each takes the accelerator and a folder of its own. The longest come first.
PARTS: dict[str, Callable[[str, Path], Iterator[Row]]] = {
    "speed": speed.check,
    "recovery-ddp": partial(recovery.check_workers, "ddp"),
    "recovery-fsdp": partial(recovery.check_workers, "fsdp"),
    "recovery-hsdp": recovery.check_hybrid,
    "tests": unit_tests.check,
    **{
        f"conformance-{strategy}-{ranks}": partial(conformance.check, strategy, ranks)
        for ranks in (2, 1)
        for strategy in ("fsdp", "ddp")
    },
    "device-faults": recovery.check_device,
}
ALONE = ("speed",)


def run_part(name: str, device: str, output: Path, deadline: float) -> list[Row]:
    """Whatever becomes of its process, the rows that it has written count."""
    rows_file, started = output / f"{name}.jsonl", time.monotonic()
    rows_file.write_text("")
    command = [sys.executable, "-u", "-m", "hack.gpu_check", "--device", device, "--output", str(output)]
    with (output / f"{name}.log").open("w") as log:
        process = subprocess.Popen([*command, "--as-part", name], stdout=log, stderr=log, start_new_session=True)
        try:
            code = process.wait(max(deadline - started, 0))
            problem = code and f"ended with code {code}"
        except subprocess.TimeoutExpired:
            problem = "ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    rows = [Row(*json.loads(line)) for line in rows_file.read_text().splitlines()]
    rows_file.unlink()
    print(f"{name}: {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
    return rows + [Row(name, FAILED, f"{problem}: see {name}.log")] * bool(problem)


def be_part(name: str, device: str, output: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="kubetrain-") as folder, (output / f"{name}.jsonl").open("a") as file:
        for row in PARTS[name]("gpu" if device == "cuda" else "cpu", Path(folder)):
            print(json.dumps(row), file=file, flush=True)


def report(rows: list[Row], device: str, seconds: float) -> str:
    hardware = torch.cuda.get_device_name(0) if device == "cuda" else "the CPU, at a small size"
    counts = ", ".join(f"{sum(row.verdict == each for row in rows)} {each}" for each in (PASSED, FAILED, SKIPPED))
    lines = [f"On {hardware}, with torch {torch.__version__} and Python {platform.python_version()}.", ""]
    lines += ["| Check | Result | Detail |", "|---|---|---|", *(f"| {' | '.join(row)} |" for row in rows)]
    return "\n".join([*lines, "", f"{counts}, in {seconds:.0f} s.", ""])


def main() -> int:
    parser = argparse.ArgumentParser(prog="hack/gpu-check", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu runs the same code, smaller")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check"), help="for results.md and the logs")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--as-part", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    device, output, started = arguments.device, arguments.output.absolute(), time.monotonic()
    if arguments.as_part:
        be_part(arguments.as_part, device, output)
        return 0
    if device == "cuda" and not torch.cuda.device_count():
        parser.error(f"torch {torch.__version__} finds no GPU. To try the check itself, pass --device cpu.")
    output.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    run = partial(run_part, device=device, output=output)
    rows = [row for name in ALONE if name in arguments.only for row in run(name, deadline=started + SECONDS_ALONE)]
    # Most of a part's time goes to starting processes. More than four at once would crowd the GPU's time slices.
    with ThreadPoolExecutor(min(usable_cpus() + 1, 4)) as threads:
        others = [name for name in arguments.only if name not in ALONE]
        rows += [row for each in threads.map(partial(run, deadline=started + SECONDS_IN_ALL), others) for row in each]
    (output / "results.md").write_text(text := report(rows, device, time.monotonic() - started))
    print(f"\n{text}The logs are in {output}.")
    return int(any(row.verdict == FAILED for row in rows))


if __name__ == "__main__":
    sys.exit(main())

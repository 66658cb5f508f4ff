"""Writes the stored outputs and the list of public names, with the release that this Python has installed.

git worktree add /tmp/release 4be1517 && pip install /tmp/release
python -m tests.release.record /tmp/release
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path

from tests.release.jobs import HERE, JOBS, OUTPUTS, run_job
from tests.release.surface import surface_of


def record_output(name, scratch):
    interruption, target = JOBS[name][0], OUTPUTS / name
    stopped, unbroken = run_job(name, scratch / "stopped", interruption), run_job(name, scratch / "unbroken")
    assert (stopped.returncode, unbroken.returncode) == (1 if interruption == "error" else 143, 0), stopped.stderr
    assert ("Saved the last whole iteration" in stopped.stderr) == (interruption == "error")
    shutil.copytree(scratch / "stopped/output", target / "stopped")
    # It holds a traceback and locations, with the paths of the machine that wrote it.
    status = target / "stopped/status.json"
    status.write_text(re.sub(r'(?<=")/[^"\\]*?/(?=output/|kubetrain/|torch/|tasks\.py)', "", status.read_text()))
    shutil.copytree(scratch / "unbroken/output", target / "end", ignore=shutil.ignore_patterns("checkpoints", "*.json"))


def is_described(line, manual):
    """Of a class's members, only those that the manual names are public."""
    member = re.match(r"kubetrain\.\w+\.([a-z_]+)", line)
    return not member or re.search(rf"`[\w.]*\b{member[1]}\b[^`]*`", manual) is not None


if __name__ == "__main__":
    release = Path(sys.argv[1])
    manual = "".join((release / "docs" / page).read_text() for page in ("tasks.md", "extending.md"))
    lines = sorted(line for line in surface_of(release) if is_described(line, manual))
    (HERE / "surface.txt").write_text("".join(f"{line}\n" for line in lines))
    for job in JOBS:
        with tempfile.TemporaryDirectory() as folder:
            record_output(job, Path(folder))

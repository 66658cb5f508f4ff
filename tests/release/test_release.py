"""What users have from release 4be1517 keeps working."""

import platform
import shutil

import pytest
from safetensors.torch import load_file

from tests.release.jobs import HERE, ITERATIONS, JOBS, OUTPUTS, STOPPED_AT, run_job
from tests.release.surface import surface_of
from tests.support.processes import ROOT
from tests.support.tasks import assert_same, log_of


def test_no_public_name_is_gone():
    now = surface_of(ROOT)
    now |= {line.replace("=...)", "=)") for line in now}  # An argument may have been given a default.
    released = (HERE / "surface.txt").read_text().splitlines()
    assert len(released) > 500
    assert [line for line in released if line not in now] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_a_stopped_output_resumes_and_ends_with_the_weights_of_the_release(name, tmp_path):
    output, end = shutil.copytree(OUTPUTS / name / "stopped", tmp_path / "output"), OUTPUTS / name / "end"
    done = run_job(name, tmp_path)
    assert done.returncode == 0, done.stderr
    assert f"Resuming from output/checkpoints/iteration-{STOPPED_AT:09}." in done.stderr
    tolerance = 0 if platform.machine() == "x86_64" else 1e-6
    for file in ("model.safetensors", "averaged.safetensors"):
        assert_same(load_file(output / file), load_file(end / file), tolerance)
    found, expected = ([row["loss"] for row in log_of(each)] for each in (output, end))
    assert (len(found), found) == (ITERATIONS, pytest.approx(expected, rel=0, abs=tolerance))

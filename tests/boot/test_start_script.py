"""start.sh, under the busybox that runs it in a pod, with a stand-in for the Python that it hands over to."""

import os
import shutil
import subprocess

import pytest

from tests.support.processes import ROOT

BUSYBOX = shutil.which("busybox")
AS_A_USER = [shutil.which("setpriv"), "--bounding-set=-dac_override"] * (os.getuid() == 0)  # Root can write anywhere.
pytestmark = pytest.mark.skipif(not BUSYBOX, reason="needs busybox-static")


@pytest.fixture
def start(tmp_path):
    for folder in ("runtime/packages", "runtime/venv/bin", "work", "home", "shared"):
        (tmp_path / folder).mkdir(parents=True)
    script = shutil.copy(ROOT / "trainer/kubetrain/boot/start.sh", tmp_path / "runtime")
    (python := tmp_path / "runtime/venv/bin/python").write_text('#!/bin/sh\necho "$PWD" "$PYTHON_EXEC"')
    python.chmod(0o755)

    def start(folder="work", **variables):
        variables = {"PATH": "/nowhere", "HOME": str(tmp_path / "home"), **variables}  # An image with no programs.
        command = [*AS_A_USER, BUSYBOX, "sh", script, "agent"]
        done = subprocess.run(command, cwd=tmp_path / folder, env=variables, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.split()

    return start


def test_a_writable_folder_is_kept_whatever_another_pod_has_left_there(start, tmp_path):
    (tmp_path / "shared/.kubetrain").mkdir()
    assert start("shared")[0] == str(tmp_path / "shared")
    assert [path.name for path in (tmp_path / "shared").iterdir()] == [".kubetrain"]


def test_a_folder_that_cannot_be_written_is_replaced_by_links(start, tmp_path):
    (tmp_path / "shared/note").touch()
    (tmp_path / "shared").chmod(0o555)
    assert start("shared")[0] == str(tmp_path / "work")
    assert (tmp_path / "work/note").readlink() == tmp_path / "shared/note"


def test_torchruns_workers_get_the_python_with_pips_packages_unless_the_user_chose_one(start, tmp_path):
    assert (start()[1], start(PYTHON_EXEC="mine")[1]) == (str(tmp_path / "runtime/venv/bin/python"), "mine")


def test_git_trusts_a_checkout_in_a_folder_of_another_user(start, tmp_path):
    def git(*arguments):
        variables = {"HOME": str(tmp_path / "home"), "GIT_CONFIG_NOSYSTEM": "1", "GIT_TEST_ASSUME_DIFFERENT_OWNER": "1"}
        return subprocess.run([shutil.which("git"), *arguments], cwd=tmp_path / "work", env=variables).returncode

    start()
    assert not list((tmp_path / "home").iterdir())
    git("init", "--quiet")
    assert git("rev-parse") != 0
    for home in ("home", "home", "missing"):
        start(HOME=str(tmp_path / home))
    assert git("rev-parse") == 0
    assert (tmp_path / "home/.gitconfig").read_text().count("directory") == 1

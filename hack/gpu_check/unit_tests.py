"""The tests in tests/cuda, but for the slow ones, whose ground the other parts cover."""

import importlib.util
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from hack.gpu_check.row import SKIPPED, Row, verdict
from tests.support.processes import ROOT


def check(accelerator: str, folder: Path) -> Iterator[Row]:
    if not importlib.util.find_spec("pytest"):
        yield Row("tests/cuda", SKIPPED, "needs pytest")
        return
    # On the CPU, the test suite runs them all by itself.
    chosen = ["-m", "cuda and not slow", "tests/cuda"]
    if accelerator == "cpu":
        chosen = ["-m", "not cuda", "tests/cuda/test_transfers.py"]
    options = ["-p", "no:cacheprovider", f"--basetemp={folder / 'tests'}", f"--junitxml={folder / 'tests.xml'}"]
    code = subprocess.run([sys.executable, "-m", "pytest", "-v", *options, *chosen], cwd=ROOT).returncode
    cases = list(ElementTree.parse(folder / "tests.xml").iter("testcase"))
    failed = [case.attrib["name"] for case in cases if {"failure", "error"} & {child.tag for child in case}]
    passed = sum(not len(case) for case in cases)
    yield Row("tests/cuda", verdict(code == 0 and passed > 0), "; ".join([f"{passed} passed", *failed[:3]]))
    for case in cases:
        for skip in case.iter("skipped"):
            yield Row(case.attrib["name"], SKIPPED, skip.attrib["message"])

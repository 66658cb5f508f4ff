"""Mending the log after a rescue."""

import json

import pytest

from kubetrain.extensions.log import _mend


def line(iteration):
    return json.dumps({"iteration": iteration, "loss": 0.5, "padding": "x" * 100}) + "\n"


@pytest.mark.parametrize("written", [0, 94, 99, 100, 30_000], ids=lambda count: f"{count} lines")
def test_a_mended_log_ends_just_before_the_rescued_iteration(tmp_path, written):
    path = tmp_path / "log.jsonl"
    path.write_text("".join(map(line, range(1, written + 1))) + '{"iteration": torn')
    size = _mend(path, 100, [(each, line(each)) for each in range(90 if written else 1, 100)])
    assert (path.read_text(), size) == ("".join(map(line, range(1, 100))), path.stat().st_size)

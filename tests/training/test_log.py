"""Mending the log after a rescue or a stop."""

import json

import pytest

from kubetrain.extensions.log import _mend
from tests.support.tasks import fit, log_of, sigterm_at


def line(iteration):
    return json.dumps({"iteration": iteration, "loss": 0.5, "padding": "x" * 100}) + "\n"


@pytest.mark.parametrize("written", [0, 94, 99, 100, 30_000], ids=lambda count: f"{count} lines")
def test_a_mended_log_ends_just_before_the_rescued_iteration(tmp_path, written):
    path = tmp_path / "log.jsonl"
    path.write_text("".join(map(line, range(1, written + 1))) + '{"iteration": torn')
    last = _mend(path, 100, [(each, line(each)) for each in range(90 if written else 1, 100)])
    assert (path.read_text(), last) == ("".join(map(line, range(1, 100))), min(written, 99))


def test_zeros_that_a_crash_left_after_the_checkpoint_are_cut_off(tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text(line(1) + line(2) + "\0" * 50 + line(4) + line(5))
    _mend(path, 3, [])
    assert path.read_text() == line(1) + line(2)


def test_the_checkpoint_of_a_stop_does_not_grow_with_the_log(tmp_path):
    sizes = []
    for iteration in (5, 200):
        output = tmp_path / str(iteration)
        fit(output=output, epochs=70, extensions=[sigterm_at(iteration)])
        sizes.append(sum(each.stat().st_size for each in output.glob("checkpoints/*/*")))
        fit(output=output, epochs=70)
        assert [row["iteration"] for row in log_of(output)] == list(range(1, 211))
    assert sizes[1] < sizes[0] + 200

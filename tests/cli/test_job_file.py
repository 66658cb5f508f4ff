import codecs
from dataclasses import replace

import pytest

from kubetrain.cli.job_file import read_job
from kubetrain.cli.main import main
from tests.support.processes import EXAMPLES

CLEAN = """\
apiVersion: kubetrain.dev/v1alpha1
kind: TrainingJob
metadata:
  name: digits
spec:
  task: kubetrain.examples.digits:Digits
  params:
    lr: 0.001
  batchSize: 64
  epochs: 2
"""

SAME = {
    "byte-order mark": codecs.BOM_UTF8 + CLEAN.encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "several documents": f"---\nkind: ConfigMap\n---\n{CLEAN}---\n".encode(),
    "exponent": CLEAN.replace("0.001", "1e-3").encode(),
    "quoted number": CLEAN.replace("64", '"64"').encode(),
    "anchor": CLEAN.replace("  name: digits", "  name: digits\n  x: &a {epochs: 9}")
    .replace("spec:", "spec:\n  <<: *a")
    .encode(),
    "empty field": (CLEAN + "  output:\n").encode(),
}

BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))

BAD = [
    (CLEAN.replace("batchSize", "batchsize"), 'job.yaml:9: spec.batchsize: no such field. Did you mean "batchSize"?'),
    (CLEAN.replace("64", "many"), "job.yaml:9: spec.batchSize: expected a whole number, got 'many'."),
    (CLEAN + "  epochs: 3\n", "job.yaml:11: epochs is a duplicate of the key on line 10."),
    (CLEAN.replace("  epochs", "\tepochs"), "replace the tab"),
    (CLEAN + "output: here\n", "job.yaml:11: output: no such field. If it is a field of spec, indent it."),
    (CLEAN.replace("v1alpha1", "v1"), "job.yaml:1: apiVersion: write kubetrain.dev/v1alpha1."),
    (CLEAN + "---\n" + CLEAN, "found 2"),
    ("", "found 0"),
    (CLEAN + "  x: !!python/object:os.system {}\n", "job.yaml:11: could not determine a constructor"),
    (BOMB, "with its aliases written out"),
    ("a: &a [*a]", "with its aliases written out"),
    ("[" * 5000, "job.yaml"),
    ("#" * 2**21, "at most 1 MiB"),
]


@pytest.mark.parametrize("form", SAME)
def test_a_file_as_people_save_it_gives_the_same_job(tmp_path, form):
    (tmp_path / "clean.yaml").write_text(CLEAN)
    (tmp_path / "other.yaml").write_bytes(SAME[form])
    clean, other = (replace(read_job(tmp_path / name), document=None) for name in ("clean.yaml", "other.yaml"))
    assert other == clean


def test_text_that_looks_like_a_date_or_a_ratio_stays_text(tmp_path):
    (tmp_path / "job.yaml").write_text(CLEAN.replace("lr: 0.001", "day: 2026-01-02\n    ratio: 16:9"))
    assert read_job(tmp_path / "job.yaml").spec.params == {"day": "2026-01-02", "ratio": "16:9"}


@pytest.mark.parametrize(("text", "message"), BAD, ids=range(len(BAD)))
def test_a_bad_file_exits_2_with_the_line_and_the_fix(tmp_path, capsys, text, message):
    (tmp_path / "job.yaml").write_text(text)
    assert main(["run", str(tmp_path / "job.yaml")]) == 2
    assert message in capsys.readouterr().err


def test_a_missing_file_exits_2(tmp_path, capsys):
    assert main(["run", str(tmp_path / "none.yaml")]) == 2
    assert "none.yaml: No such file" in capsys.readouterr().err


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.name)
def test_each_example_is_a_valid_job(example):
    assert read_job(example).name

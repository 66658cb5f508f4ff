import codecs
import sys
from dataclasses import replace

import pytest
import yaml

from kubetrain.cli.main import main
from kubetrain.job_files.job import read_job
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
    (CLEAN.replace("kind:", "Kind:"), "This one has no `kind`."),
    (CLEAN.replace("batchSize: 64", "batchSize:64"), "job.yaml:9: could not find expected ':'. Put a space after"),
    (CLEAN.replace("apiVersion: ", "apiVersion:\xa0"), "job.yaml:1: mapping values are not allowed here. The line has"),
    (CLEAN.replace("  epochs", "\xa0\xa0epochs"), "job.yaml:10: The line has a no-break or invisible space"),
    (f"```yaml\n{CLEAN}```", "Remove the Markdown fence."),
    (CLEAN + "  shuffle: !!bool perhaps\n", "job.yaml: not YAML"),
    (
        CLEAN.replace("TrainingJob", "Trainingjob"),
        "job.yaml:2: expected one document with `kind: TrainingJob`, but found 0. Did",
    ),
    (CLEAN.replace("TrainingJob", "PyTorchJob"), "`kubetrain convert` turns a PyTorchJob into one"),
    (
        CLEAN + "  resources:\n    limit: {}\n",
        'job.yaml:12: spec.resources.limit: no such field. Did you mean "limits"?',
    ),
    (CLEAN + "  env: [{name: A, vaule: b}]\n", 'job.yaml:11: spec.env[0].vaule: no such field. Did you mean "value"?'),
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
    assert read_job(tmp_path / "other.yaml").written_spec() == yaml.safe_load(CLEAN)["spec"]


def test_text_that_looks_like_a_date_or_a_ratio_stays_text(tmp_path):
    (tmp_path / "job.yaml").write_text(CLEAN.replace("lr: 0.001", "day: 2026-01-02\n    ratio: 16:9"))
    assert read_job(tmp_path / "job.yaml").spec.params == {"day": "2026-01-02", "ratio": "16:9"}


@pytest.mark.parametrize(("text", "message"), BAD, ids=range(len(BAD)))
def test_a_bad_file_exits_2_with_the_line_and_the_fix(tmp_path, capsys, text, message):
    (tmp_path / "job.yaml").write_text(text)
    assert main(["run", str(tmp_path / "job.yaml")]) == 2
    assert message in capsys.readouterr().err


NESTED = "".join(f"    - {{name: V{n + 1}, value: {f'$(V{n})' * 10}}}\n" for n in range(10))
UNSTARTABLE = {
    "a name with =": ("  env: [{name: A=B}]\n", "job.yaml:11: spec.env[0].name: cannot use 'A=B'"),
    "no name": ("  env: [{value: x}]\n", "spec.env[0].name: cannot use None"),
    "a zero byte": ('  env: [{name: A, value: "\\0"}]\n', "spec.env[0].value: a process cannot be given"),
    "ten nested variables": (
        f"  env:\n    - {{name: V0, value: text}}\n{NESTED}",
        "job.yaml:17: spec.env[5].value: with",
    ),
    "a long text aliased 20,000 times": (
        f"  podTemplate: {{spec: {{a: &a {'x' * 100_000}, b: [{'*a,' * 20_000}]}}}}\n",
        "with its aliases written out, the file has over 3 MiB of text",
    ),
}


@pytest.mark.parametrize("case", UNSTARTABLE)
def test_validate_refuses_what_no_process_could_be_started_with(tmp_path, capsys, case):
    addition, message = UNSTARTABLE[case]
    (tmp_path / "job.yaml").write_text(CLEAN + addition)
    assert main(["validate", str(tmp_path / "job.yaml")]) == 2
    assert message in capsys.readouterr().err


def test_a_missing_file_exits_2(tmp_path, capsys):
    assert main(["run", str(tmp_path / "none.yaml")]) == 2
    assert "none.yaml: No such file" in capsys.readouterr().err


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.name)
def test_each_example_is_a_valid_job(example, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["validate", str(example)]) == 0


@pytest.mark.parametrize(
    ("old", "new", "code", "message"),
    [
        ("lr:", "lrr:", 2, 'job.yaml:8: spec.params.lrr: Digits has no such parameter. Did you mean "lr"?'),
        ("0.001", "fast", 2, "job.yaml:8: spec.params.lr: expected a number"),
        (":Digits", ":Digit", 2, 'job.yaml:6: spec.task: "kubetrain.examples.digits" has no "Digit". Did you mean'),
        ("examples.digits", "examples.digit", 2, "job.yaml:6: spec.task: cannot import"),
        ("batchSize: 64", "strategy: dpp", 2, 'job.yaml:9: spec.strategy: no strategy named "dpp". Did you mean'),
        ("batchSize: 64", "extensions: [{type: EarlyStoping}]", 2, 'Did you mean "EarlyStopping"?'),
        ("batchSize: 64", "extensions: [{type: ProgressBar, options: {second: 1}}]", 2, 'Did you mean "seconds"?'),
        ("name: digits", "name: My_Job", 2, "job.yaml:4: metadata.name: cannot use 'My_Job'"),
        ("name: digits", "nmae: digits", 2, 'job.yaml:4: metadata.nmae: no such field. Did you mean "name"?'),
        (
            "batchSize: 64",
            "env: [{name: A, value: 1}]",
            2,
            "spec.env[0].value: expected text, got 1. Put it in quotes.",
        ),
        ("0.001", ".inf", 2, "job.yaml:8: spec.params.lr: Kubernetes cannot store inf"),
        ("batchSize: 64", "resources: {limits: {amd.com/gpu: 1, nvidia.com/gpu: 1}}", 2, "it asks for both"),
        ("batchSize: 64", "strategy: DDP", 0, ""),
        ("batchSize: 64", "strategyOptions: {n: 1}", 0, "job.yaml:9: warning: kubectl reads a bare n as false"),
        ("kubetrain.examples.digits", "in_the_image", 0, 'not checked: there is no module "in_the_image"'),
        ("kubetrain.examples.digits", "needs_more", 0, "not checked: cannot import"),
    ],
    ids=range(16),
)
def test_validate_checks_all_that_can_be_known_here(tmp_path, monkeypatch, capsys, old, new, code, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "needs_more.py").write_text("import only_in_the_image")
    (tmp_path / "job.yaml").write_text(CLEAN.replace(old, new))
    assert main(["validate"]) == code
    assert message in capsys.readouterr().err

"""`kubetrain compare`, over outputs."""

import csv
import io
import json
import math

import pytest

import kubetrain as kt
from kubetrain.cli.main import main
from tests.support.tasks import Line, fit, log_of

NOTES = ['=HYPERLINK("x"), $\\frac{', "_two\nlines \x1b[2J"]


class Noted(Line):
    def __init__(self, lr: float = 0.1, note: str = ""):
        super().__init__(lr=lr, evaluates=True)

    def compute_loss(self, batch):
        kt.report(**{"@odd $\\x$": math.nan})
        return super().compute_loss(batch)


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    for name, lr, note in zip("ab", (0.1, 0.01), NOTES, strict=True):
        fit(Noted, params={"lr": lr, "note": note}, output=folder / name)
    return folder


@pytest.fixture
def compare(outputs, monkeypatch, capsys):
    monkeypatch.chdir(outputs)

    def run(*options, code=0):
        capsys.readouterr()
        assert main(["compare", *options]) == code
        return capsys.readouterr()[code != 0]

    return run


def test_json_has_the_settings_that_differ_and_the_last_results(compare, outputs):
    rows = json.loads(compare("a", "b", "-o", "json"), parse_constant=pytest.fail)
    assert [(row["run"], row["state"], row["iteration"], row["settings"]) for row in rows] == [
        ("a", "Succeeded", 6, {"params.lr": 0.1, "params.note": NOTES[0]}),
        ("b", "Succeeded", 6, {"params.lr": 0.01, "params.note": NOTES[1]}),
    ]
    assert rows[1]["results"]["val_loss"] == pytest.approx(log_of(outputs / "b")[-1]["val_loss"], rel=1e-5)
    assert rows[1]["results"]["@odd $\\x$"] is None


def test_text_stays_text_in_the_table(compare):
    head, first, second = compare("a", "b", "--metric", "val_loss").splitlines()
    assert head.split() == ["RUN", "STATE", "ITERATION", "params.lr", "params.note", "val_loss"]
    assert NOTES[0] in first
    assert json.dumps(NOTES[1]) in second


def test_text_stays_text_in_the_csv(compare):
    rows = list(csv.DictReader(io.StringIO(compare("a", "b", "-o", "csv"), newline="")))
    assert [(row["params.lr"], row["params.note"]) for row in rows] == [("0.1", f"'{NOTES[0]}"), ("0.01", NOTES[1])]
    assert "'@odd $\\x$" in rows[0]


def test_the_picture_has_each_runs_curve_under_its_own_words(compare, outputs, monkeypatch):
    figures = []
    kind = pytest.importorskip("matplotlib.figure").Figure
    save = kind.savefig
    monkeypatch.setattr(kind, "savefig", lambda figure, file: (figures.append(figure), save(figure, file)))
    compare("a", "b", "--metric", "loss", "--metric", "@odd $\\x$", "--plot", "curves.png")
    assert (outputs / "curves.png").read_bytes().startswith(b"\x89PNG")
    [figure] = figures
    losses = [[row["loss"] for row in log_of(outputs / name)] for name in "ab"]
    assert [list(line.get_ydata()) for line in figure.axes[0].get_lines()] == losses
    assert figure.legends[0].get_texts()[0].get_text() == f"a, params.lr=0.1, params.note={NOTES[0]}"


def test_an_output_with_only_a_log_has_results_and_makes_no_setting_differ(compare, tmp_path):
    (tmp_path / "log.jsonl").write_text('{"iteration": 1, "loss": 2, "x": 7}\n{"iteration": 2, "loss": 1.5}\n{"iter')
    _, row = json.loads(compare("a", str(tmp_path), "-o", "json"))
    assert (row["iteration"], row["results"]) == (2, {"loss": 1.5, "x": 7})
    assert "params" not in compare("a", str(tmp_path))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["a", "runs/none"], "runs/none: there is no such folder"),
        (["."], ". is not an output"),
        (["a", "--metric", "val_los"], 'Did you mean "val_loss"?'),
        (["a", "--plot", "curves"], "end the name with one of .png"),
    ],
)
def test_a_slip_is_named(compare, options, message):
    assert message in compare(*options, code=2)

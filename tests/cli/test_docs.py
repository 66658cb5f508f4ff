"""The manual's code runs, and its links lead somewhere."""

import re
import runpy

import pytest

from tests.support.processes import ROOT, kubetrain
from tests.support.tasks import status_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "code", [code for page in PAGES for code in snippets(page, "python")], ids=lambda code: str(len(code))
)
def test_a_python_snippet_runs(code, tmp_path, monkeypatch, registry):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "snippet.py").write_text(code)
    names = runpy.run_path("snippet.py")
    assert "trainer" not in names or names["trainer"].state == "FINISHED"


@pytest.mark.slow
def test_the_readmes_task_and_job_train(tmp_path):
    (tmp_path / "line.py").write_text(snippets(PAGES[0], "python")[0])
    (tmp_path / "job.yaml").write_text(snippets(PAGES[0], "yaml")[0])
    assert kubetrain("run", "job.yaml", cwd=tmp_path).returncode == 0
    assert float(status_of(tmp_path / "runs/line")["metrics"]["loss"]) < 0.01


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]

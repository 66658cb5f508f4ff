"""The manual's Python runs, the programs take its job files and commands, and its links lead somewhere."""

import itertools
import json
import re
import runpy
import shlex
import subprocess
import sys
import textwrap

import pytest
from jsonschema import Draft7Validator

import kubetrain
from hack.generate import find_tool
from kubetrain import huggingface
from kubetrain.api.codec import decode, encode
from kubetrain.api.spec import Spec
from kubetrain.api.status import Failure, Status
from kubetrain.cli.arguments import build_parser
from kubetrain.cli.main import main
from kubetrain.job_files.yaml_file import read_documents
from kubetrain_operator.builders.profile_check import check_profiles
from kubetrain_operator.schema.editor import build_editor_schema
from tests.support.processes import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
WORKLOADS = {"task", "script", "command"}


def snippets(page, language):
    return [textwrap.dedent(code) for kind, code in FENCE.findall(page.read_text()) if kind == language]


def id_of(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


def each_snippet(language):
    # test_tutorials.py runs the tutorials' Python. The client's needs a cluster: tests/cluster/test_client.py runs it.
    elsewhere = ("tutorials/", "how-to/client.md") if language == "python" else ()
    pages = [page for page in PAGES if not id_of(page).startswith(elsewhere)]
    found = {f"{id_of(page)}-{n}": code for page in pages for n, code in enumerate(snippets(page, language))}
    return pytest.mark.parametrize("code", found.values(), ids=found)


def test_there_is_no_snippet_in_a_language_that_is_not_checked():
    assert {kind for page in PAGES for kind, _ in FENCE.findall(page.read_text())} <= {
        "",
        "python",
        "yaml",
        "json",
        "sh",
        "diff",
    }


@each_snippet("python")
def test_a_python_snippet_runs(code, tmp_path, monkeypatch, registry):
    for library in re.findall(r"^(?:import|from) (datasets|lightning|peft)\b", code, re.MULTILINE):
        pytest.importorskip(library)  # `make test-versions` installs none of them.
    monkeypatch.chdir(tmp_path)
    (tmp_path / "snippet.py").write_text(code)
    names = runpy.run_path("snippet.py")
    assert "kt.Trainer(" not in code or "trainer" not in names or names["trainer"].state == "FINISHED"


@each_snippet("yaml")
def test_a_yaml_snippet_is_a_job_or_a_part_of_one(code, tmp_path):
    (file := tmp_path / "job.yaml").write_text(code)
    values = [document.value for document in read_documents(file)]
    if jobs := [value for value in values if value.get("kind") == "TrainingJob"]:
        assert main(["validate", "--no-import", str(file)]) == 0
        Draft7Validator(json.loads(build_editor_schema())).validate(jobs[0])
    elif health := values[0].get("resource.customizations.health.kubetrain.dev_TrainingJob"):  # Argo CD's, in Lua.
        crd = read_documents(ROOT / "charts/kubetrain/files/crd.yaml")[0].value
        status = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"]["properties"]
        assert set(re.findall(r"\bstatus\.(\w+)", health)) <= status.keys()
        assert set(re.findall(r"\b([A-Z]\w+) = ", health)) <= set(status["phase"]["enum"])
    elif profiles := values[0].get("profiles"):  # The chart's values.
        schema = json.loads((ROOT / "charts/kubetrain/values.schema.json").read_text())
        Draft7Validator(schema | {"required": []}).validate(values[0])
        check_profiles({name: [fields] for name, fields in profiles.items()})
    else:
        check_fields(values[0].get("spec", values[0]))


@each_snippet("json")
def test_a_json_snippet_is_a_status_or_a_failure(code):
    value = json.loads(code)
    assert encode(decode(Status if "phase" in value else Failure, value)).items() >= value.items()


def check_fields(fields):
    """Among the least that a job needs."""
    workload = {} if WORKLOADS & fields.keys() else {"script": "a.py"} if "args" in fields else {"task": "a:B"}
    length = {"epochs": 1} if "task" in workload | fields else {}
    decode(Spec, {**workload, **length, "output": "out", **fields}, ("spec",))


def commands_in(code):
    code = code.replace("\\\n", " ")
    for line in [*code.splitlines(), *re.findall(r"\$\((kube.*)\)", code)]:
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split, words = True, []
        for word in (*lexer, ";"):
            if word in (";", "&&", "||", "|", ">", "&"):
                yield words
                words = []
            elif words or not re.match(r"[A-Z_]+=", word):
                words.append(word)


@each_snippet("sh")
def test_a_shell_snippet_names_only_commands_options_and_files_that_exist(code):
    subprocess.run(["bash", "-n"], input=code, text=True, check=True)
    for path in re.findall(r"(?<![\w/])(?:manifests|charts|hack|benchmarks|tests)/[\w/.-]+", code):
        assert (ROOT / path).exists()
    for words in commands_in(code):
        check_command(words)


def check_command(words):
    match words:
        case ["hack/cluster", "exec", *rest]:
            check_command(rest)
        case ["hack/cluster", command, *_]:
            assert f"\n  {command} " in subprocess.check_output([ROOT / "hack/cluster", "--help"], text=True)
        case ["kubetrain", *rest] | ["kubectl", "kubetrain", *rest]:
            build_parser().parse_args(rest)
        case ["pip", "install", package] if package.startswith(".["):
            for extra in package[2:-1].split(","):
                assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()
        case ["make", target, *_]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case ["docker", "build", "--target", target, *_] if "$" not in target:
            assert f" AS {target}\n" in (ROOT / "Dockerfile").read_text()
        case ["kubectl", *rest]:
            # With --help it reads the command and its options, and asks no server.
            done = subprocess.run(
                [tool("kubectl"), *itertools.takewhile(lambda word: word != "--", rest), "--help"],
                capture_output=True,
                text=True,
            )
            assert (done.returncode, done.stdout.startswith("kubectl controls")) == (0, False), done.stderr
            if rest[:2] == ["patch", "tj"]:
                check_fields(json.loads(rest[rest.index("-p") + 1])["spec"])
        case ["helm", "install" | "upgrade", *rest]:
            values = [f"--set={rest[n + 1]}" for n, word in enumerate(rest) if word == "--set"]
            values = [re.sub(r"\$\w+", "example.com", each) for each in values]
            command = [tool("helm"), "template", ROOT / "charts/kubetrain", "--kube-version=1.34", *values]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def tool(name):
    return find_tool(name) or pytest.skip(f"needs {name}")


@pytest.mark.parametrize("page", PAGES, ids=id_of)
def test_a_command_in_running_text_exists_with_its_options(page, capsys):
    for command, rest in set(re.findall(r"`kubetrain ([a-z]+)([^`]*)`", FENCE.sub("", page.read_text()))):
        with pytest.raises(SystemExit, match="0"):
            main([command, "--help"])
        assert set(re.findall(r"--[a-z-]+", rest)) <= set(re.findall(r"--[a-z-]+", capsys.readouterr().out))


@pytest.mark.parametrize("page", PAGES, ids=id_of)
def test_links_lead_to_a_page_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text())):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_front_page_leads_to_every_page():
    linked = {DOCS / file for file in re.findall(r"\]\(([^)#]+)", (DOCS / "index.md").read_text())}
    assert set(DOCS.rglob("*.md")) - linked == {DOCS / "index.md"}


@pytest.mark.slow
def test_the_site_builds_with_no_warning_and_its_python_reference_has_exactly_the_public_names(tmp_path):
    """mkdocs.yml makes a warning of a page that is not in the nav, and of a link to a missing page or heading."""
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    page = (tmp_path / "reference/python.html").read_text()
    public = {*kubetrain.__all__, *(f"huggingface.{name}" for name in huggingface.__all__), "lightning.ReportCallback"}
    assert set(re.findall(r'<h3 id="kubetrain\.([\w.]+)"', page)) == public
    members = set(re.findall(r'<h4 id="kubetrain\.([\w.]+)"', page))
    for kind in (kubetrain.Trainer, kubetrain.Session, kubetrain.Client, kubetrain.Job, kubetrain.Extension):
        assert {f"{kind.__name__}.{name}" for name in vars(kind) if not name.startswith("_")} <= members
    assert [member for member in members if "._" in member] == []

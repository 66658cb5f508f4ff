"""What `submit` ships."""

import base64
import io
import os
import random
import subprocess
import tarfile
from pathlib import Path

import pytest

from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.names import SOURCE_ARCHIVE
from kubetrain.client.archive import pack
from kubetrain.client.folder import Folder
from kubetrain.client.stored_code import location_for
from kubetrain.client.submission import pack_code, prepare, shipping_notes
from kubetrain.job_files.job import read_job
from kubetrain.job_files.suffixes import time_suffix
from tests.support.processes import job_file

PRIVATE_KEY = "-----BEGIN " + "PRIVATE KEY-----\n" + "A" * 64


@pytest.fixture
def here(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def write(*names, text=""):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())


def git(*arguments):
    return subprocess.run(["git", *arguments], check=True, capture_output=True, text=True).stdout


def shipped(root="."):
    return {name for name, _ in Folder(Path(root)).files()}


def submission(*, suffix="", **spec):
    file = read_job(job_file(".", **spec))
    return prepare(file, pack_code(file), suffix=suffix)


@pytest.mark.parametrize(
    ("top", "inner"),
    [
        ("*.log\n/a.py\nbuild/\n", ""),
        ("*.log\n", "!keep.log\n/b.py\n"),
        ("data/\n!data/x.csv\n", ""),
        ("data/*\n!data/x.csv\n", ""),
        ("*\n!*/\n!*.py\n", ""),
        ("**/deep/**\n# a.py\n\\#odd\n", ""),
        ("\ufeffa.py\r\n*.[lc]??\r\n", ""),
        ("src/*.py \n!\nbad\\\n", "*\n!.gitignore\n"),
        ("build\n", "!build\n"),
        ("src/**/b.py\n[!b-z].l?g\n**.csv\n[z-a]\n[\n", "deep/*/\n"),
        ("/**\n!/src\n!/src/[ab].*\n!é*\n", ""),
    ],
)
def test_the_files_are_those_that_git_would_add_with_or_without_a_repository(here, top, inner):
    write("a.py", "a.log", "#odd", "é ü.txt", "build/out", "data/x.csv", "data/y.csv", "data/more/z.csv")
    write("src/a.py", "src/b.py", "src/keep.log", "src/build/c.py", "src/deep/b.py", "src/deep/er/d.txt")
    write(".gitignore", text=top)
    write("src/.gitignore", text=inner)
    without_a_repository = shipped()
    git("init")
    expected = set(git("ls-files", "-z", "--others", "--exclude-standard").split("\0")) - {""}
    assert without_a_repository == shipped() == expected


def test_the_rules_of_the_repository_above_apply_and_a_tracked_file_is_never_ignored(here):
    write("app/a.py", "app/a.log", "app/data/__init__.py", "app/data/big.csv", "app/mine.txt", "app/a.swp")
    write(".gitignore", text="*.log\ndata/\n")
    git("init")
    write(".git/info/exclude", text="mine.txt")
    write("../git/ignore", text="*.swp")
    git("add", "--force", "app/data/__init__.py")
    assert shipped("app") == {"a.py", "data/__init__.py"}


def test_a_folder_that_the_repository_above_ignores_is_still_shipped(here):
    write("scratch/try/a.py")
    write(".gitignore", text="scratch/\n")
    git("init")
    assert shipped("scratch/try") == {"a.py"}


def test_environments_caches_and_results_stay_here(here):
    write("any-name/pyvenv.cfg", "any-name/lib/torch.py", "conda/conda-meta/x", "__pycache__/a.pyc", "runs/x/log.jsonl")
    write("a.py", "code/runs/b.py", "wandb/__init__.py", "results/mine/model.safetensors")
    (entry,) = submission(script="a.py", output="results/mine").code.config_map("a")["binaryData"].items()
    with tarfile.open(fileobj=io.BytesIO(base64.b64decode(entry[1]))) as archive:
        assert (entry[0], archive.getnames()) == (SOURCE_ARCHIVE, ["a.py", "code/runs/b.py", "wandb/__init__.py"])


def test_secrets_are_withheld_by_name_or_content_and_named_until_they_are_asked_for(here):
    write(".env", ".aws/credentials", "a.py", ".env.example")
    write("account.json", text=f'{{"private_key": "{PRIVATE_KEY}"}}'.replace("\n", "\\n"))
    write("deploy", text=PRIVATE_KEY)
    write("token.yaml", text="apiVersion: v1\nkind: Secret\n")
    write("check.py", text="HEAD = '-----BEGIN PRIVATE KEY-----'")
    Path("settings").symlink_to(".env")
    folder = Folder(here)
    assert pack(folder).names == [".env.example", "a.py", "check.py"]
    assert set(folder.withheld) == {".aws", ".env", "account.json", "deploy", "settings", "token.yaml"}
    write(".kubetrainignore", text="!.env\ncheck.py\n")
    assert shipped() == {".env", ".env.example", "a.py"}


@pytest.mark.parametrize(
    ("name", "text", "is_shipped"),
    [
        ("all.yaml", "kind: List\nitems:\n- apiVersion: v1\n  kind: Secret\r\n", False),
        ("all.yaml", "items:\n- kind: 'Secret'  # Ours\n", False),
        ("one.json", '{"data":{"a":"' + "A" * 2**17 + '"},"kind":"Secret"}', False),
        *((name, "", False) for name in (".env-prod", ".env_local", ".s3cfg", ".boto")),
        ("sealed.yaml", "kind: SealedSecret\n---\nkind: SecretStore\n", True),
        ("make.py", 'body = {"kind": "Secret"}', True),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_secret_is_found_in_any_of_its_forms(here, name, text, is_shipped):
    write(name, text=text)
    assert (name in shipped()) == is_shipped


@pytest.mark.parametrize(
    ("files", "left_out"),
    [
        (["net.py", "checkpoints/__init__.py"], []),
        (["status.json", "plot.png"], ["models/resnet"]),
        (["net.py", "status.json"], ["models/resnet/status.json"]),
        (["net.py", "run.json"], ["models/resnet/run.json"]),
    ],
)
def test_of_the_folder_that_the_output_names_only_a_runs_files_stay_here(here, files, left_out):
    write("a.py", *(f"models/resnet/{name}" for name in files))
    notes = shipping_notes(submission(script="a.py", output="pvc://models/resnet").code)
    assert notes[: len(left_out)] == [
        f"Left out {each}: it is the output of a run on this machine." for each in left_out
    ]
    assert notes[-1].startswith(f"Shipping {3 - len(left_out) - ('net.py' not in files)} file")


def test_a_working_folder_that_leads_away_from_the_code_is_refused(here):
    write("a.py")
    template = {"spec": {"containers": [{"name": "trainer", "workingDir": "/app"}]}}
    with pytest.raises(MisconfigurationException, match=r"spec\.podTemplate: .*workingDir /app.*--no-source"):
        submission(script="a.py", podTemplate=template)
    assert submission(script="/kubetrain/work/a.py", podTemplate=template).code
    assert "workingDir /app" in submission(script="a.py", source={"configMap": "a"}, podTemplate=template).notes[-1]


def test_links_are_followed_only_inside_the_folder(here):
    write("lib/a.py", "../outside/b.py")
    for name, target in {"same": "lib", "away": "../outside", "lost": "none", "lib/up": "..", "loop": "loop"}.items():
        Path(name).symlink_to(target)
    os.mkfifo("pipe")
    assert shipped() == {"lib/a.py", "same/a.py"}
    write(".kubetrainignore", text="!away")
    assert shipped() == {"away/b.py", "lib/a.py", "same/a.py"}


def test_the_config_maps_name_changes_with_the_code_and_with_nothing_else(here):
    write("a.py", text="one")
    names = [submission(script="a.py").code.config_map_name]
    os.utime("a.py", (1, 1))
    names.append(submission(script="a.py", replicas=2).code.config_map_name)
    write("a.py", text="two")
    assert names[0] == names[1] != submission(script="a.py").code.config_map_name


@pytest.mark.parametrize(
    ("size", "finding"), [(2**20, "packs to 1.0 MiB"), (2**30, "holds 1.0 GiB.*at most 256.0 MiB")]
)
def test_too_large_a_folder_is_refused_with_its_largest_parts(here, size, finding):
    write("a.py", "data/images")
    Path("data/images").write_bytes(random.randbytes(2**20))
    os.truncate("data/images", size)
    with pytest.raises(MisconfigurationException, match=rf"(?s){finding}.*iB  data/\n.*\.kubetrainignore"):
        location_for(pack(Folder(here)), "an/output/in/the/pod")


@pytest.mark.parametrize(
    ("output", "beside"),
    [
        ("pvc://runs/a", "pvc://runs"),
        ("pvc://runs/./team/a/", "pvc://runs/team"),
        ("pvc://runs", "pvc://runs"),
        ("s3://bucket/team/a", "s3://bucket/team"),
    ],
)
def test_large_code_goes_beside_the_output_under_the_checksum_of_its_tar_file(here, output, beside):
    write("a.py")
    code = pack(Folder(here))
    checksum = subprocess.check_output("gzip -dc | sha256sum", shell=True, input=code.data).decode().split()[0]
    assert location_for(code, output) == f"{beside}/.kubetrain-code/{checksum}.tar.gz"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"script": "hidden.py"}, "job.yaml:6: spec.script: hidden.py is here, but is ignored"),
        ({"task": "hidden:Task", "epochs": 1}, "job.yaml:6: spec.task: hidden.py is here, but is ignored"),
        ({"script": "../a.py"}, "is outside this folder"),
        ({"script": "trian.py"}, "there is no trian.py in this folder"),
    ],
)
def test_a_job_whose_own_file_would_not_be_shipped_is_refused(here, spec, message):
    write("hidden.py")
    write(".gitignore", text="hidden.py")
    with pytest.raises(MisconfigurationException, match=message):
        submission(**spec)


def test_the_home_folder_is_never_shipped(here, monkeypatch):
    monkeypatch.chdir(Path.home())
    with pytest.raises(MisconfigurationException, match="is no project"):
        submission(command=["true"])


@pytest.mark.parametrize(
    ("output", "stem"), [("pvc://runs/a/", "pvc://runs/a-"), ("pvc://runs", "pvc://runs/"), ("s3://b/a", "s3://b/a-")]
)
def test_a_new_run_has_a_name_and_an_output_of_its_own(here, output, stem):
    new = submission(suffix=time_suffix(), name="a" * 63, command=["true"], output=output)
    job = new.job(output)
    assert (len(job["metadata"]["name"]), job["spec"]["output"]) == (63, stem + new.suffix)
    assert new.suffix
    assert job["metadata"]["name"].endswith(new.suffix)

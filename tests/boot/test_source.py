"""`source` and `pip`, as a pod's init containers carry them out."""

import gzip
import hashlib
import io
import os
import subprocess
import sys
import tarfile

import pytest
import tqdm

from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.spec.workload import Git, StoredArchive
from kubetrain.boot.refusal import Setback, without_credentials
from kubetrain.boot.requirements import install, secrets_in
from kubetrain.boot.source import check_out, copy_config_map, fetch_archive
from tests.support.code_server import PASSWORD, USER, serving_code


@pytest.fixture
def mounted(tmp_path):
    (tmp_path / "mounted").mkdir()
    return tmp_path / "mounted"


@pytest.fixture
def work(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


@pytest.fixture
def server(tmp_path, mounted):
    (mounted / "username").write_text(USER)
    (mounted / "password").write_text(PASSWORD + "\n")
    with serving_code("127.0.0.1", tmp_path / "served") as server:
        yield server


def pack(folder, *members):
    with tarfile.open(folder / "kubetrain-source.tar.gz", "w:gz") as archive:
        for name, fields in members:
            member = tarfile.TarInfo(name)
            for field, value in {"size": 0 if "type" in fields else len(name), **fields}.items():
                setattr(member, field, value)
            archive.addfile(member, io.BytesIO(name.encode()))


def test_an_archive_is_unpacked_and_other_keys_are_copied(mounted, work):
    pack(mounted, ("models/net.py", {}), ("run.sh", {"mode": 0o4755}))
    (mounted / ".env").write_text("dot")
    copy_config_map(mounted, work)
    files = {str(path.relative_to(work)): path.read_text() for path in work.rglob("*") if path.is_file()}
    assert files == {"models/net.py": "models/net.py", "run.sh": "run.sh", ".env": "dot"}
    assert (work / "run.sh").stat().st_mode & 0o7777 == 0o755


def stored_archive(claim, *members):
    pack(claim, *members)
    checksum = hashlib.sha256(gzip.decompress((claim / "kubetrain-source.tar.gz").read_bytes())).hexdigest()
    return StoredArchive(location=f"pvc://{claim.name}/kubetrain-source.tar.gz", sha256=checksum)


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-9], lambda data: b"", lambda data: data[::-1], lambda data: data + gzip.compress(b"more")],
    ids=["cut short", "empty", "no gzip", "longer"],
)
def test_a_stored_archive_is_unpacked_only_if_it_has_its_checksum(tmp_path, mounted, work, damage):
    source, file = stored_archive(mounted, ("a.py", {})), mounted / "kubetrain-source.tar.gz"
    whole = file.read_bytes()
    file.write_bytes(damage(whole))
    with pytest.raises(MisconfigurationException, match="does not have the checksum"):
        fetch_archive(source, work, str(tmp_path))
    assert not list(work.iterdir())
    file.write_bytes(whole)
    fetch_archive(source, work, str(tmp_path))
    assert [path.name for path in work.iterdir()] == ["a.py"]


def test_a_stored_archive_that_is_missing_is_waited_for_and_one_that_leads_outside_is_refused(tmp_path, mounted, work):
    source = stored_archive(mounted, ("../beside", {}))
    with pytest.raises(Setback, match="Submit the job again"):
        fetch_archive(source, work, str(tmp_path / "empty"))
    with pytest.raises(MisconfigurationException, match="outside the working folder"):
        fetch_archive(source, work, str(tmp_path))


@pytest.mark.parametrize(
    ("name", "fields", "words"),
    [
        ("../beside", {}, "outside the working folder"),
        ("{folder}/beside", {}, "outside the working folder"),
        ("link", {"type": tarfile.SYMTYPE, "linkname": ".."}, "is a link"),
    ],
)
def test_an_archive_writes_nothing_outside_the_working_folder(tmp_path, mounted, work, name, fields, words):
    pack(mounted, (name.format(folder=tmp_path), fields))
    with pytest.raises(MisconfigurationException, match=words):
        copy_config_map(mounted, work)
    assert [*work.iterdir(), *tmp_path.glob("beside")] == []


def test_a_damaged_archive_is_refused_by_name(mounted, work):
    (mounted / "kubetrain-source.tar.gz").write_text("text")
    with pytest.raises(MisconfigurationException, match=r"cannot unpack kubetrain-source\.tar\.gz"):
        copy_config_map(mounted, work)


@pytest.mark.parametrize("speaks_version_2", [True, False])
@pytest.mark.parametrize(
    ("ref", "is_pinned", "wanted"), [(None, False, 2), ("main", False, 2), ("v1", False, 1), ("main", True, 0)]
)
def test_a_checkout_takes_the_ref_unless_a_commit_is_pinned(
    server, mounted, work, speaks_version_2, ref, is_pinned, wanted
):
    server.speaks_version_2 = speaks_version_2  # An older server hands out only the tips of its refs.
    commits = [server.commit({"file": str(number)}) for number in range(3)]
    server.git("tag", "--annotate", "--message=v1", "v1", commits[1])
    source = Git(url=server.repository, ref=ref, secret_name="secret")
    assert check_out(source, commits[0] if is_pinned else None, mounted, work) == commits[wanted]
    assert (work / "file").read_text() == str(wanted)
    assert not any(PASSWORD.encode() in path.read_bytes() for path in work.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("fields", "secret", "words"),
    [
        ({"secret_name": "s"}, {"password": "wrong-horse"}, r"(?s)no user git:\*\*\*\*.*Check the Secret"),
        ({"secret_name": "s"}, {"pasword": PASSWORD}, "the Secret s lacks the key password"),
        ({}, {}, "For a private repository, name a Secret"),
        ({"secret_name": "s", "ref": "mian"}, {"username": USER, "token": PASSWORD}, "couldn't find remote ref mian"),
        ({"secret_name": "s", "url": "git@127.0.0.1:code"}, {"ssh-privatekey": "key"}, "lacks the key known_hosts"),
    ],
)
def test_a_checkout_that_fails_says_why_and_shows_no_password(tmp_path, server, work, fields, secret, words):
    server.commit({"file": ""})
    for key, text in secret.items():
        (tmp_path / key).write_text(text)
    with pytest.raises(Setback, match=words) as raised:
        check_out(Git(**{"url": server.repository, **fields}), None, tmp_path, work)
    assert not any(password in str(raised.value) for password in (PASSWORD, "wrong-horse"))


def test_pips_secrets_are_found_in_included_files_and_in_its_variables(work, monkeypatch):
    (work / "needs").mkdir()
    (work / "needs/a.txt").write_text("-c \\\n  b.txt\n--requirement=a.txt\n-r missing.txt\nx @ https://h/x?key=${ONE}")
    (work / "needs/b.txt").write_text("--find-links https://h/${TWO}/", encoding="utf-16")
    variables = {"ONE": "first", "TWO": "sec/ond", "PLAIN": "shown", "PIP_INDEX_URL": "https://me:th%40ird@h/simple"}
    for name, value in {**variables, "PIP_EXTRA_INDEX_URL": "https://h https://fourth-token@h"}.items():
        monkeypatch.setenv(name, value)
    said = "first sec/ond sec%2Fond th@ird th%40ird fourth-token shown"
    assert without_credentials(said, secrets_in(["-r needs/a.txt"])) == "**** " * 6 + "shown"


@pytest.mark.slow
def test_pip_sees_the_images_packages_and_leaves_them_alone(tmp_path, server, work, monkeypatch, capsys):
    monkeypatch.setenv("TOKEN", PASSWORD)
    monkeypatch.delenv("PIP_FIND_LINKS", raising=False)
    server.add_wheel("tqdm", "__version__ = 'asked for'", version="99.0", needs="torch")
    hooks = [dict(getattr(finder, "__dict__", {})) for finder in sys.meta_path]
    install([*server.pip_options(), "tqdm==99.0"], tmp_path / "runtime")
    assert [dict(getattr(finder, "__dict__", {})) for finder in sys.meta_path] == hooks  # torch.compile needs them.

    def version(**variables):
        command = [sys.executable, "-c", "import tqdm; print(tqdm.__version__)"]
        return subprocess.check_output(command, env=os.environ | variables, text=True).strip()

    assert (version(PYTHONPATH=str(tmp_path / "runtime/packages")), version()) == ("asked for", tqdm.__version__)
    assert not list((tmp_path / "runtime/packages").glob("torch*"))
    with pytest.raises(MisconfigurationException, match="No matching distribution found for tqdm==98") as raised:
        install([*server.pip_options(), "tqdm==98"], tmp_path / "other")
    assert PASSWORD not in str(raised.value) + capsys.readouterr().out
    assert not list(work.iterdir())

"""What `download` writes. tests/cluster/test_command_line.py has it read from pods."""

import io
import os
import subprocess
import tarfile
import tempfile
from contextlib import closing
from types import SimpleNamespace

import pytest
import s3fs

from kubetrain.cli.main import main
from kubetrain.client.destination import Destination
from kubetrain.client.download import _from_pod
from kubetrain.client.errors import ClusterError
from kubetrain.client.jobs import JobState
from kubetrain.client.reader_job import reader_for
from tests.checkpoints.test_s3 import KEY, SECRET, server_port  # noqa: F401 (a fixture)
from tests.support.processes import until


def archive_of(*entries):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, kind, target in entries:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname, entry.mode, entry.size = kind, target, 0o4777, 4 * (kind == tarfile.REGTYPE)
            archive.addfile(entry, io.BytesIO(b"data"))
    return io.BytesIO(buffer.getvalue())


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_nothing_but_plain_files_inside_the_folder_is_written(tmp_path):
    outside, to = tmp_path / "outside", tmp_path / "to"
    outside.mkdir()
    to.mkdir()
    (outside / "mine").write_text("mine")
    (to / "old-link").symlink_to(outside)
    (to / "good").symlink_to(outside / "mine")
    hostile = ["../outside/a", f"{outside}/b", "old-link/c", "x/../../outside/d", "\x1b[2Je", ".git/hooks/pre-commit"]
    entries = [
        *((name, tarfile.REGTYPE, "") for name in hostile),
        ("link", tarfile.SYMTYPE, str(outside)),
        ("hard", tarfile.LNKTYPE, "../outside/mine"),
        ("pipe", tarfile.FIFOTYPE, ""),
        ("link/f", tarfile.REGTYPE, ""),
        ("./.claim.json", tarfile.REGTYPE, ""),
        ("./good", tarfile.REGTYPE, ""),
        ("./again", tarfile.LNKTYPE, "./good"),
    ]
    notes = []
    destination = Destination(to, notes.append)
    destination.unpack(archive_of(*entries))
    destination.keep()
    assert files_in(outside) == {"mine": b"mine"}
    assert files_in(to) == {"good": b"data", "again": b"data", "link/f": b"data"}
    assert (to / "good").stat().st_mode & 0o7111 == 0
    said = "\n".join(notes)
    assert (said.count("Left out"), "\x1b" in said) == (9, False)


def test_a_file_that_is_cut_short_does_not_replace_the_earlier_one(tmp_path):
    (tmp_path / "from").mkdir()
    (tmp_path / "from/model").write_bytes(bytes(3 * 2**20))
    whole = subprocess.check_output(["tar", "-cf", "-", "."], cwd=tmp_path / "from")
    destination = Destination(tmp_path / "to", print)
    destination.write("model", [b"earlier"])
    with pytest.raises(tarfile.ReadError):
        destination.unpack(io.BytesIO(whole[: 2 * 2**20]))
    assert files_in(tmp_path / "to") == {"model": b"earlier"}


LARGE = 8 * 2**20  # More than the pipe and the reader's buffers hold, so tar is still at it.


class LocalExecution(io.FileIO):
    """Runs a pod's script on this machine."""

    def __init__(self, pod, script, *arguments):
        reading, writing = os.pipe()
        super().__init__(reading)
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(["sh", "-c", script, "sh", *arguments], stdout=writing, stderr=self.errors)
        os.close(writing)

    def finish(self):
        self.readall()
        return self.process.wait(), os.pread(self.errors.fileno(), 2**20, 0)

    def close(self):
        super().close()
        self.process.wait()
        self.errors.close()


def download_during(change, source, to, name):
    """With this machine for the pod. `change` happens while tar reads the file `name`, before it comes to `z`."""
    source.mkdir()
    (source / name).write_bytes(b"1" * LARGE)
    (source / "z").write_bytes(b"z")
    here = SimpleNamespace(execute=LocalExecution)

    class Interrupted(Destination):
        def _counted(self, chunks):
            if not self.size:
                before = (source / name).stat().st_ctime_ns
                until(lambda: (source / name).touch() or (source / name).stat().st_ctime_ns != before)
                change(source / name)
            return super()._counted(chunks)

    with closing(Interrupted(to, print)) as destination:
        _from_pod(here, "pod", str(source), [], destination)


def write_into(mode):
    def change(path):
        with path.open(mode) as file:
            file.write(b"2" * LARGE)

    return change


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("model.pt", write_into("r+b")),
        ("model.pt", write_into("ab")),
        ("a: é 'b'.pt", write_into("r+b")),
        ("log.jsonl", lambda path: os.truncate(path, 10)),
    ],
    ids=["rewritten", "still being written", "an odd name", "a log that shrank"],
)
def test_a_file_that_changes_while_it_is_read_is_named_and_the_earlier_copy_stays(tmp_path, name, change):
    (to := tmp_path / "to").mkdir()
    (to / name).write_bytes(b"earlier")
    with pytest.raises(ClusterError, match=f"the job wrote to .{name}"):
        download_during(change, tmp_path / "from", to, name)
    assert files_in(to) == {name: b"earlier", "z": b"z"}


@pytest.mark.parametrize(
    ("name", "change", "sizes"),
    [
        ("log.jsonl", write_into("ab"), {"log.jsonl": LARGE, "z": 1}),
        ("log.jsonl", lambda path: path.with_name("z").unlink(), {"log.jsonl": LARGE}),
        ("old.pt", os.unlink, {"z": 1}),
    ],
    ids=["a log grows", "removed before", "removed meanwhile"],
)
def test_a_log_that_grows_and_a_file_that_is_removed_do_not_fail_a_download(tmp_path, name, change, sizes):
    download_during(change, tmp_path / "from", tmp_path / "to", name)
    assert {name: len(data) for name, data in files_in(tmp_path / "to").items()} == sizes


@pytest.mark.slow
def test_an_output_in_s3_needs_no_cluster(server_port, tmp_path, monkeypatch, capsys):  # noqa: F811
    endpoint = f"http://127.0.0.1:{server_port}"
    for name, value in {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "ENDPOINT_URL": endpoint}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.chdir(tmp_path)
    content = {"model.safetensors": b"weights", "export/[a].json": b"{}", "empty": b""}
    store = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=endpoint)
    for name, data in {**{f"a/{name}": data for name, data in content.items()}, "a-2/other": b"no"}.items():
        store.pipe_file(f"runs/{name}", data)

    assert main(["download", "s3://runs/a"]) == 0
    assert files_in(tmp_path / "runs/a-download") == content
    assert main(["download", "s3://runs/a/", "model.safetensors", "--to", "one"]) == 0
    assert files_in(tmp_path / "one") == {"model.safetensors": b"weights"}
    assert main(["download", "s3://runs/a", "none"]) == 1
    assert "there is no none" in capsys.readouterr().err
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert main(["download", "s3://runs/a"]) == 1
    assert "credentials of this shell" in capsys.readouterr().err


@pytest.mark.parametrize("resource", ["nvidia.com/gpu", "amd.com/gpu", "google.com/tpu"])
def test_the_reader_may_go_to_the_tainted_node_that_the_job_ran_on(resource):
    job = JobState.of(
        {"metadata": {"name": "job"}, "spec": {"task": "a:B", "epochs": 1, "resources": {"limits": {resource: 1}}}}
    )
    assert [each["key"] for each in reader_for({}, {}, job)["spec"]["tolerations"]] == [resource]

"""Against a real S3 server: SeaweedFS, behind a proxy that the tests can cut."""

import json
import os
import shutil
import socket
import subprocess
import threading
import uuid
from contextlib import suppress
from pathlib import Path

import pytest
import s3fs
from fsspec.asyn import sync_wrapper
from safetensors.torch import load

import kubetrain as kt
from kubetrain.api.rendezvous import listen
from kubetrain.cli.main import main
from kubetrain.conformance.ranks import on_ranks
from kubetrain.session import waiting
from kubetrain.state import multipart
from kubetrain.state.storage import open_storage
from tests.support.processes import job_file, kubetrain, until
from tests.support.tasks import Noisy, assert_same, at, fit, points, sigterm_at, weights_of
from tests.training.test_predict import Scores, check_files

pytestmark = pytest.mark.slow
KEY, SECRET = "tester", "not-a-secret"


def free_ports():
    """Below those that the kernel hands out, as any connection could take one of these before the server binds it."""
    for port in range(20000 + 20 * (os.getpid() % 400), 30000):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


@pytest.fixture(scope="module")
def server_port(tmp_path_factory):
    weed = shutil.which("weed") or shutil.which(Path.home() / ".cache/kubetrain/s3/bin/weed")
    if not weed:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs SeaweedFS's `weed` on the PATH")
    folder = tmp_path_factory.mktemp("s3")
    identity = {
        "name": KEY,
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(), strict=False))
    options = [f"-{name}={port}" for name, port in ports.items()] + [
        "-s3.port.iceberg=0",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=256",
        "-volume.max=32",
    ]
    command = [weed, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=.", "-s3.config=s3.json", *options]
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process:
        try:
            url = f"http://127.0.0.1:{ports['s3.port']}"
            files = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=url, config_kwargs={"read_timeout": 2})

            def is_ready():
                assert process.poll() is None, (folder / "log").read_text()
                with suppress(Exception):
                    files.makedirs("runs", exist_ok=True)
                    for number in range(3):  # At first it takes one write, and holds the next for about 15 s.
                        files.pipe_file(f"runs/ready/{number}/file", b"yes")
                    return True

            until(is_ready)
            yield ports["s3.port"]
        finally:
            process.kill()


class Link:
    """Passes connections on to the server, except while it is down."""

    def __init__(self, port):
        self.listener, self.port, self.is_down = listen("127.0.0.1"), port, False
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                ends = self.listener.accept()[0], socket.create_connection(("127.0.0.1", self.port))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self.carry, args=pair, daemon=True).start()

    def carry(self, source, sink):
        with source, suppress(OSError):
            while (data := source.recv(2**16)) and not self.is_down:
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def link(server_port, monkeypatch):
    link = Link(server_port)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{link.listener.getsockname()[1]}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    yield link
    link.listener.shutdown(socket.SHUT_RDWR)
    link.listener.close()


@pytest.fixture
def output(link):
    return f"s3://runs/a [b]*/{uuid.uuid4()}"


def read(output, name):
    return open_storage(output).read(name)


class Exporting(Noisy):
    def export(self, folder):
        (folder / "deep").mkdir()
        (folder / "deep/note").write_text("here")


def test_a_run_stops_and_resumes_at_another_size_in_a_bucket(output, capsys):
    settings = {"micro_batch_size": 2, "output": output, "checkpoint": {"trigger": "1 iteration", "keep": 2}}
    on_ranks(lambda: fit(Exporting, strategy="fsdp", extensions=[sigterm_at(4)], **settings) and None, 2)
    assert len(fit(Exporting, **settings).task.seen) == 6
    assert_same(load(read(output, "model.safetensors")), weights_of(fit(Noisy, micro_batch_size=2)), 1e-5)
    assert [json.loads(line)["iteration"] for line in read(output, "log.jsonl").splitlines()] == [1, 2, 3, 4, 5, 6]
    assert json.loads(read(output, "status.json"))["checkpoint"] == f"{output}/checkpoints/iteration-000000006"
    assert read(output, "export/deep/note") == b"here"
    capsys.readouterr()
    assert main(["checkpoints", output, "--check"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["ITERATION", "5", "6"]
    started_from = kt.Trainer(Noisy, init_from=output)
    started_from.validate()
    assert_same(weights_of(started_from), load(read(output, "model.safetensors")))


def test_a_large_file_goes_up_in_parts_and_a_failed_one_does_not_appear(output):
    storage, data = open_storage(output), os.urandom(40 * 2**20)
    storage.write("large", [memoryview(data)[:1000], memoryview(data)[1000:]])
    assert (storage.read("large") == data, storage.read("large", 2**25, 5)) == (True, data[2**25 :][:5])

    def failing():
        yield data
        raise OSError("cut")

    with pytest.raises(OSError, match="cut"):
        storage.write("half", failing())
    with pytest.raises(FileExistsError):
        storage.write("large", [b""], must_be_new=True)
    assert storage.names_in("") == ["large"]


@pytest.fixture
def requests(monkeypatch):
    """Each call of the S3 API that a write makes, with the size of its body."""
    calls, call = [], s3fs.S3FileSystem._call_s3

    async def noting(files, method, *arguments, **options):
        calls.append((method, len(options.get("Body", b""))))
        return await call(files, method, *arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", noting)
    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", sync_wrapper(noting))
    return calls


def test_a_small_file_is_one_put_and_a_large_ones_parts_are_sized_by_it_and_go_in_parallel(
    output, requests, monkeypatch
):
    storage, data, abreast = open_storage(output), os.urandom(54 * 2**20), threading.Barrier(3, timeout=120)
    storage.write("small", [b"a", b"b"])
    assert requests == [("put_object", 2)]
    call = s3fs.S3FileSystem.call_s3

    def with_the_other_parts(files, method, **options):
        if method == "upload_part":
            abreast.wait()
        return call(files, method, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", with_the_other_parts)
    monkeypatch.setattr(multipart, "MOST_PARTS", 3)
    storage.write("large", [data], size=len(data))
    assert [size for method, size in requests if method == "upload_part"] == [18 * 2**20] * 3
    assert storage.read("large") == data


@pytest.mark.parametrize("is_known", [True, False])
@pytest.mark.parametrize("size", [157 * 2**30, 5 * 2**40])
def test_a_file_of_over_156_gib_fits_in_the_parts_that_s3_allows(size, is_known):
    parts = [multipart.part_bytes(number, size if is_known else None) for number in range(10_000)]
    assert (sum(parts) >= size, min(parts) >= 5 * 2**20, max(parts) <= 5 * 2**30) == (True, True, True)


def test_the_parts_of_an_upload_that_was_killed_are_removed_at_the_next_start(link):
    files, prefix = s3fs.S3FileSystem(skip_instance_cache=True), uuid.uuid4().hex
    for name in ("model.safetensors", "another run/model.safetensors"):
        files.call_s3("create_multipart_upload", Bucket="runs", Key=f"{prefix}/{name}")
    fit(output=f"s3://runs/{prefix}")
    left = files.call_s3("list_multipart_uploads", Bucket="runs", Prefix=prefix)["Uploads"]
    assert [each["Key"] for each in left] == [f"{prefix}/another run/model.safetensors"]


def test_a_truncated_object_is_passed_over(output, caplog):
    fit(Noisy, output=output, checkpoint={"trigger": "2 iterations"}, extensions=[sigterm_at(4)])
    storage, folder = open_storage(output), "checkpoints/iteration-000000004"
    storage.write(f"{folder}/{storage.names_in(folder)[-1]}", [b"x"])
    assert (len(fit(Noisy, output=output).task.seen), "is truncated" in caplog.text) == (4, True)


def test_training_outlives_an_outage_with_a_warning(output, link, caplog):
    def come_back(trainer):
        until(lambda: "could not be saved" in caplog.text)
        link.is_down = False

    outage = [kt.make_extension(at(2))(lambda _: setattr(link, "is_down", True)), kt.make_extension(at(4))(come_back)]
    fit(Noisy, output=output, checkpoint={"trigger": "3 iterations"}, extensions=outage)
    assert_same(load(read(output, "model.safetensors")), weights_of(fit(Noisy)))
    assert len(read(output, "log.jsonl").splitlines()) == 6


def test_an_outage_at_the_start_is_not_taken_for_an_empty_output_or_for_a_bad_setting(output, link, monkeypatch):
    monkeypatch.setattr(waiting, "SECONDS_OUTSIDE_A_JOB", 0.1)
    fit(Noisy, output=output, extensions=[sigterm_at(2)])
    link.is_down = True
    with pytest.raises(OSError, match="s3://runs"):
        fit(Noisy, output=output)
    link.is_down = False
    assert len(fit(Noisy, output=output).task.seen) == 4


def test_wrong_credentials_are_a_bad_setting_and_are_not_shown(output, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(kt.MisconfigurationException, match=r"cannot write to s3://.*credentials") as refusal:
        fit(output=output)
    assert "wrong-secret" not in str(refusal.value)


def test_a_second_writer_to_a_prefix_is_refused(output):
    def second(trainer):
        with pytest.raises(kt.MisconfigurationException, match=f"in use by process {os.getpid()}"):
            fit(output=output)

    assert fit(output=output, extensions=[kt.make_extension(at(1))(second)]).state == "FINISHED"


def test_the_log_lines_that_only_rank_0_had_are_handed_on_by_a_survivor(link, tmp_path):
    output, here = f"s3://runs/{uuid.uuid4().hex}", "tests.support.faults"
    credentials = [{"name": name, "value": value} for name, value in os.environ.items() if name.startswith("AWS_")]
    job = job_file(
        tmp_path,
        task=f"{here}:Fragile",
        extensions=[{"type": f"{here}:Witness"}],
        env=[{"name": "PLAN", "value": "kill 0 forward 4,kill 0 forward 9"}, *credentials],
        checkpoint={"trigger": "5 iterations"},
        **{"replicas": 2, "batchSize": 8, "epochs": 3, "output": output},
    )
    done = kubetrain("run", job, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("Rescued iteration")) == (0, 2), done.stderr
    lines = open_storage(output).read("log.jsonl").splitlines()
    assert [json.loads(line)["iteration"] for line in lines] == list(range(1, 13))


def test_predictions_are_written_to_a_bucket_and_a_second_call_is_refused(output, tmp_path):
    kt.Trainer(Scores).predict(points(5), to=output)
    with pytest.raises(kt.MisconfigurationException, match="the predictions of an earlier call"):
        kt.Trainer(Scores).predict(points(5), to=output)
    for name in open_storage(output).names_in(""):
        (tmp_path / name).write_bytes(read(output, name))
    check_files(tmp_path, 5)

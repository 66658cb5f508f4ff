import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest

from kubetrain.api.codec import decode, encode
from kubetrain.api.construct import check_arguments
from kubetrain.api.errors import FieldError
from kubetrain.api.faults import fault_from
from kubetrain.api.heartbeat import Fault, Heartbeat, Progress
from kubetrain.api.location import claim_of, resolve
from kubetrain.api.processes import usable_cpus
from kubetrain.api.spec import Spec

TASK = {"task": "my:Task", "epochs": 1}


@dataclass
class Inner:
    n_heads: int = 1


@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        (float, "1e-3", 0.001),
        (float, 1, 1.0),
        (int, "12", 12),
        (int, 1e3, 1000),
        (int, str(2**60 + 1), 2**60 + 1),
        (bool, "False", False),
        (int | str, "5", "5"),
        (float | None, None, None),
        (tuple[float, float], [1, "2e0"], (1.0, 2.0)),
        (list[int], ["1", 2], [1, 2]),
        (Literal["relu", "gelu"], "GELU", "gelu"),
        (Path, "a/b", Path("a/b")),
        (Inner, {"n_heads": "4"}, Inner(4)),
    ],
)
def test_a_value_becomes_its_annotated_type(kind, given, expected):
    found = decode(kind, given)
    assert (found, type(found)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("kind", "given"), [(int, 1.5), (int, True), (float, "fast"), (float, "nan"), (bool, 1), (str, 3), (list[int], 3)]
)
def test_a_value_of_another_type_is_refused(kind, given):
    with pytest.raises(FieldError, match="expected"):
        decode(kind, given)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({}, "exactly one of task"),
        ({"script": "train.py", "command": ["true"]}, "exactly one of task"),
        ({"command": ["true"], "args": ["-x"]}, "args are the arguments of a script"),
        ({"script": "train.py", "source": {}}, "exactly one of configMap, git and archive"),
        ({"script": "train.py", "source": {"git": {"url": "https://me:pw@example.com/a"}}}, "in a Secret"),
        ({"script": "train.py", "source": {"git": {"url": "git@example.com:a", "ref": "--all"}}}, "write a branch"),
        ({"task": "my:Task"}, "write epochs, iterations or both"),
        (TASK | {"task": "my.Task"}, r"spec\.task: .*write module:Class"),
        (TASK | {"batchsize": 4}, 'spec.batchsize: no such field. Did you mean "batchSize"'),
        (TASK | {"batch_size": 4}, 'Did you mean "batchSize"'),
        (TASK | {"replicas": 0}, "spec.replicas: expected 1 or more, got 0"),
        (TASK | {"validation": {"trigger": "often"}}, "spec.validation.trigger: .*100 iterations"),
        (TASK | {"extensions": [{"name": "x"}]}, r"spec.extensions\[0\]: the field type is missing"),
        (TASK | {"output": "pvc://runs/../etc"}, "no .. in the folder"),
        (TASK | {"output": "pvc:/runs"}, "write pvc://CLAIM/FOLDER"),
        (TASK | {"output": "http://host/x"}, "write pvc://CLAIM/FOLDER"),
        ({"command": ["true"], "epochs": 3}, "epochs applies to a task"),
    ],
)
def test_a_bad_spec_is_refused_with_the_field_and_the_way_out(spec, message):
    with pytest.raises(FieldError, match=message):
        decode(Spec, spec, ("spec",))


def test_a_spec_survives_json_with_its_params_untouched():
    params = {"snake_case": None, "empty": [], "text": "$(HOME) 1e-3"}
    spec = decode(Spec, TASK | {"params": params, "extensions": [{"type": "a:B"}]}, ("spec",))
    assert decode(Spec, json.loads(json.dumps(encode(spec)))) == spec
    assert spec.params == params


class Thing:
    def __init__(self, size: "int", learning_rate=0.1, name: str = "x"):
        pass


def test_arguments_follow_the_annotations():
    assert check_arguments(Thing, {"size": "3", "learningRate": "1e-3"}, ()) == {"size": 3, "learning_rate": 0.001}
    with pytest.raises(FieldError, match=r'params\.sise: Thing has no such parameter\. Did you mean "size"'):
        check_arguments(Thing, {"sise": 3}, ("params",))
    with pytest.raises(FieldError, match="needs the parameter size"):
        check_arguments(Thing, {}, ("params",))


def test_a_claim_is_a_folder_under_the_mount_root():
    assert (claim_of("pvc://runs/a/b"), claim_of("s3://runs/a")) == ("runs", None)
    assert (resolve("pvc://runs/x"), resolve("pvc://runs/x", "/mnt")) == ("runs/x", "/mnt/runs/x")


@pytest.mark.parametrize(
    "data",
    [b"", b"[]", b"\xff", b"[" * 20_000, b" " * 10**6, b'{"state": "DONE"}', b'{"progress": {"iteration": -1}}'],
    ids=range(7),
)
def test_what_is_no_heartbeat_reads_as_none(data):
    assert Heartbeat.parse(data) is None


def test_a_heartbeat_keeps_only_numbers_and_passes_over_newer_fields():
    beat = Heartbeat.parse('{"new": 1, "metrics": {"loss": "1e-05", "bad": "<b>", "odd": "nan"}}')
    assert beat.metrics == {"loss": "1e-05", "odd": "nan"}


def test_a_last_word_fits_the_kubelets_limit_and_keeps_what_matters():
    beat = Heartbeat(
        progress=Progress(iteration=7),
        metrics={"loss": "1"} | {f"{number:é>60}": "2" for number in range(63)},
        warnings=["w" * 400] * 8,
        fault=Fault(reason="WorkerError", message="ValueError: why\n" + "é" * 1900),
    )
    data = beat.to_bytes(4096)
    short = Heartbeat.parse(data)
    assert len(data) <= 4096
    assert (short.progress.iteration, short.metrics["loss"], short.fault.message[:15]) == (7, "1", "ValueError: why")


def test_a_fault_leads_with_its_cause_however_long_the_rest():
    try:
        raise ValueError("because " + "x" * 10**6)
    except ValueError as error:
        fault = fault_from(error, 3)
    assert Heartbeat.parse(Heartbeat(fault=fault).to_bytes()).fault == fault
    assert fault.message.startswith("ValueError: because")
    assert "test_codec.py" in fault.message


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "200000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, 96),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 96),
    ],
)
def test_threads_follow_the_cpu_limit_on_a_96_core_node(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(96))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cpus(tmp_path) == expected

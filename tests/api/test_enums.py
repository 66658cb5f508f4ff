import copy
import json
import subprocess
import sys

import pytest

import kubetrain as kt


def values(enum):
    return {member.name: member.value for member in enum}


def test_members_and_their_values():
    assert values(kt.TrainerState) == {name: name for name in ("INITIALIZING", "RUNNING", "FINISHED", "INTERRUPTED")}
    assert values(kt.AMPType) == {"APEX": "apex", "NATIVE": "native"}
    assert values(kt.GradClipAlgorithmType) == {"VALUE": "value", "NORM": "norm"}
    assert values(kt.DeviceType) == {name: name for name in ("CPU", "GPU", "IPU", "TPU")}
    assert values(kt.AutoRestartBatchKeys) == {"PL_SAMPLERS": "__pl_samplers"}
    names = "DP DDP DDP2 DDP_CPU DDP_SPAWN TPU_SPAWN DEEPSPEED HOROVOD DDP_SHARDED DDP_SHARDED_SPAWN DDP_FULLY_SHARDED"
    assert values(kt.DistributedType) == {name: name.lower() for name in names.split()}


class Other(kt.CaseInsensitiveEnum):
    GRAPHICS = "Gpu"


@pytest.mark.parametrize(
    ("other", "is_equal"),
    [("gpu", True), ("GPU", True), ("gPu", True), (Other.GRAPHICS, True), ("cpu", False), (None, False), (3, False)],
)
def test_equality_ignores_case_in_both_directions(other, is_equal):
    gpu = kt.DeviceType.GPU
    assert [gpu == other, other == gpu, gpu != other, other != gpu] == [is_equal] * 2 + [not is_equal] * 2


def test_members_are_text_and_hash_as_their_lower_case_value():
    assert {"gpu": 1}[kt.DeviceType.GPU] == 1
    assert (f"{kt.DeviceType.GPU}", json.dumps(kt.AMPType.APEX)) == ("GPU", '"apex"')
    assert copy.deepcopy(kt.DeviceType.GPU) is kt.DeviceType.GPU


def test_from_str_finds_by_name_not_by_value():
    assert Other.from_str("graphics") is Other.GRAPHICS
    assert kt.DistributedType.from_str("Ddp_Spawn") is kt.DistributedType.DDP_SPAWN
    assert Other.from_str("gpu") is None


def test_interactive_types_are_dp_and_the_spawns():
    expected = {"dp", "ddp_spawn", "ddp_sharded_spawn", "tpu_spawn"}
    assert set(kt.DistributedType.interactive_compatible_types()) == expected
    assert {each for each in kt.DistributedType if each.is_interactive_compatible()} == expected


def test_every_public_name_imports():
    assert [name for name in kt.__all__ if getattr(kt, name, None) is None] == []


def test_the_contract_the_agent_and_the_command_line_start_without_torch():
    program = (
        "import sys, pkgutil, importlib, kubetrain.api as api\n"
        "for each in pkgutil.walk_packages(api.__path__, 'kubetrain.api.'): importlib.import_module(each.name)\n"
        "import kubetrain.agent.agent, kubetrain.cli.run\n"
        "from kubetrain import report, TrainerState\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)

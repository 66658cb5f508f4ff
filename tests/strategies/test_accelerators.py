"""What holds for TPUs, IPUs and MIG slices with none of them at hand. tests/backends has the rest."""

import importlib.util
import os
import sys

import pytest

import kubetrain as kt
from kubetrain.conformance.ranks import on_ranks
from kubetrain.distributed.world import World
from tests.support.tasks import fit


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"accelerator": "ipu"}, "a task on an IPU needs a strategy registered by your image"),
        ({"accelerator": "IPU", "strategy": "horovod"}, "a task on an IPU needs a strategy registered by your image"),
        ({"accelerator": "tpu", "strategy": "ddp"}, "ddp would leave the TPU idle. Write tpu_spawn"),
        ({"accelerator": "npu"}, "write cpu, gpu, tpu or ipu"),
    ],
)
def test_a_strategy_that_would_leave_the_accelerator_idle_is_refused(settings, words):
    with pytest.raises(kt.MisconfigurationException, match=words):
        fit(**settings)


def test_a_task_on_an_ipu_trains_with_a_strategy_of_the_users(registry):
    registry.register("theirs", type("Theirs", (kt.Strategy,), {}))
    trainer = fit(accelerator="ipu", strategy="theirs")
    assert (trainer.state, trainer.strategy.accelerator) == ("FINISHED", "ipu")


@pytest.mark.parametrize(
    ("module", "settings", "words"),
    [
        ("horovod", {"strategy": "horovod"}, "HOROVOD_WITH_GLOO=1 pip install --no-build-isolation horovod"),
        ("torch_xla", {"strategy": "xla"}, r"pip install 'torch_xla\[tpu\]"),
        ("torch_xla", {"accelerator": "tpu"}, "tpu_spawn needs a package that is not installed"),
    ],
)
def test_a_missing_back_end_says_how_to_install_it(module, settings, words):
    if importlib.util.find_spec(module):
        pytest.skip(f"{module} is installed")
    with pytest.raises(kt.MisconfigurationException, match=words):
        fit(**settings)


def test_a_horovod_that_does_not_load_says_how_to_build_it(tmp_path, monkeypatch):
    (tmp_path / "horovod").mkdir()
    (tmp_path / "horovod/torch.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        with pytest.raises(kt.MisconfigurationException, match=r"undefined symbol.*Build it again"):
            fit(strategy="horovod")
    finally:
        sys.modules.pop("horovod", None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("listed", "expected"),
    [("MIG-a,MIG-b", [("MIG-a", 0), ("MIG-b", 0)]), ("GPU-a,GPU-b", [(None, 0), (None, 1)])],
)
def test_each_worker_sees_only_its_own_mig_slice(listed, expected):
    def place():
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ["NVIDIA_VISIBLE_DEVICES"] = listed
        indices = {World.of_this_process("cuda", 1).device.index for _ in range(2)}
        return os.environ.get("CUDA_VISIBLE_DEVICES"), *indices

    assert on_ranks(place, 1, 2) == expected

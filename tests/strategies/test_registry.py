import importlib.util
import os
import subprocess
import sys

import pytest
import torch

import kubetrain as kt
from tests.support.tasks import Line, fit


class Mine(kt.Strategy):
    def __init__(self, level: int = 0, label: str = ""):
        self.level, self.label = level, label


def test_register_works_as_a_call_and_as_a_decorator(registry):
    registry.register("mine", Mine, "My own", level=2)

    @registry.register("bare", description="No strategy at all", size=3)
    class Bare:
        distributed_backend = "smoke"

        def __init__(self, size):
            self.size = size

    assert registry["mine"] == {
        "strategy": Mine,
        "description": "My own",
        "init_params": {"level": 2},
        "distributed_backend": None,
    }
    assert (registry["bare"]["distributed_backend"], registry.get("bare").size) == ("smoke", 3)
    assert isinstance(registry.get("bare"), Bare)
    assert registry.get("mine") is not registry.get("mine")


def test_a_taken_name_needs_override_and_a_name_must_be_text(registry):
    with pytest.raises(kt.MisconfigurationException, match="override=True"):
        registry.register("ddp", Mine)
    with pytest.raises(TypeError):
        registry.register(None, Mine)
    registry.register("ddp", Mine, override=True)
    assert isinstance(registry.get("ddp"), Mine)


def test_get_remove_and_the_listings(registry):
    registry.clear()
    for name in ("b", "a", "c"):
        registry.register(name, Mine)
    registry.remove("c")
    assert (registry.available_strategies(), registry.get("c", 0)) == (["b", "a"], 0)
    assert str(registry).endswith("b, a")
    with pytest.raises(KeyError, match="a, b"):
        registry.get("c")


MODULE = """
import kubetrain as kt
from kubetrain import DDPStrategy

class Parent(DDPStrategy):
    @classmethod
    def register_strategies(cls, registry):
        registry.register("From_Module", cls, "Theirs")

class Child(Parent):
    pass
"""


def test_a_modules_strategies_register_themselves_once(registry, tmp_path):
    (tmp_path / "their_strategies.py").write_text(MODULE)
    for _ in range(2):
        kt.call_register_strategies(tmp_path, "their_strategies")
    module = sys.modules.pop("their_strategies")
    assert (registry["From_Module"]["strategy"], str(tmp_path) in sys.path) == (module.Parent, False)
    overrides = [
        kt.is_register_strategies_overridden(each) for each in (module.Parent, module.Child, kt.Strategy, Mine)
    ]
    assert overrides == [True, False, False, False]


def test_a_users_strategy_trains_under_its_name_in_any_case_with_checked_options(registry):
    registry.register("Mine", Mine, level=2, label="preset")
    trainer = fit(strategy="MINE", strategy_options={"level": "5"})
    assert (trainer.strategy.level, trainer.strategy.label, trainer.state) == (5, "preset", "FINISHED")


def test_every_built_in_has_a_description_and_names_its_back_end(registry):
    assert all(entry["description"] for entry in registry.values())
    offered = set(kt.DistributedType) & set(registry)
    assert offered == set(kt.DistributedType)
    assert all(registry[name]["distributed_backend"] == name for name in offered)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy": "dpp"}, r'no strategy named "dpp"\. Did you mean "d+p"\? The known strategies are: auto, ddp, '),
        (
            {"strategy": "ddp", "strategy_options": {"cpuOffload": True}},
            "strategyOptions.cpuOffload: .*no such parameter",
        ),
        ({"strategy": "single_device", "strategy_options": {"a": 1}}, "It takes none"),
        ({"strategy": "single_device", "devices": 2}, "trains on one device, but there are 2"),
        ({"strategy": "ddp", "devices": 2}, "`kubetrain run` or torchrun.*ddp_spawn"),
        ({"strategy": "deepspeed", "precision": "fp16"}, "Set precision to bf16 or fp32"),
        ({"strategy": "deepspeed", "strategy_options": {"stage": 4}}, "one of 1, 2, 3"),
        ({"strategy": "ddp_cpu", "accelerator": "gpu"}, "Write ddp, or set accelerator to cpu"),
        ({"strategy": "dp", "devices": 4, "micro_batch_size": 4}, "2 micro-batch.*too few for 4"),
    ],
)
def test_what_cannot_work_is_refused_before_training(settings, message):
    if settings["strategy"] == "deepspeed" and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    with pytest.raises(kt.MisconfigurationException, match=message):
        fit(**settings)


def test_a_job_that_asks_for_more_gpus_than_there_are_never_trains_on_the_cpu():
    with pytest.raises(kt.MisconfigurationException, match=r"GPU\(s\) here, but torch finds"):
        kt.Trainer(Line, accelerator="GPU", devices=torch.cuda.device_count() + 1)


def test_a_missing_library_is_named_with_how_to_install_it(registry):
    registry.register("needy", type("Needy", (Mine,), {"requires": ("no_such_library",)}))
    with pytest.raises(kt.MisconfigurationException, match="pip install no_such_library"):
        fit(strategy="needy")


@pytest.mark.slow
def test_another_package_adds_a_strategy_by_an_entry_point(tmp_path):
    (tmp_path / "theirs.py").write_text(MODULE)
    (info := tmp_path / "theirs-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: theirs\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[kubetrain.strategies]\ntheirs = theirs\nbroken = not_there\n")
    command = [sys.executable, "-m", "kubetrain", "strategies"]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True, check=True
    )
    rows = {line.split()[0]: line.split()[1:] for line in done.stdout.splitlines()}
    assert (rows["From_Module"], rows["deepspeed_stage_3"][:2]) == (["torch", "yes", "Theirs"], ["deepspeed", "yes"])
    assert "not_there did not load" in done.stderr

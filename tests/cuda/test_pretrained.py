"""A pretrained model on a device, on two ranks."""

import json
import os

import pytest
import torch

from kubetrain.state.checksums import checksum_of
from kubetrain.state.shards import own_shard
from tests.support.devices import on_two_ranks
from tests.support.language import SETTINGS, Tuned, by_plain_torch, save_model
from tests.support.tasks import assert_same, fit, sigterm_at, weights_of

pytest.importorskip("peft")


def on_the_host(trainer):
    return {name: each.cpu() for name, each in weights_of(trainer).items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int8])
def test_a_checksum_is_that_of_the_same_values_on_the_host(device, dtype):
    values = (50 * torch.randn(700, 300, generator=torch.Generator().manual_seed(0))).to(dtype)
    assert checksum_of(own_shard("", values.to(device))) == checksum_of(own_shard("", values))


@pytest.mark.slow
def test_a_mesh_is_plain_torch_and_in_bf16_as_close_to_it_as_one_device_is(accelerator, tmp_path):
    folder = save_model(tmp_path, "mixtral", num_experts_per_tok=4)  # No choice of an expert hangs on rounding.
    expected, axes = by_plain_torch(folder)[0], ("tensor", "context", "expert")

    def tune(**settings):
        return on_the_host(fit(Tuned, params={"folder": folder}, accelerator=accelerator, **SETTINGS | settings))

    def train():
        return tune(strategy="ddp", precision="bf16"), [
            [tune(strategy="mesh", strategy_options={axis: 2}, precision=each) for each in ("fp32", "bf16")]
            for axis in axes
        ]

    def distance(weights):
        return torch.cat([(weights[name] - each).flatten() for name, each in expected.items()]).norm()

    replicated, found = on_two_ranks(train)[0]
    for axis, (in_fp32, in_bf16) in zip(axes, found, strict=True):
        assert_same(in_fp32, expected, 1e-5)
        assert distance(in_bf16) < 2 * distance(replicated), axis


@pytest.mark.slow
def test_lora_on_a_base_in_bf16_resumes_exactly_and_on_the_cpu_and_exports(accelerator, tmp_path):
    import peft
    import transformers

    from kubetrain.huggingface import FineTune

    folder, data = save_model(tmp_path / "base", dtype=torch.bfloat16), tmp_path / "rows.jsonl"
    data.write_text(
        "".join(json.dumps({"prompt": f"{each}+1", "completion": f"={each + 1}"}) + "\n" for each in range(99))
    )
    params = {"model": folder, "data": str(data), "lora": 4, "length": 32, "dtype": "bfloat16", "samples": 1}
    settings = {"params": params | {"lr": 0.01}, "batch_size": 4, "micro_batch_size": 1, "precision": "bf16"}

    def leg(*extensions, **output):
        sharded = {"strategy": "fsdp", "strategy_options": {"activationCheckpointing": True}}
        return fit(FineTune, accelerator=accelerator, extensions=extensions, **settings | sharded | output)

    def train():
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        for name in ("resumed", "moved"):
            leg(sigterm_at(3), output=tmp_path / name)
        resumed = leg(output=tmp_path / "resumed")
        return on_the_host(resumed), on_the_host(leg()), resumed.progress.latest

    resumed, unbroken, latest = on_two_ranks(train)[0]
    assert_same(resumed, unbroken)
    assert latest["tokens_per_second"] > 0
    assert 0 < latest["mfu"] < 1 if accelerator == "gpu" else "mfu" not in latest
    moved = fit(FineTune, output=tmp_path / "moved", **settings)
    assert moved.progress.latest["val_loss"] == pytest.approx(latest["val_loss"], rel=0.02)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    exported = peft.PeftModel.from_pretrained(base, tmp_path / "resumed/export").state_dict()
    assert_same({f"model.{name}": each for name, each in exported.items()}, resumed)

"""What a run exports by itself, and `kubetrain export`. The oracle is what Transformers and PEFT then load."""

import json
import os
from pathlib import Path

import peft
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import kubetrain as kt
from kubetrain.cli.main import main
from kubetrain.conformance.ranks import on_ranks
from kubetrain.state import lazy, tensor_files
from tests.checkpoints.test_s3 import link, output, server_port  # noqa: F401 (fixtures)
from tests.support.language import SETTINGS, Tuned, logits_of
from tests.support.tasks import Line, assert_same, fit, weights_of


def tune(folder, lora=0, task=Tuned, **settings):
    return fit(task, params={"folder": folder, "lora": lora}, **SETTINGS | settings)


def export(run, to, *options):
    assert main(["export", str(run), "--to", str(to), *options]) == 0
    return to


def keys_in(folder):
    return {key for file in folder.glob("*.safetensors") for key in safe_open(file, "pt").keys()}  # noqa: SIM118


def with_adapter(folder, adapter):
    return peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), adapter)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_a_model_is_exported_under_the_names_that_it_came_with_and_with_the_tasks_tokenizer(tiny, tmp_path, kind):
    class WithTokenizer(Tuned):
        def __init__(self, folder, lora):
            super().__init__(folder, lora)
            self.tokenizer = AutoTokenizer.from_pretrained(folder)

    trainer = tune(folder := tiny(kind, dtype=torch.bfloat16), task=WithTokenizer, output=tmp_path / "run")
    for exported in (tmp_path / "run/export", export(tmp_path / "run", tmp_path / "again", "--iteration=4")):
        assert_same(logits_of(AutoModelForCausalLM.from_pretrained(exported)), logits_of(trainer.task.model))
        assert keys_in(exported) == keys_in(Path(folder))
        assert AutoTokenizer.from_pretrained(exported).chat_template == trainer.task.tokenizer.chat_template
    halved = AutoModelForCausalLM.from_pretrained(export(tmp_path / "run", tmp_path / "half", "--dtype=bfloat16"))
    assert_same(halved.state_dict(), trainer.task.model.bfloat16().state_dict())


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_an_adapter_is_exported_by_itself_or_merged(tiny, tmp_path, kind):
    trainer = tune(tiny(kind), 4, output=tmp_path / "run")
    expected = logits_of(trainer.task.model)
    assert not torch.allclose(expected, logits_of(AutoModelForCausalLM.from_pretrained(tiny(kind))), atol=1e-3)
    for adapter in (tmp_path / "run/export", export(tmp_path / "run", tmp_path / "again")):
        assert_same(logits_of(with_adapter(tiny(kind), adapter)), expected)
    merged = AutoModelForCausalLM.from_pretrained(export(tmp_path / "run", tmp_path / "merged", "--merge"))
    assert_same(logits_of(merged), expected, 1e-5)


def lora_task(change=lambda model: None, **options):
    class Adapted(Tuned):
        def __init__(self, folder, lora):
            super().__init__(folder)
            change(self.model)
            self.model = peft.get_peft_model(self.model, peft.LoraConfig(r=lora, **options))

    return Adapted


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_a_head_that_peft_trains_apart_from_its_tie_is_exported_untied(tiny, tmp_path):
    trainer = tune(tiny(), 4, lora_task(modules_to_save=["lm_head", "norm"]), output=tmp_path / "run")
    assert_same(logits_of(with_adapter(tiny(), tmp_path / "run/export")), expected := logits_of(trainer.task.model))
    merged = AutoModelForCausalLM.from_pretrained(export(tmp_path / "run", tmp_path / "merged", "--merge"))
    assert_same(logits_of(merged), expected, 1e-5)


def test_an_adapter_on_a_base_that_was_changed_is_exported_only_merged(tiny, tmp_path, capsys):
    trainer = tune(tiny(), 4, lora_task(lambda model: model.resize_token_embeddings(100)), output=tmp_path / "run")
    assert main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "adapter")]) == 2
    assert "embed_tokens.weight is neither pretrained nor in the adapter. Add --merge" in capsys.readouterr().err
    merged = AutoModelForCausalLM.from_pretrained(export(tmp_path / "run", tmp_path / "merged", "--merge"))
    assert_same(logits_of(merged), logits_of(trainer.task.model), 1e-5)


def test_dora_is_exported_and_its_merge_is_refused(tiny, tmp_path, capsys):
    trainer = tune(tiny(), 4, lora_task(use_dora=True), output=tmp_path / "run")
    assert_same(logits_of(with_adapter(tiny(), tmp_path / "run/export")), logits_of(trainer.task.model))
    assert main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "merged"), "--merge"]) == 2
    assert "Only plain LoRA" in capsys.readouterr().err


def test_any_task_is_exported_at_its_end_at_a_checkpoint_or_at_its_best(tmp_path, capsys):
    seen = {}

    def note(trainer):
        seen[trainer.iteration] = weights_of(trainer)
        trainer.observation["score"] = abs(trainer.iteration - 3)

    extensions = [kt.make_extension(priority=kt.PRIORITY_WRITER)(note), kt.KeepBest("score")]
    fit(Line, output=tmp_path / "run", extensions=extensions, checkpoint={"trigger": "2 iterations"})
    for iteration, options in ((6, ()), (4, ["--iteration=4"]), (3, ["--best"])):
        assert_same(
            load_file(export(tmp_path / "run", tmp_path / str(iteration), *options) / "model.safetensors"),
            seen[iteration],
        )
    assert main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "3")]) == 2
    assert "is not empty" in capsys.readouterr().err


@pytest.mark.slow
def test_the_ranks_each_write_files_of_a_large_model_to_a_bucket(tiny, tmp_path, output):  # noqa: F811
    folder, variables = tiny("mixtral"), dict(os.environ)

    def train():
        os.environ.update({name: each for name, each in variables.items() if name.startswith("AWS_")})
        tensor_files.MOST_FILE_BYTES, lazy.slabs.__defaults__ = 30_000, (500, 0)
        written, write = [], tensor_files.PlannedFile.write
        tensor_files.PlannedFile.write = lambda self, *args: written.append(self.name) or write(self, *args)
        return weights_of(tune(folder, strategy="fsdp", output=output, extensions=[kt.KeepBest("loss")])), written

    (weights, _), *others = on_ranks(train, 3)
    assert all(any(name.startswith("export/") for name in written) for _, written in others)
    assert main(["download", output, "--to", str(tmp_path)]) == 0
    assert_same(
        {
            f"model.{name}": each
            for name, each in AutoModelForCausalLM.from_pretrained(tmp_path / "export").state_dict().items()
        },
        weights,
    )
    listed = json.loads((tmp_path / "best.safetensors.index.json").read_text())["weight_map"].values()
    assert {*listed} == {each.name for each in tmp_path.glob("best-*")}
    again = kt.Trainer(Tuned, params={"folder": tiny("mixtral", seed=1)}, init_from=output, batch_size=6)
    again.validate()
    assert_same(weights_of(again), weights)

"""What a run exports by itself, and `kubetrain export`. The oracle is what Transformers and PEFT then load."""

import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import kubetrain as kt
from kubetrain.cli.main import main
from kubetrain.conformance.ranks import on_ranks
from kubetrain.state import lazy, tensor_files
from tests.checkpoints.test_s3 import link, output, server_port  # noqa: F401 (fixtures)
from tests.support.language import SETTINGS, Tuned, logits_of
from tests.support.tasks import Line, assert_same, at, fit, sigterm_at, weights_of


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


@pytest.mark.parametrize("lora", [0, 2])
def test_load_gives_the_tuned_task_also_where_the_output_only_names_its_base(tiny, tmp_path, lora):
    trainer = tune(tiny(), lora, output=tmp_path)
    assert torch.equal(logits_of(kt.load(tmp_path).model), logits_of(trainer.task.model))


def lora_task(change=lambda model: None, **options):
    class Adapted(Tuned):
        def __init__(self, folder, lora):
            super().__init__(folder)
            change(self.model)
            self.model = peft.get_peft_model(self.model, peft.LoraConfig(r=lora, **options))

    return Adapted


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize("stored_as", ["model.embed_tokens.weight", "lm_head.weight"])
def test_a_head_that_peft_trains_apart_from_its_tie_is_exported_untied(tiny, tmp_path, stored_as):
    weights = {key: each for file in Path(tiny()).glob("*.safetensors") for key, each in load_file(file).items()}
    weights[stored_as] = weights.pop("model.embed_tokens.weight")
    base = shutil.copytree(tiny(), tmp_path / "base", ignore=shutil.ignore_patterns("model*"))
    save_file(weights, base / "model.safetensors")
    trainer = tune(str(base), 4, lora_task(modules_to_save=["lm_head", "norm"]), output=tmp_path / "run")
    assert_same(logits_of(with_adapter(base, tmp_path / "run/export")), expected := logits_of(trainer.task.model))
    merged = AutoModelForCausalLM.from_pretrained(export(tmp_path / "run", tmp_path / "merged", "--merge"))
    assert_same(logits_of(merged), expected, 1e-5)


def drop_a_layer(model):
    del model.model.layers[0]
    model.config.num_hidden_layers, model.model.layers[0].self_attn.layer_idx = 1, 0


@pytest.mark.parametrize("change", [lambda model: model.resize_token_embeddings(100), drop_a_layer])
def test_an_adapter_on_a_base_that_was_changed_is_exported_only_merged(tiny, tmp_path, capsys, change):
    trainer = tune(tiny(), 4, lora_task(change), output=tmp_path / "run")
    assert main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "adapter")]) == 2
    assert "weight is not as it was pretrained, and not in the adapter. Add --merge" in capsys.readouterr().err
    merged = AutoModelForCausalLM.from_pretrained(export(tmp_path / "run", tmp_path / "merged", "--merge"))
    assert_same(logits_of(merged), logits_of(trainer.task.model), 1e-5)


def test_a_base_that_has_moved_is_found_by_a_resume_or_named_for_a_merge(tiny, tmp_path, capsys):
    first, run = shutil.copytree(tiny(), tmp_path / "first"), tmp_path / "run"
    tune(str(first), 4, output=run, extensions=[sigterm_at(2)])
    second = first.rename(tmp_path / "second")
    assert main(["export", str(run), "--to", str(tmp_path / "none"), "--merge"]) == 2
    assert "first has no weights here. Name their folder with --base" in capsys.readouterr().err
    export(run, tmp_path / "early", "--merge", f"--base={second}")
    trainer = tune(str(second), 4, output=run, resume="allowChanges")
    merged = AutoModelForCausalLM.from_pretrained(export(run, tmp_path / "merged", "--merge"))
    assert_same(logits_of(merged), logits_of(trainer.task.model), 1e-5)


@pytest.mark.parametrize("trains_at_first", [False, True])
def test_a_model_that_is_thawed_or_frozen_in_mid_run_is_exported(tiny, tmp_path, trains_at_first):
    class Staged(Tuned):
        def __init__(self, folder, lora):
            super().__init__(folder)
            self.model.requires_grad_(trains_at_first)
            self.scale = torch.nn.Parameter(torch.ones(()))

        def compute_loss(self, batch):
            return super().compute_loss(batch) * self.scale

        def make_optimizer(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    switch = kt.make_extension(at(2))(lambda trainer: trainer.task.model.requires_grad_(not trains_at_first))
    trainer = tune(tiny(), task=Staged, output=tmp_path, extensions=[switch])
    assert_same(logits_of(AutoModelForCausalLM.from_pretrained(tmp_path / "export")), logits_of(trainer.task.model))


def test_a_second_export_that_is_cut_off_does_not_load_as_a_mix_of_both(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "MOST_FILE_BYTES", 30_000)
    tune(tiny(), output=tmp_path)
    write = tensor_files.PlannedFile.write

    def fail_at_the_second(self, *args):
        if self.name.startswith("export/model-00002"):
            raise SystemError
        write(self, *args)

    monkeypatch.setattr(tensor_files.PlannedFile, "write", fail_at_the_second)
    with pytest.raises(SystemError):
        tune(tiny(), output=tmp_path, iterations=5)
    with pytest.raises(OSError, match="no file named"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "export")


def test_weights_that_are_replaced_while_they_are_read_are_not_mixed(tmp_path, monkeypatch, capsys):
    for seed in (0, 1):
        fit(Line, output=tmp_path / str(seed), seed=seed)
    read, replacements = tensor_files.FileTensor.read, [tmp_path / "1/model.safetensors"]

    def read_and_replace(self, box):
        values = read(self, box)
        while replacements:
            replacements.pop().replace(tmp_path / "0/model.safetensors")
        return values

    monkeypatch.setattr(tensor_files.FileTensor, "read", read_and_replace)
    assert main(["export", str(tmp_path / "0"), "--to", str(tmp_path / "mixed")]) == 1
    assert ("was replaced while it was being read" in capsys.readouterr().err, keys_in(tmp_path / "mixed")) == (
        True,
        set(),
    )


def test_the_export_of_a_checkpoint_leaves_a_model_of_that_name_in_several_files_alone(tiny, tmp_path):
    fit(Line, output=tmp_path / "run")
    before = {*shutil.copytree(tiny(), tmp_path / "base").iterdir()}
    assert main(["checkpoints", str(tmp_path / "run"), "--export", str(tmp_path / "base/model.safetensors")]) == 0
    assert before < {*(tmp_path / "base").iterdir()}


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

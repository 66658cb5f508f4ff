"""`pretrained`: what is read and when, and what a run that begins from it stores."""

import copy
import functools
import gzip
import hashlib
import http.server
import json
import shutil
import threading

import huggingface_hub as hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import kubetrain as kt
from kubetrain.conformance.ranks import on_ranks
from kubetrain.huggingface import pretrained
from kubetrain.state.deferred import allocate, settle_changed
from kubetrain.state.lazy import read_whole
from kubetrain.state.tensor_files import FileTensor
from tests.support.language import SETTINGS, Tuned, by_plain_torch, logits_of, save_model
from tests.support.rescues import rescued
from tests.support.tasks import assert_same, fit, sigterm_at, weights_of


def values_of(model):
    origins = settle_changed(model)
    allocate(model, torch.device("cpu"))
    for name, origin in origins.items():
        model.get_parameter(name).data.copy_(read_whole(origin))
    return dict(model.named_parameters()) | dict(model.named_buffers())


@pytest.fixture
def bytes_read(monkeypatch):
    counts, read = [], FileTensor.read
    monkeypatch.setattr(FileTensor, "read", lambda self, box: counts.append(box.numel) or read(self, box))
    return counts


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "mixtral"])
@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_it_reads_nothing_until_later_and_then_has_all_that_from_pretrained_has(tiny, bytes_read, kind, dtype):
    folder = tiny(kind, dtype=torch.bfloat16)
    ours, theirs = (
        pretrained(AutoModelForCausalLM, folder, dtype=dtype),
        AutoModelForCausalLM.from_pretrained(folder, dtype=dtype),
    )
    assert not bytes_read
    assert (type(ours), ours.training, ours.config.to_dict()) == (type(theirs), False, theirs.config.to_dict())
    assert ours.generation_config == theirs.generation_config
    assert_same(values_of(ours), values_of(theirs))
    assert_same(logits_of(ours), logits_of(theirs))


def _with_lora(**options):
    return lambda model: peft.get_peft_model(model, peft.LoraConfig(r=2, **options))


def _set_data(model):
    model.model.norm.weight.data = model.model.norm.weight.data * 2


def _write_through_data(model):
    model.model.embed_tokens.weight.data[3:5] = 0.5


CHANGES = {
    "lora": (_with_lora(), False),
    "lora that saves a module": (_with_lora(modules_to_save=["norm"]), False),
    "casts": (lambda model: model.bfloat16().float(), False),
    "a copy": (copy.deepcopy, False),
    "fewer layers": (lambda model: model.model.layers.__delitem__(1), False),
    "dora": (_with_lora(use_dora=True), True),
    "pissa": (_with_lora(init_lora_weights="pissa"), True),
    "more tokens": (lambda model: model.resize_token_embeddings(100) and None, True),
    "new data": (_set_data, True),
    "a write through data": (_write_through_data, True),
    "an init": (lambda model: torch.nn.init.normal_(model.model.norm.weight) is None or None, True),
    "a forward pass": (lambda model: logits_of(model) is None or None, True),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_constructor_can_do_to_it_what_it_can_do_to_a_loaded_model(tiny, bytes_read, name):
    (change, reads), models = CHANGES[name], []
    for model in (pretrained(AutoModelForCausalLM, tiny()), AutoModelForCausalLM.from_pretrained(tiny())):
        torch.manual_seed(0)
        models.append(change(model) or model)
    assert bool(bytes_read) == reads
    assert_same(*map(values_of, models))


def test_a_new_head_is_drawn_as_from_pretrained_draws_it(tiny):
    def loaded(load):
        torch.manual_seed(3)
        return values_of(load(AutoModelForSequenceClassification, tiny(), num_labels=3))

    ours = loaded(pretrained)
    assert ours["score.weight"].shape == (3, 32)
    assert_same(ours, loaded(lambda kind, *args, **options: kind.from_pretrained(*args, **options)))


def test_what_is_no_model_or_is_cut_short_is_named(tiny, tmp_path):
    with pytest.raises(kt.MisconfigurationException, match=r"holds no model: it has no config\.json"):
        pretrained(AutoModelForCausalLM, tmp_path)
    with pytest.raises(kt.MisconfigurationException, match="is no folder here"):
        pretrained(AutoModelForCausalLM, tmp_path / "nothing")
    file = sorted(shutil.copytree(tiny(), tmp_path / "cut").glob("*.safetensors"))[-1]
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(kt.MisconfigurationException, match=f"{file.name} is truncated"):
        pretrained(AutoModelForCausalLM, tmp_path / "cut")


def test_a_model_with_no_safetensors_is_loaded_whole_with_a_warning(tiny, tmp_path, caplog):
    model = AutoModelForCausalLM.from_pretrained(tiny())
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same(logits_of(pretrained(AutoModelForCausalLM, tmp_path)), logits_of(model))
    assert "Each rank loads all of" in caplog.text
    trainer = tune(tmp_path, output=tmp_path / "run")
    assert_same(logits_of(AutoModelForCausalLM.from_pretrained(tmp_path / "run/export")), logits_of(trainer.task.model))


def test_an_adapter_in_the_models_folder_is_loaded_as_from_pretrained_loads_it(tiny, tmp_path):
    adapted = _with_lora(init_lora_weights=False)(AutoModelForCausalLM.from_pretrained(tiny()))
    adapted.save_pretrained(folder := shutil.copytree(tiny(), tmp_path / "both"))
    assert_same(logits_of(pretrained(AutoModelForCausalLM, folder)), logits_of(adapted))


def test_the_language_model_of_one_that_also_sees_images_is_loaded(tiny, tmp_path):
    text = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 96, "head_dim": 32}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    ours, theirs = pretrained(AutoModelForCausalLM, tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(values_of(ours), values_of(theirs))


def test_a_bias_that_transformers_sets_again_when_it_ties_a_head_stays_pretrained(tmp_path):
    config = transformers.BertConfig(vocab_size=20, hidden_size=12, num_hidden_layers=1, intermediate_size=12)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path)
    model = pretrained(transformers.AutoModelForMaskedLM, tmp_path)
    assert settle_changed(model).keys() == dict(model.named_parameters()).keys()


def tune(folder, lora=0, task=Tuned, **settings):
    return fit(task, params={"folder": str(folder), "lora": lora}, **SETTINGS | settings)


def stored_names(output):
    index = max(output.glob("checkpoints/iteration-*/index-*"))
    return {key for each in json.loads(gzip.decompress(index.read_bytes()))["tensors"] for key in each["keys"]}


def test_a_lora_run_stores_no_pretrained_weight_and_resumes_exactly(tiny, tmp_path, bytes_read):
    unbroken = weights_of(tune(tiny(), 4))
    assert_same(unbroken, by_plain_torch(tiny(), 4)[0], 1e-6)
    tune(tiny(), 4, output=tmp_path, extensions=[sigterm_at(2)])
    assert_same(weights_of(tune(tiny(), 4, output=tmp_path)), unbroken)
    assert all("lora_" in each for each in (*stored_names(tmp_path), *load_file(tmp_path / "model.safetensors")))
    assert not list(tmp_path.glob("checkpoints/frozen-*"))
    again = kt.Trainer(Tuned, params={"folder": tiny(), "lora": 4}, init_from=tmp_path, seed=5, batch_size=6)
    bytes_read.clear()
    again.validate()
    assert sum(bytes_read) == sum(each.numel() for each in again.task.parameters())
    assert_same(weights_of(again), unbroken)


@pytest.mark.slow
def test_spawned_ranks_leave_the_caller_with_the_trained_model_and_a_base_that_is_still_pretrained(tiny, tmp_path):
    params, settings = {"folder": tiny(), "lora": 4}, SETTINGS | {"accelerator": "cpu", "devices": 2}
    trainer = kt.Trainer(Tuned, params=params, strategy="ddp_spawn", output=tmp_path, **settings)
    trainer.validate()
    trainer.fit()
    assert_same(logits_of(trainer.task.model), logits_of(tune(tiny(), 4).task.model), 1e-5)
    assert (tmp_path / "export/adapter_model.safetensors").exists()
    assert all("lora_" in each for each in stored_names(tmp_path))


def test_a_rescue_goes_on_exactly_with_a_base_that_is_still_pretrained(tiny, tmp_path):
    settings = SETTINGS | {"params": {"folder": tiny(), "lora": 4}, "output": tmp_path / "output"}
    assert_same(weights_of(rescued(Tuned, tmp_path / "rescue", 2, **settings)), weights_of(tune(tiny(), 4)))
    assert all("lora_" in each for each in stored_names(tmp_path / "output"))
    assert (tmp_path / "output/export/adapter_model.safetensors").exists()


def test_a_base_that_has_changed_is_refused_at_a_resume(tmp_path):
    folder, output = save_model(tmp_path / "base"), tmp_path / "output"
    tune(folder, 4, output=output, extensions=[sigterm_at(2)])
    save_model(folder, seed=1)
    with pytest.raises(kt.MisconfigurationException, match=r"has other values for model\..* than the run was trained"):
        tune(folder, 4, output=output)


def test_a_frozen_weight_that_the_run_changes_is_stored_after_all(tiny, tmp_path, caplog):
    def shrink(trainer):
        trainer.task.model.base_model.model.model.norm.weight.data.mul_(0.9)

    unbroken = weights_of(tune(tiny(), 4, extensions=[shrink]))
    tune(tiny(), 4, output=tmp_path, extensions=[shrink, sigterm_at(2)])
    assert_same(weights_of(tune(tiny(), 4, output=tmp_path, extensions=[shrink])), unbroken)
    assert "Nothing is exported: model.base_model.model.model.norm.weight is not as it was" in caplog.text
    assert not (tmp_path / "export/adapter_model.safetensors").exists()


def test_a_resume_takes_the_commit_that_the_run_began_with(tmp_path):
    """In the Hub's own cache, with no network."""
    repository = tmp_path / "hub/models--some--model"
    (repository / "refs").mkdir(parents=True)

    def publish(commit, seed):
        folder = save_model(repository / "snapshots" / commit, seed=seed)
        (repository / "refs/main").write_text(commit)
        return folder

    class FromHub(Tuned):
        def __init__(self, folder, lora):
            kt.Task.__init__(self)
            model = pretrained(AutoModelForCausalLM, folder, cache_dir=tmp_path / "hub", local_files_only=True)
            self.model, self.adam = (
                peft.get_peft_model(model, peft.LoraConfig(r=lora, target_modules="all-linear")),
                False,
            )

    first = publish("a" * 40, 0)
    tune("some/model", 4, FromHub, output=tmp_path / "output", extensions=[sigterm_at(2)])
    publish("b" * 40, 1)
    assert_same(weights_of(tune("some/model", 4, FromHub, output=tmp_path / "output")), weights_of(tune(first, 4)))
    config = json.loads((tmp_path / "output/export/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("some/model", "a" * 40)


@pytest.fixture
def mirror(tiny, monkeypatch):
    """It has some/model, and no header in which the Hub gives its reasons. `failures` are statuses by file."""
    folder, failures = tiny(), {}

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            name = self.path.rpartition("/")[2]
            if status := failures.get(name, 0 if self.path.startswith("/some/model/resolve/") else 404):
                return self.send_error(status)
            self.path = f"/{name}"
            return super().send_head()

        def end_headers(self):
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha1(self.path.encode()).hexdigest())
            super().end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(hub.constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield failures
        server.shutdown()


def test_a_mirror_of_the_hub_serves_it_and_an_error_is_not_taken_for_a_missing_file(tiny, tmp_path, mirror):
    def load(name):
        return pretrained(AutoModelForCausalLM, name, cache_dir=tmp_path)

    with pytest.raises(kt.MisconfigurationException, match=r"the Hub gives no such model at main.*404"):
        load("some/other")
    mirror["model.safetensors.index.json"] = 400
    with pytest.raises(OSError, match="Please check your connection"):
        load("some/model")
    mirror.clear()
    assert_same(values_of(load("some/model")), values_of(AutoModelForCausalLM.from_pretrained(tiny())))


def test_a_batch_of_input_ids_shows_tokens_a_second(tiny):
    class Counted(Tuned):
        def collate(self, samples):
            return dict(zip(("input_ids", "attention_mask"), torch.utils.data.default_collate(samples), strict=True))

        def loss_weight(self, batch):
            return super().loss_weight([*batch.values()])

        def compute_loss(self, batch):
            return super().compute_loss([*batch.values()])

    trainer = tune(tiny(), task=Counted)
    tokens = int(trainer.task.train_data()[:8][1].sum())
    seconds = trainer.elapsed - trainer.progress.before.elapsed
    assert (trainer.observation["batch_tokens"], trainer.observation["tokens_per_second"]) == pytest.approx(
        (tokens, tokens / seconds)
    )


@pytest.mark.slow
def test_each_of_three_ranks_reads_a_third_and_the_run_is_that_of_plain_torch(tiny, tmp_path):
    cases = {"full": (tiny("mixtral"), 0, {}), "lora": (tiny(), 4, {"metaInit": True})}

    def train():
        counts, read, found = [], FileTensor.read, {}
        FileTensor.read = lambda self, box: counts.append(box.numel) or read(self, box)
        for name, (folder, lora, options) in cases.items():
            settings = {"strategy": "fsdp", "strategy_options": options, "output": tmp_path / name}
            elements = []
            for extensions in ([sigterm_at(2)], []):
                counts.clear()
                trainer = tune(folder, lora, extensions=extensions, **settings)
                elements.append(sum(counts))
            found[name] = weights_of(trainer), elements
        return found

    by_rank = on_ranks(train, 3)
    for name, (folder, lora, _) in cases.items():
        assert_same(by_rank[0][name][0], by_plain_torch(folder, lora)[0], 1e-5)
        size = transformers.AutoModelForCausalLM.from_pretrained(folder).num_parameters()
        first, resumed = zip(*(each[name][1] for each in by_rank), strict=True)
        assert (sum(first), sum(resumed)) == (size, size if lora else 0)
        assert max(first) <= (0.36 if lora else 0.5) * size  # Four experts are cut as 2, 2 and 0.

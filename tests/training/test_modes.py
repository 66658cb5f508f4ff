"""Which modules train in which mode, and what an extension or a named set gets of evaluation."""

import pytest
import torch
from torch import nn

import kubetrain as kt
from kubetrain.conformance.ranks import on_ranks
from tests.support.tasks import Line, Noisy, assert_same, fit, log_of, points, sigterm_at, weights_of, with_methods


def pretrained():
    """Frozen and in evaluation mode."""
    blocks = [nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1), nn.Dropout()) for _ in range(2)]
    return nn.Sequential(*blocks).requires_grad_(False).eval()


def modes_of(model, kind):
    return [each.training for each in model.modules() if isinstance(each, kind)]


def test_a_partly_trained_pretrained_model_has_all_its_dropout_on_and_keeps_its_frozen_statistics():
    task = Line()
    task.tuned, task.adapted = pretrained(), nn.ModuleDict({"base": pretrained()})
    task.tuned[1].requires_grad_()
    # An adapter library puts new modules, which are in training mode, around the model and around its layers.
    block = task.adapted["base"][0]
    block[0] = nn.Sequential(block[0], pretrained(), nn.Linear(1, 1))
    fit(task)
    assert (modes_of(task.tuned, nn.Dropout), modes_of(task.tuned, nn.BatchNorm1d)) == ([True] * 2, [False, True])
    assert modes_of(task.adapted, nn.Dropout) == [True] * 4


def test_a_wholly_frozen_model_keeps_its_mode_through_training_and_evaluation_and_gives_it_to_a_new_head():
    task = Line(evaluates=True)
    task.teachers = nn.ModuleList([pretrained(), pretrained(), pretrained().train()])
    task.teachers[1].append(nn.Sequential(nn.BatchNorm1d(1), nn.Dropout())).requires_grad_(False)
    fit(task)
    assert modes_of(task.teachers, nn.Dropout) == modes_of(task.teachers, nn.BatchNorm1d) == [False] * 5 + [True] * 2


class OnBackbone(Line):
    def __init__(self, frozen: bool):
        super().__init__()
        backbone = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4))
        self.net = nn.Sequential(backbone.eval().requires_grad_(not frozen), self.net)


class Unfreeze(kt.Extension):
    def __call__(self, trainer):
        if trainer.iteration == 2:
            trainer.task.net[0][2].requires_grad_()


class FreezeThenUnfreeze(Unfreeze):
    def initialize(self, trainer):
        if trainer.iteration == 0:
            trainer.task.net[0].requires_grad_(False)


@pytest.mark.parametrize(
    ("frozen", "extension", "has_dropout"),
    [
        (True, Unfreeze(), False),
        (False, FreezeThenUnfreeze(), False),
        (False, lambda trainer: trainer.task.net[0].requires_grad_(False), True),
    ],
)
def test_a_resume_sets_the_modes_of_the_first_start_whatever_is_frozen_by_then(
    frozen, extension, has_dropout, tmp_path
):
    def train(*others, **settings):
        return fit(OnBackbone, params={"frozen": frozen}, extensions=[extension, *others], **settings)

    assert [train(sigterm_at(iteration), output=tmp_path).iteration for iteration in (3, 4)] == [3, 4]
    resumed = train(output=tmp_path)
    assert modes_of(resumed.task, nn.Dropout) == [has_dropout]
    assert_same(weights_of(resumed), weights_of(train()))


def test_a_frozen_model_stays_in_evaluation_mode_though_the_whole_task_was_in_it():
    task = Noisy()
    task.teacher = pretrained()
    fit(task.eval())
    assert (modes_of(task.net, nn.Dropout), modes_of(task.teacher, nn.Dropout)) == ([True], [False] * 2)


def test_evaluating_gives_an_extension_evaluation_mode_and_leaves_training_as_it_was():
    def look(trainer):
        with trainer.evaluating():
            seen.add((*modes_of(trainer.task, nn.Dropout), trainer.task.net(torch.ones(4)).requires_grad))

    seen = set()
    assert_same(weights_of(fit(Noisy, extensions=[look])), weights_of(fit(Noisy)))
    assert seen == {(False, False)}


def test_named_sets_are_each_reported_and_can_be_monitored(tmp_path):
    sets = {"near": points(7, seed=1), "far": points(11, seed=2)}
    named = with_methods(val_data=lambda self: sets, test_data=lambda self: sets)
    task = fit(named, output=tmp_path, extensions=[kt.KeepBest("val_far_loss")]).task
    expected = {}
    for name, (inputs, targets, indices) in ((name, data.tensors) for name, data in sets.items()):
        means = {"loss": (task.net(inputs) - targets).square().mean().item(), "index": indices.float().mean().item()}
        expected |= {f"{stage}_{name}_{what}": means[what] for stage in ("val", "test") for what in means}
    found = {name: value for name, value in log_of(tmp_path)[-1].items() if name.startswith(("val_", "test_"))}
    assert found == pytest.approx(expected)
    assert (tmp_path / "best.safetensors").exists()


@pytest.mark.slow
def test_transformers_generates_on_one_rank_inside_unsharded():
    class Llama(Line):
        def __init__(self):
            from transformers import LlamaConfig, LlamaForCausalLM

            super().__init__()
            sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
            self.net = LlamaForCausalLM(LlamaConfig(vocab_size=16, eos_token_id=None, **sizes))

        def train_data(self):
            return torch.randint(16, (16, 4))

        def compute_loss(self, batch):
            return self.net(batch, labels=batch).loss

    def samples_under(strategy):
        def sample(trainer):
            with trainer.evaluating(), trainer.unsharded():
                if trainer.rank == 0:
                    samples.append(trainer.task.net.generate(torch.tensor([[3]]), max_new_tokens=4).tolist())

        samples = []
        fit(Llama, epochs=1, strategy=strategy, extensions=[sample])
        return samples

    (sharded, replicated), _ = on_ranks(lambda: [samples_under("fsdp"), samples_under("ddp")], 2)
    assert (sharded, torch.tensor(sharded).shape) == (replicated, (2, 1, 5))

import pytest
import torch
from torch import nn

import kubetrain as kt
from kubetrain.conformance.ranks import RankFailed, on_ranks
from kubetrain.examples.gpt import GPT
from kubetrain.strategies.blocks import find_blocks
from tests.support.tasks import Line, Noisy, assert_same, fit, points, weights_of


def test_blocks_are_the_outermost_list_items_without_those_that_share_a_weight():
    model = GPT(layers=3, width=8)
    assert find_blocks(model, None) == list(model.blocks)
    model.blocks[1].norm.weight = model.norm.weight
    assert find_blocks(model, None) == [model.blocks[0], model.blocks[2]]
    assert find_blocks(model, ["Embedding"]) == [model.bytes, model.places]
    with pytest.raises(kt.MisconfigurationException, match='Did you mean "Block"'):
        find_blocks(model, ["Blocks"])


class Tiny(GPT):
    def __init__(self):
        super().__init__(layers=2, width=8, heads=2, context=4, dropout=0.1, lr=0.1)
        self.head.weight = self.bytes.weight

    def prepare(self):
        pass

    def _windows(self, *, held_out):
        return torch.utils.data.TensorDataset(torch.randint(256, (20, 5)))

    def make_optimizer(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"activationCheckpointing": True}, {"cpuOffload": True}, {"metaInit": True}, {"blocks": ["Linear"]}],
    ids=str,
)
def test_an_option_of_fsdp_leaves_the_model_as_it_is(options):
    settings = {"micro_batch_size": 2, "gradient_clip": {"value": 0.5}, "epochs": 1}
    found = on_ranks(lambda: weights_of(fit(Tiny, strategy="fsdp", strategy_options=options, **settings)), 2)
    assert_same(found[0], weights_of(fit(Tiny, **settings)), 1e-5)


@pytest.mark.slow
def test_activation_checkpointing_runs_each_block_again_and_batchnorm_counts_once():
    class Normed(Line):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)))

    def train():
        task, calls = Normed(), []
        task.net[0][0].register_forward_hook(lambda *_: calls.append(1))
        fit(task, iterations=2, strategy="fsdp", strategy_options={"activationCheckpointing": True})
        return len(calls), task.net[0][1].num_batches_tracked.item()

    assert on_ranks(train, 2) == [(4, 2)] * 2


@pytest.mark.slow
def test_meta_init_never_holds_more_than_one_whole_block():
    def build():
        wholes = []

        class Counting(nn.Linear):
            def reset_parameters(self):
                super().reset_parameters()
                if not self.weight.is_meta:
                    wholes.append(
                        sum(type(each.weight) is nn.Parameter and not each.weight.is_meta for each in trainer.task.net)
                    )

        class Deep(Line):
            def __init__(self):
                super().__init__()
                self.net = nn.Sequential(*(Counting(4, 4) for _ in range(3)), Counting(4, 1))

        trainer = kt.Trainer(Deep, iterations=1, strategy="fsdp", strategy_options={"metaInit": True})
        trainer.fit()
        return wholes

    assert on_ranks(build, 2) == [[1, 1, 1, 1]] * 2


class CustomInit(Line):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.net.weight)


class NeverSet(Line):
    def __init__(self):
        super().__init__()
        self.extra = nn.Parameter(torch.randn(2))


class Scalar(Line):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))


class Factored(Line):
    def make_optimizer(self):
        return torch.optim.Adafactor(self.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "strategy", "options", "message"),
    [
        (CustomInit, "fsdp", {"metaInit": True}, "a constructor sets net.weight"),
        (NeverSet, "fsdp", {"metaInit": True}, "nothing sets NeverSet.extra"),
        (Line, "fsdp", {"activationCheckpointing": True}, "found no block"),
        (Scalar, "fsdp", {}, "scalar parameter temperature"),
        (Factored, "deepspeed", {}, "would change what Adafactor computes"),
    ],
)
def test_what_sharding_would_get_wrong_is_refused(task, strategy, options, message):
    with pytest.raises(RankFailed, match=message):
        on_ranks(lambda: fit(task, strategy=strategy, strategy_options=options), 2)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp_sharded", "fsdp", "hsdp", "deepspeed_stage_1", "deepspeed_stage_3"])
def test_the_model_file_and_the_export_are_whole(strategy, tmp_path):
    from safetensors.torch import load_file

    class Exporting(Noisy):
        def export(self, folder):
            torch.save(self.eval().net(points(3).tensors[0]).detach(), folder / "predictions.pt")

    on_ranks(lambda: fit(Exporting, micro_batch_size=2, strategy=strategy, output=tmp_path) and None, 1, 2)
    expected = fit(Noisy, micro_batch_size=2).task.eval()
    assert_same(load_file(tmp_path / "model.safetensors"), dict(expected.state_dict()), 1e-5)
    assert_same(torch.load(tmp_path / "export/predictions.pt"), expected.net(points(3).tensors[0]), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_compile_across_ranks_changes_nothing(strategy):
    class Pure(Line):
        def compute_loss(self, batch):
            kt.report(is_compiled=float(torch.compiler.is_compiling()))
            return (self.net(batch[0]) - batch[1]).square().mean()

    def train():
        trainer = fit(Pure, params={"size": 24}, strategy=strategy, compile=True)
        return trainer.observation["is_compiled"], weights_of(trainer)

    assert_same(on_ranks(train, 2)[0], (1.0, weights_of(fit(Pure, params={"size": 24}))), 1e-5)

"""A contrastive loss on several ranks equals one plain process's, or is refused with a way out."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_gather_tensor_autograd
from torch.distributed.nn.functional import all_gather
from torch.nn import functional
from torch.utils.data import TensorDataset

import kubetrain as kt
from kubetrain.conformance.plain_loop import train_plainly
from kubetrain.conformance.ranks import on_ranks
from tests.support.outages import warnings_logged
from tests.support.tasks import Line, assert_same, fit, weights_of, with_methods


class Pairs(kt.Task):
    """`own` gathers as people do by hand, and only in training unless it is "always"."""

    def __init__(self, samples: int = 20, own: str = "", held_out: int = 2):
        super().__init__()
        self.samples, self.own, self.held_out = samples, own, held_out
        self.net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))

    def train_data(self):
        return TensorDataset(*torch.randn(2, self.samples, 4, generator=torch.Generator().manual_seed(1)))

    def val_data(self):
        return TensorDataset(*self.train_data()[: self.held_out])

    def compute_loss(self, batch):
        queries, answers = (self.gathered(self.net(each)) for each in batch)
        return functional.cross_entropy(queries @ answers.T, torch.arange(len(queries), device=queries.device))

    def gathered(self, rows):
        if not self.own:
            return kt.gather(rows)
        return torch.cat(all_gather(rows)) if self.training or self.own == "always" else rows

    def make_optimizer(self):
        return torch.optim.SGD(self.parameters(), 0.5)


class Padding(Pairs):
    def gathered(self, rows):
        if not self.training:
            return rows
        dist.all_gather_object(counts := [0] * dist.get_world_size(), len(rows))
        padded = all_gather(functional.pad(rows, (0, 0, 0, max(counts) - len(rows))))
        return torch.cat([each[:count] for each, count in zip(padded, counts, strict=True)])


class Functional(Pairs):
    def gathered(self, rows):
        return all_gather_tensor_autograd(rows, 0, dist.group.WORLD)


class Logging(Line):
    def compute_loss(self, batch):
        loss = super().compute_loss(batch)
        dist.all_gather([torch.zeros(1) for _ in range(dist.get_world_size())], loss.detach().reshape(1))
        return loss


def plainly(samples):
    torch.manual_seed(0)
    return train_plainly(with_methods(Pairs, gathered=lambda _, rows: rows)(samples), 12, 2)


def trained(task=Pairs, params=None, **settings):
    trainer = fit(task, params=params, **{"batch_size": 12, "shuffle": False} | settings)
    return weights_of(trainer) | {"val_loss": torch.tensor(trainer.observation["val_loss"])}


def but_val_loss(results):
    return {name: value for name, value in results.items() if name != "val_loss"}


def test_on_one_process_it_changes_nothing():
    assert_same(trained(), plainly(20), 1e-6)
    assert kt.gather(rows := torch.ones(2)) is rows


@pytest.mark.slow
@pytest.mark.versions
def test_three_ranks_equal_one_plain_process_with_filler_and_with_uneven_ranks():
    """The last batches are 4, 4 and filler; 3, 2 and 2; and 1, 1 and filler, as is the validation's."""
    runs = [(20, {"micro_batch_size": 4}), (19, {}), (14, {})]
    runs = [(samples, settings | {"strategy": name}) for samples, settings in runs for name in ("ddp", "fsdp")]

    def train():
        untrained = kt.Trainer(Pairs, strategy="ddp").validate()["val_loss"]
        return untrained, [trained(params={"samples": samples}, **settings) for samples, settings in runs]

    untrained, found = on_ranks(train, 3)[2]
    assert_same(found, [plainly(samples) for samples, _ in runs], 1e-5)
    assert untrained == pytest.approx(kt.Trainer(Pairs).validate()["val_loss"])


@pytest.mark.slow
def test_it_takes_any_type_and_refuses_other_shapes_and_other_callers():
    class Typed(Pairs):
        def compute_loss(self, batch):
            for kind in (torch.bool, torch.int16, torch.bfloat16):
                rows = torch.arange(dist.get_rank() * 2).view(-1, 1).expand(-1, 2).to(kind)
                assert_same(kt.gather(rows), torch.tensor([[0, 0], [1, 1]]).to(kind))
            return kt.gather(torch.ones(2, 1 + dist.get_rank()))

    class OnlyToEvaluate(Pairs):
        def gathered(self, rows):
            return rows if self.training else kt.gather(rows)

    def refuse():
        with pytest.raises(kt.MisconfigurationException, match="Only the first dimension may differ"):
            fit(Typed)
        with pytest.raises(kt.MisconfigurationException, match="is for a loss function"):
            kt.gather(torch.ones(2))
        with pytest.raises(kt.MisconfigurationException, match=r"`lockstep` for a loss that calls gather\(\) only to"):
            fit(OnlyToEvaluate, params={"held_out": 6}, micro_batch_size=2)
        return True

    assert on_ranks(refuse, 2) == [True] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"micro_batch_size": 4}, "microBatchSize: gather.* this makes 3 on 1 device.*raise it to 12"),
        ({"strategy": "dp", "devices": 2}, "dp does not give each rank one micro-batch of its own"),
    ],
)
def test_a_batch_that_no_pass_holds_whole_is_refused(settings, message):
    with pytest.raises(kt.MisconfigurationException, match=message):
        trained(**settings)


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_loss_that_gathers_by_itself_is_refused_only_where_it_would_go_wrong():
    refused = [
        ({"samples": 20}, {"micro_batch_size": 4}, 0, "batch of 8 from train_data.. leaves a rank with no samples"),
        ({"samples": 19}, {"strategy": "fsdp"}, 0, "batch of 7 from train_data.. gives the ranks tensors of different"),
        ({"samples": 26}, {"batch_size": 13}, 0, "batch of 13 from train_data.. gives the ranks"),
        ({"samples": 24, "own": "always"}, {"strategy": "fsdp"}, 2, "batch of 2 from val_data.. leaves a rank"),
    ]

    def train():
        for params, settings, iteration, message in refused:
            trainer = kt.Trainer(Pairs, params={"own": "yes"} | params, **{"batch_size": 12, "epochs": 1} | settings)
            with pytest.raises(
                kt.MisconfigurationException, match=rf"{message}.* kubetrain.gather\(tensor\).*dropLast"
            ):
                trainer.fit()
            assert trainer.iteration == iteration
        for samples, flaw in ((14, "leaves a rank"), (19, "gives the ranks")):
            with pytest.raises(kt.MisconfigurationException, match=f"batch of {samples - 12} from train_data.. {flaw}"):
                fit(Functional, params={"samples": samples}, batch_size=12)
        # The last batch leaves a rank idle. With two passes and no lockstep, that rank would miss a gather.
        for size, settings in ((13, {}), (20, {"micro_batch_size": 2, "strategy": "fsdp"})):
            settings |= {"params": {"size": size}, "batch_size": 12}
            with warnings_logged() as said:
                assert_same(weights_of(fit(Logging, **settings)), weights_of(fit(Line, **settings)))
            assert ["comes from filler" in each for each in said] == [True] * (dist.get_rank() == 0)
        with pytest.raises(kt.MisconfigurationException, match=r"batch of 8 from train_data.. leaves a rank"):
            fit(Logging, batch_size=12, micro_batch_size=2)
        fit(Pairs, params={"own": "yes", "samples": 19}, batch_size=12, iterations=1)  # It ends before the short batch.
        dropped = trained(params={"own": "yes", "samples": 19}, drop_last=True, strategy="fsdp")
        return [but_val_loss(each) for each in (dropped, trained(Padding, {"samples": 19}))]

    dropped, padded = on_ranks(train, 3)[0]
    assert_same(padded, but_val_loss(plainly(19)), 1e-5)
    assert_same(dropped, but_val_loss(trained(params={"samples": 19}, drop_last=True)), 1e-5)


@pytest.mark.slow
def test_a_loss_that_gathers_by_itself_cannot_be_deterministic():
    def compute_loss(self, batch):
        outputs = self.net(batch[0])
        torch.distributed.all_gather([torch.empty_like(outputs) for _ in range(2)], outputs.detach())
        return outputs.square().mean()

    with pytest.raises(RuntimeError, match="deterministic: the loss gathers from the other ranks"):
        on_ranks(lambda: fit(with_methods(compute_loss=compute_loss), deterministic=True, micro_batch_size=2), 2)

"""`deterministic`: the same bits on any number of ranks."""

import hashlib
import logging
import math
from functools import partial

import pytest
import torch
from torch import nn

import kubetrain as kt
from kubetrain.conformance.ranks import on_ranks
from kubetrain.strategies.in_order import exact_norm
from tests.support.language import Tuned, save_model
from tests.support.tasks import Line, Noisy, assert_same, fit, points, weights_of, with_methods

SETTINGS = {"deterministic": True, "batch_size": 11, "micro_batch_size": 2, "gradient_clip": {"value": 0.3}}
SHAPES = {"2": (2, 1), "3": (1, 3), "2x2": (2, 2)}


def bits_of(weights):
    return {name: each.flatten().view(torch.uint8).tolist() for name, each in weights.items()}


class Awkward(Noisy):
    """BatchNorm, a block that is called twice, a layer for only some samples, and one for none."""

    def __init__(self, optimizer: str = "AdamW"):
        super().__init__(size=30, evaluates=True)
        self.kind = optimizer
        self.net = nn.Sequential(nn.Linear(4, 37), nn.BatchNorm1d(37), nn.Dropout(0.3))
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(37, 37), nn.Tanh()) for _ in range(2))
        self.head, self.rare, self.never = nn.Linear(37, 1), nn.Linear(37, 1), nn.Linear(3, 3)

    def loss_weight(self, batch):
        return int(batch[2].sum()) % 4

    def compute_loss(self, batch):
        hidden = self.net(torch.cat([batch[0], -batch[0]]))[: len(batch[0])]
        for block in (*self.blocks, self.blocks[0]):
            hidden = block(hidden)
        return ((self.rare if batch[2][0] % 9 == 0 else self.head)(hidden) - batch[1]).square().mean()

    def make_optimizer(self):
        return getattr(torch.optim, self.kind)(self.parameters(), 0.02, weight_decay=0.1)


OPTIMIZERS = ("SGD", "Adam", "RMSprop", "NAdam", "RAdam", "Adamax", "Adadelta")
PRECISIONS = [{"precision": each} for each in ("fp32", "bf16", "fp16")]
VARIANTS = [
    *({"strategy": strategy} | each for strategy in ("ddp", "fsdp") for each in PRECISIONS),
    *({"strategy": strategy} for strategy in ("hsdp", "ddp_sharded")),
]


def awkward_runs(variants):
    return [bits_of(weights_of(fit(Awkward, iterations=4, **SETTINGS | each))) for each in variants]


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize("shape", SHAPES)
def test_every_strategy_and_size_gives_the_bits_of_one_process(shape):
    variants = VARIANTS + [{"strategy": "fsdp", "params": {"optimizer": each}} for each in OPTIMIZERS if shape == "2"]
    expected = awkward_runs([each | {"strategy": "single_device"} for each in variants])
    found = on_ranks(partial(awkward_runs, variants), *SHAPES[shape])[-1]
    assert [each for each, one, other in zip(variants, found, expected, strict=True) if one != other] == []


def model_files(folder, outputs):
    for strategy in ("ddp", "fsdp"):
        settings = SETTINGS | {"params": {"folder": folder, "adam": True}, "strategy": strategy}
        fit(Tuned, output=outputs / strategy, **settings)


@pytest.mark.slow
def test_a_tied_llama_with_dropout_adamw_and_clipping_has_one_hash_on_one_to_four_ranks(tmp_path):
    folder = save_model(tmp_path / "llama", attention_dropout=0.2)
    for ranks in range(1, 5):
        on_ranks(partial(model_files, folder, tmp_path / f"on-{ranks}"), ranks)
    hashes = [hashlib.sha256(each.read_bytes()).hexdigest() for each in tmp_path.glob("on-*/*/model.safetensors")]
    assert (len(hashes), len(set(hashes))) == (8, 1)


def test_the_sums_are_those_of_a_plain_loop_over_the_micro_batches():
    found = fit(Line, deterministic=True, micro_batch_size=2, shuffle=False, iterations=2)
    torch.manual_seed(0)
    plain = Line()
    optimizer = plain.make_optimizer()
    for start in range(0, 16, 2):
        (plain.compute_loss(points(20)[start : start + 2]) * 0.25).backward()
        if start % 8 == 6:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(weights_of(found), plain.state_dict())


def test_batch_norm_keeps_the_statistics_of_each_batchs_first_micro_batch():
    class Normed(Line):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.BatchNorm1d(4), self.net)

    norm = fit(Normed, deterministic=True, micro_batch_size=2, shuffle=False, iterations=2).task.net[0]
    expected = nn.BatchNorm1d(4)
    for start in (0, 8):
        expected(points(20)[start : start + 2][0])
    assert_same(dict(norm.named_buffers()), dict(expected.named_buffers()))


@pytest.mark.parametrize("scale", [1e-30, 1e-6, 1.0, 1e30])
def test_the_exact_norm_is_the_norm(scale):
    generator = torch.Generator().manual_seed(0)
    gradients = [torch.randn(shape, generator=generator) * scale for shape in ((5, 7), (0,), (2**22 + 3,))]
    gradients[2][0] = 1000 * scale
    expected = torch.cat([each.flatten().double() for each in gradients]).norm()
    assert float(exact_norm(gradients, gradients, is_sharded=False)) == pytest.approx(float(expected), rel=1e-6, abs=0)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_the_exact_norm_of_what_is_not_finite_is_not_finite(bad):
    gradients = [torch.ones(3), torch.tensor([1.0, bad])]
    assert not exact_norm(gradients, gradients, is_sharded=False).isfinite()


def test_kernels_and_threads_are_fixed_during_the_run_and_only_then():
    seen, threads = [], torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        look = lambda _: seen.append((torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()))  # noqa: E731
        look(fit(Line, iterations=1, extensions=[look], **SETTINGS))
    finally:
        torch.set_num_threads(threads)
    assert seen == [(1, True), (2, False)]


def with_module(module):
    return with_methods(__init__=lambda self: (Line.__init__(self), self.add_module("odd", module))[0])


FUSED = with_methods(make_optimizer=lambda self: torch.optim.AdamW(self.parameters(), fused=True))


@pytest.mark.parametrize(
    ("task", "settings", "words"),
    [
        (Line, {"micro_batch_size": None}, "Write microBatchSize too"),
        (Line, {"strategy": "mesh"}, "the sums of mesh depend on"),
        (Line, {"strategy": "ddp2"}, "the sums of ddp2 depend on"),
        (with_module(nn.SyncBatchNorm(3)), {}, "odd is a SyncBatchNorm"),
        (with_module(nn.Embedding(3, 3, sparse=True)), {}, "sparse gradients of odd"),
        (FUSED, {"strategy": "fsdp"}, "Remove fused=True"),
    ],
)
def test_what_would_depend_on_the_ranks_is_refused_even_on_one(task, settings, words):
    with pytest.raises(kt.MisconfigurationException, match=words):
        fit(task, **SETTINGS | settings)


def test_an_optimizer_that_is_not_known_to_work_element_by_element_is_named(caplog):
    task = with_methods(make_optimizer=lambda self: type("Mine", (torch.optim.SGD,), {})(self.parameters()))
    with caplog.at_level(logging.WARNING, "kubetrain"):
        fit(task, strategy="fsdp", iterations=1, **SETTINGS)
    assert "the step of Mine may depend on where the shards end" in caplog.text


def test_a_resume_with_other_micro_batches_is_another_run(tmp_path):
    fit(Line, output=tmp_path, iterations=1, **SETTINGS)
    with pytest.raises(kt.MisconfigurationException, match="microBatchSize was 2 and is now 3"):
        fit(Line, output=tmp_path, iterations=2, **SETTINGS | {"micro_batch_size": 3})

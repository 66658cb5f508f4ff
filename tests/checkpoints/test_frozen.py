"""Frozen weights are written once, and only while they stay as they are."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import kubetrain as kt
from kubetrain.cli.main import main
from kubetrain.conformance.ranks import on_ranks
from kubetrain.state.checkpoints import Checkpoints
from kubetrain.state.checksums import MODULUS, checksum_of
from kubetrain.state.shards import Box, Shard, own_shard
from kubetrain.state.storage import open_storage
from tests.support.rescues import rescued
from tests.support.tasks import Line, assert_same, at, fit, sigterm_at, weights_of

FROZEN_BYTES = 4 * 2000 * 5


class Probed(Line):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 2000).requires_grad_(False), nn.AdaptiveAvgPool1d(2), nn.Linear(2, 1))


def train(output=None, **settings):
    saving = {"output": output, "checkpoint": {"trigger": "1 iteration"}} if output else {}
    return fit(Probed, **saving, **settings)


def stored_bytes(output):
    return sum(each.stat().st_size for each in output.glob("checkpoints/*/*.bin"))


def test_they_are_written_once_across_saves_and_resumes_and_come_back(tmp_path):
    train(tmp_path, extensions=[sigterm_at(2)])
    (first,) = tmp_path.glob("checkpoints/frozen-*")
    assert_same(weights := weights_of(train(tmp_path)), weights_of(train()))
    assert (list(tmp_path.glob("checkpoints/frozen-*")), stored_bytes(tmp_path) // FROZEN_BYTES) == ([first], 1)
    assert main(["checkpoints", str(tmp_path), "--export", str(tmp_path / "one.safetensors")]) == 0
    for name in ("one", "model"):
        assert_same(load_file(tmp_path / f"{name}.safetensors"), weights)


def _move(trainer):
    trainer.task.net[0].weight.data.mul_(0.9)


def _move_once(trainer):
    trainer.task.net[0].weight.data[7, 1] += 1e-3 * (trainer.iteration == 3)


def _thaw_for_a_while(trainer):
    trainer.task.net[0].requires_grad_(trainer.iteration == 2)


@pytest.mark.parametrize("change", [_move, _move_once, _thaw_for_a_while])
def test_one_that_changes_is_saved_as_it_is_now(tmp_path, change):
    train(tmp_path, extensions=[change, sigterm_at(4)])
    assert_same(weights_of(train(tmp_path, extensions=[change])), weights_of(train(extensions=[change])))


def test_their_store_goes_with_the_last_checkpoint_that_needs_it(tmp_path):
    def thaw(trainer):
        trainer.task.requires_grad_(trainer.iteration >= 2)
        trainer.task.net[2].requires_grad_(True)

    train(tmp_path, extensions=[thaw])
    assert not list(tmp_path.glob("checkpoints/frozen-*"))


@pytest.mark.parametrize("iteration", [3, 6])
def test_a_store_that_is_deleted_in_mid_run_is_written_anew(tmp_path, iteration):
    @kt.make_extension(trigger=at(iteration))
    def delete(trainer):
        shutil.rmtree(*tmp_path.glob("checkpoints/frozen-*"))

    weights = weights_of(train(tmp_path, extensions=[delete]))
    assert main(["checkpoints", str(tmp_path), "--iteration=6", "--export", str(tmp_path / "one.safetensors")]) == 0
    assert_same(load_file(tmp_path / "one.safetensors"), weights)


def test_a_rescue_does_not_have_them_written_again(tmp_path):
    saving = {"output": tmp_path / "output", "checkpoint": {"trigger": "2 iterations", "keep": 9}}
    assert_same(weights_of(rescued(Probed, tmp_path / "rescue", 3, **saving)), weights_of(train()))
    assert len(list(tmp_path.glob("output/checkpoints/frozen-*"))) == 1


def test_a_store_that_a_dead_writer_left_goes_and_one_that_a_stale_listing_hides_the_use_of_stays(
    tmp_path, monkeypatch
):
    train(tmp_path, extensions=[sigterm_at(2)])
    (used,) = tmp_path.glob("checkpoints/frozen-*")
    shutil.copytree(used, used.with_name("frozen-00000000"))
    found = []  # Before the first save, which would remove it too.
    look = kt.make_extension(initializer=lambda _: found.extend(tmp_path.glob("checkpoints/frozen-*")))(lambda _: None)
    train(tmp_path, extensions=[look])
    assert found == [used]
    monkeypatch.setattr(Checkpoints, "iterations", lambda _: [])
    Checkpoints(open_storage(str(tmp_path))).remove_unused_frozen(newest=6)
    assert used.exists()


def test_damage_in_their_store_is_found(tmp_path, capsys):
    train(tmp_path, extensions=[sigterm_at(2)])
    (file,) = tmp_path.glob("checkpoints/frozen-*/*.bin")
    file.write_bytes(file.read_bytes()[::-1])
    assert main(["checkpoints", str(tmp_path), "--check"]) == 1
    with pytest.raises(kt.MisconfigurationException, match=r"every checkpoint in .* is damaged"):
        train(tmp_path)


@pytest.mark.slow
def test_shards_of_them_serve_any_size_and_strategy(tmp_path):
    on_ranks(lambda: train(tmp_path, strategy="fsdp", extensions=[sigterm_at(2)]).iteration, 3)
    on_ranks(lambda: train(tmp_path, strategy="ddp", extensions=[sigterm_at(4)]).iteration, 2)
    assert_same(weights_of(train(tmp_path)), weights_of(train()), 1e-6)
    assert stored_bytes(tmp_path) // FROZEN_BYTES == 1


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.float64, torch.complex128])
def test_a_checksum_is_the_sum_of_its_boxes_and_sees_a_swap(dtype):
    values = (torch.randn(5, 4, 3, generator=torch.Generator().manual_seed(0)).relu()).to(dtype)
    whole, inner = Box.of_whole(values.shape), Box((1, 1, 0), (3, 2, 2))
    parts = [Shard("", (5, 4, 3), each, values[each.within(whole)]) for each in (inner, *whole.without(inner))]
    assert sum(map(checksum_of, parts)) % MODULUS == checksum_of(own_shard("", values))
    assert len({checksum_of(own_shard("", each)) for each in (values, *map(values.flip, range(3)))}) == 4


def test_a_checksum_is_as_the_format_describes_it():
    def factor(dimension, index):
        number = (dimension * 2**48 + index + 1) * 0x9E3779B97F4A7C15 % MODULUS
        number = (number ^ number >> 30) * 0xBF58476D1CE4E5B9 % MODULUS
        number = (number ^ number >> 27) * 0x94D049BB133111EB % MODULUS
        return number ^ number >> 31 | 1

    values = torch.arange(-3.0, 3.0).view(2, 3)
    words = values.view(torch.int32).tolist()
    total = sum(word * factor(0, row) * factor(1, column) for row in range(2) for column, word in enumerate(words[row]))
    assert checksum_of(own_shard("", values)) == total % MODULUS

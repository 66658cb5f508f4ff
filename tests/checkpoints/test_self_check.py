"""A state that would not come back is found early, by name, and not at the first resume."""

from collections import UserDict

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import kubetrain as kt
from kubetrain.conformance.ranks import on_ranks
from kubetrain.state import splitting
from tests.support.rescues import handing_on_to
from tests.support.tasks import Line, Noisy, fit


def keeping(make):
    """Its optimizer notes what `make` gives, at each step."""

    class Keeping(torch.optim.SGD):
        def step(self):
            self.state[self.param_groups[0]["params"][0]].update(make(self))
            super().step()

    class Task(Line):
        def make_optimizer(self):
            return Keeping(self.parameters(), 0.1)

    return Task


def iterations_until_refused(task, match, **settings):
    trainer = kt.Trainer(task, batch_size=8, iterations=5, **settings)
    with pytest.raises(kt.MisconfigurationException, match=match):
        trainer.fit()
    return trainer.iteration


def test_a_modules_state_is_refused_before_the_first_iteration(tmp_path):
    class Holding(Line):
        def get_extra_state(self):
            return {"lock": object()}

    assert iterations_until_refused(Holding, "object at weights/_extra_state/lock", output=tmp_path) == 0
    assert fit(Holding).iteration == 6


def test_an_optimizers_state_is_refused_after_the_step_that_makes_it(tmp_path):
    task = keeping(lambda _: {"generator": torch.Generator()})
    assert iterations_until_refused(task, "Generator at optimizers/0/state/net.weight/generator", output=tmp_path) == 1


def test_an_optimizer_whose_first_step_comes_late_is_checked_then(tmp_path):
    class Late(keeping(lambda _: {"generator": torch.Generator()})):
        def objectives(self):
            return [kt.Objective("late", self.compute_loss, self.make_optimizer(), every=3)]

    assert iterations_until_refused(Late, "Generator at optimizers/0", output=tmp_path) == 3


def test_a_plugin_may_make_its_state_just_before_training(tmp_path):
    class Counting(kt.Plugin):
        def connect(self, *_):
            pass

        def pre_training(self):
            self.count = 0

        def state_dict(self):
            return {"count": self.count}

    assert fit(plugins=[Counting()], output=tmp_path).iteration == 6


def test_with_no_output_extra_state_may_become_anything():
    class Holding(Line):
        def get_extra_state(self):
            return object() if self.seen else None

        def set_extra_state(self, state):
            pass

    assert fit(Holding).iteration == 6


def test_a_fault_in_the_format_itself_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(splitting, "unusual_strides", lambda _: None)
    task = keeping(lambda _: {"turned": torch.ones(2, 3).T})
    assert iterations_until_refused(task, r"net.weight/turned, the tensor's strides \[1, 3\]", output=tmp_path) == 1


def test_a_container_that_comes_back_as_a_plain_one_costs_a_warning(tmp_path, caplog):
    fit(keeping(lambda _: {"notes": UserDict(a=1)}), output=tmp_path)
    assert "the UserDict comes back as a dict with the same items, at optimizers/0/state/net.weight" in caplog.text


def test_with_no_output_it_costs_only_the_rescue(tmp_path, caplog):
    with handing_on_to(tmp_path):
        assert fit(keeping(lambda _: {"generator": torch.Generator()})).iteration == 6
    assert "survivors cannot hand on their state. A checkpoint cannot hold the Generator" in caplog.text


def test_an_ordinary_run_passes_with_no_word(tmp_path, caplog):
    extensions = [kt.WeightAverage(), kt.KeepBest(), kt.EarlyStopping()]
    fit(Noisy, params={"adam": True, "evaluates": True}, precision="fp16", output=tmp_path, extensions=extensions)
    assert [each.message for each in caplog.records if each.levelname == "WARNING"] == []


@pytest.mark.slow
def test_optimizer_state_that_differs_between_the_ranks(tmp_path):
    class Zero(Line):
        def make_optimizer(self):
            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam)

    def under_numbers(optimizer):
        optimizer.state[100 + dist.get_rank()] = torch.ones(1)
        return {}

    def check():
        local = keeping(lambda _: {"local": torch.full([3], dist.get_rank())})
        found = [
            iterations_until_refused(local, "different values at optimizers/.*/local", output=tmp_path / "local"),
            iterations_until_refused(Zero, "ZeroRedundancyOptimizer cannot be saved", output=tmp_path / "zero"),
            iterations_until_refused(keeping(under_numbers), "Only some ranks have .*/101", output=tmp_path / "own"),
        ]
        # A checkpoint unites these, and one survivor would lack the other's.
        with handing_on_to(tmp_path / f"pod {dist.get_rank()}"):
            seen = kt.make_extension("at 2 iterations")(lambda trainer: found.append(trainer._session.rescue))
            fit(keeping(lambda _: {f"of {dist.get_rank()}": torch.ones(1)}), extensions=[seen])
        return found

    assert on_ranks(check, 2) == [[1, 0, 1, None]] * 2

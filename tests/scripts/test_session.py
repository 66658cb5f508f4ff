"""`kt.Session` alone in this process. The oracle is the same loop with no session, never stopped."""

import contextlib
import copy
import json
import os
import random
import signal
import types

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

import kubetrain as kt

DATA = TensorDataset(torch.linspace(-1, 1, 80).view(20, 4), torch.linspace(1, -1, 20).view(20, 1))
EACH_STEP = {"trigger": "1 iteration"}


class Fault(Exception):
    pass


class Stream(IterableDataset):
    def __iter__(self):
        return (DATA[random.randrange(20)] for _ in range(20))


class OwnDraws(TensorDataset):
    def __init__(self, seed):
        super().__init__(*DATA.tensors)
        self.draws = numpy.random.default_rng(seed)

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + self.draws.random(), y


class Counting:
    """A loader that keeps its own place, and refuses to be read from its start again."""

    def __init__(self):
        self.at = self.read = 0

    def __iter__(self):
        while self.at < 5:
            self.at, self.read = self.at + 1, self.read + 1
            yield DATA[4 * self.at - 4 : 4 * self.at]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def noisy(samples):
    x, y = default_collate(samples)
    return x + torch.randn_like(x) * random.random() * numpy.random.rand(), y


LOADERS = {
    "a random collator": lambda: DataLoader(DATA, 4, shuffle=True, collate_fn=noisy),
    "its own generator": lambda: DataLoader(DATA, 4, shuffle=True, generator=torch.Generator().manual_seed(5)),
    "a stream": lambda: DataLoader(Stream(), 4),
    "a dataset's generator": lambda: DataLoader(OwnDraws(3), 4),
    "a list": lambda: list(DataLoader(DATA, 4)),
    "a worker": lambda: DataLoader(DATA, 4, shuffle=True, collate_fn=noisy, num_workers=1),
    "a persistent worker": lambda: DataLoader(DATA, 4, shuffle=True, num_workers=1, persistent_workers=True),
}


class Script:
    """One start of a script, which fails after so many of its batches."""

    def __init__(self, output, fails_after=None, seed=0, lr=0.05):
        torch.manual_seed(seed), random.seed(seed), numpy.random.seed(seed)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.8)
        self.output, self.fails_after, self.batches = output, fails_after, 0

    def session(self, **more):
        if self.output is None:
            return contextlib.nullcontext(types.SimpleNamespace(epochs=range, batches=iter))
        kept = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler} | more
        return kt.Session(output=self.output, checkpoint=EACH_STEP, **kept)

    def learn(self, batch, steps=True):
        nn.functional.mse_loss(self.model(batch[0]), batch[1]).backward()
        if steps:
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.batches += 1
        if self.batches == self.fails_after:
            raise Fault


def by_epochs(script, loader=LOADERS["a random collator"], epochs=3):
    loader = loader()
    with script.session() as session:
        for _ in session.epochs(epochs):
            for batch in session.batches(loader):
                script.learn(batch)
            script.scheduler.step()


def without_epochs(script):
    loader = LOADERS["its own generator"]()
    with script.session() as session:
        for _ in range(3):
            script.scheduler.step()
            for batch in session.batches(loader):
                script.learn(batch)


def accumulating_across_epochs(script):
    loader, counts = LOADERS["a random collator"](), {"batches": 0}
    with script.session(counts=counts) as session:
        for _ in session.epochs(3):
            for batch in session.batches(loader):
                counts["batches"] += 1
                script.learn(batch, steps=counts["batches"] % 2 == 0)


def with_two_loaders(script):
    loaders = [LOADERS["its own generator"](), LOADERS["a dataset's generator"]()]
    with script.session() as session:
        for _ in session.epochs(2):
            for loader in loaders:
                for batch in session.batches(loader):
                    script.learn(batch)


def thawing(script):
    script.model[0].requires_grad_(False)
    script.optimizer = torch.optim.AdamW(script.model[1:].parameters(), 0.05)
    with script.session(scheduler={}) as session:
        for epoch in session.epochs(3):
            if epoch == 1:
                script.optimizer.add_param_group({"params": script.model[0].requires_grad_().parameters(), "lr": 0.1})
            for batch in session.batches(DataLoader(DATA, 4)):
                script.learn(batch)


def with_a_slower_optimizer(script):
    script.optimizer = torch.optim.AdamW(script.model[1:].parameters(), 0.05)
    slower, counts = torch.optim.SGD(script.model[0].parameters(), 0.1), {"batches": 0}
    with script.session(slower=slower, counts=counts, scheduler={}) as session:
        for _ in session.epochs(3):
            for batch in session.batches(DataLoader(DATA, 4)):
                script.learn(batch)
                counts["batches"] += 1
                if counts["batches"] % 2 == 0:
                    slower.step()
                    slower.zero_grad()


def with_an_average_and_a_generator(script):
    average, draws = copy.deepcopy(script.model).requires_grad_(False), torch.Generator().manual_seed(2)
    with script.session(average=average, draws=draws) as session:
        for _ in session.epochs(3):
            for x, y in session.batches(DataLoader(DATA, 4)):
                script.learn((x + torch.randn(4, 4, generator=draws), y))
                for mean, weight in zip(average.parameters(), script.model.parameters(), strict=True):
                    mean.data.lerp_(weight.data, 0.1)
    script.model.load_state_dict(average.state_dict())


def shuffling_by_hand(script):
    draws = torch.Generator().manual_seed(4)
    with script.session(draws=draws) as session:
        for _ in session.epochs(3):
            order = torch.randperm(20)[torch.randperm(20, generator=draws)]
            for start in session.batches(range(0, 20, 4)):
                script.learn(DATA[order[start : start + 4]])


def counting_its_batches(script):
    loader = LOADERS["a worker"]()
    with script.session() as session:
        for _ in session.epochs(3):
            for index, batch in session.batches(enumerate(loader)):
                script.learn(batch, steps=index in (1, 3, 4))


def evaluating_in_a_pass(script):
    with script.session() as session:
        for _ in session.epochs(3):
            trained = [script.learn(batch) for batch in session.batches(DataLoader(DATA, 4))]
            assert trained
            assert len(list(session.batches(DataLoader(DATA, 10)))) == 2


def with_whole_batches(script):
    with script.session() as session:
        for _ in session.epochs(9):
            script.learn(DATA[:])


def changing_numbers_and_parts_of_a_dict(script):
    mean = torch.zeros(4)
    with script.session(kept={"mean": mean}) as session:
        for epoch in session.epochs(3):
            script.model[2].p = 0.0 if epoch == 1 else script.model[2].p
            for x, y in session.batches(DataLoader(DATA, 4)):
                script.learn((x - mean.lerp_(x.mean(0), 0.5), y))


def with_a_lazy_module(script):
    script.model[0] = nn.LazyLinear(8)
    script.optimizer = torch.optim.AdamW(script.model.parameters(), 0.05)
    script.scheduler = torch.optim.lr_scheduler.StepLR(script.optimizer, 1, 0.8)
    by_epochs(script)


def in_two_sessions(script):
    by_epochs(script, epochs=1)
    by_epochs(script, epochs=2)


def assert_recovers(loop, output, restart, every=4):
    loop(expected := Script(None))
    for _ in range(20):
        restart()
        with contextlib.suppress(Fault):
            loop(script := Script(output, every))
            break
    assert 0 < script.batches < every
    torch.testing.assert_close(script.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)
    after = torch.rand(1)

    restart()
    loop(finished := Script(output))
    assert (finished.batches, torch.rand(1)) == (0, after)
    torch.testing.assert_close(finished.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("loader", LOADERS)
def test_a_loop_goes_on_exactly_whatever_its_loader_draws_from(tmp_path, restart, caplog, loader):
    assert_recovers(lambda script: by_epochs(script, LOADERS[loader]), tmp_path, restart)
    assert ("persistent_workers" in caplog.text) >= (loader == "a persistent worker")
    assert "will not end with" not in caplog.text


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.parametrize(
    "loop",
    [
        without_epochs,
        accumulating_across_epochs,
        with_two_loaders,
        thawing,
        with_a_slower_optimizer,
        with_an_average_and_a_generator,
        shuffling_by_hand,
        counting_its_batches,
        evaluating_in_a_pass,
        with_whole_batches,
        changing_numbers_and_parts_of_a_dict,
        with_a_lazy_module,
        in_two_sessions,
    ],
)
def test_loops_of_many_shapes_go_on_exactly(tmp_path, restart, loop):
    assert_recovers(loop, tmp_path, restart)


def test_a_loader_that_is_in_the_session_is_not_read_again(tmp_path, restart):
    loaders = []

    def loop(script):
        loaders.append(loader := Counting())
        with script.session(loader=loader) as session:
            for _ in session.epochs(3):
                for batch in session.batches(loader):
                    script.learn(batch)

    assert_recovers(loop, tmp_path, restart)
    assert max(each.read for each in loaders[1:]) == 4


def test_sigterm_saves_and_ends_the_script_and_status_shows_where(tmp_path, restart):
    script = Script(tmp_path)

    def loop():
        with kt.Session(output=tmp_path, model=script.model, optimizer=script.optimizer, s=script.scheduler) as session:
            for _ in session.epochs(3):
                for batch in session.batches(DataLoader(DATA, 4)):
                    with contextlib.suppress(Exception):
                        script.learn(batch)
                    kt.report(loss=torch.tensor(0.5), note="text")
                    if session.iteration == 6:
                        os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        loop()
    status = json.loads((tmp_path / "session/status.json").read_text())
    assert status["progress"] | {"etaSeconds": 0} == {"iteration": 7, "iterations": 15, "epoch": 1, "etaSeconds": 0}
    assert (status["metrics"], status["checkpoint"][-3:]) == ({"loss": "0.5"}, "007")
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_a_finished_run_goes_on_for_more_epochs_as_if_it_had_been_planned_so(tmp_path, restart):
    by_epochs(expected := Script(None), LOADERS["its own generator"], 3)
    by_epochs(Script(tmp_path), LOADERS["its own generator"], 2)
    restart()
    by_epochs(script := Script(tmp_path), LOADERS["its own generator"], 3)
    assert script.batches == 5
    torch.testing.assert_close(script.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)


def test_a_run_that_broke_out_early_stays_finished(tmp_path, restart):
    def loop(script):
        with script.session() as session:
            for _ in session.epochs(9):
                for batch in session.batches(DataLoader(DATA, 4)):
                    script.learn(batch)
                break
        return script.batches, session.iteration

    assert loop(Script(tmp_path)) == (5, 5)
    restart()
    assert loop(Script(tmp_path)) == (0, 5)


@pytest.mark.parametrize("differ_in", ["data", "seed"])
@pytest.mark.parametrize("fault", [1, 7])
def test_a_script_that_skips_what_it_has_finished_gets_no_other_trainings_state(tmp_path, restart, differ_in, fault):
    def folds(output, done, fails_after=None):
        for fold in sorted({0, 1, 2} - done.keys()):
            script = Script(output, fails_after if fold == 1 else None, seed=fold * (differ_in == "seed"))
            if script.fails_after == 1:
                raise Fault  # Before its session has left any trace.
            loader = DataLoader(Subset(DATA, range(4 * fold * (differ_in == "data"), 20)), 4)
            by_epochs(script, lambda loader=loader: loader)
            done[fold] = script.model.state_dict()
        return done

    with pytest.raises(Fault):
        folds(tmp_path, done := {}, fault)
    restart()
    torch.testing.assert_close(folds(tmp_path, done), folds(None, {}), rtol=0, atol=0)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["session", "session-2", "session-3"]


def test_a_signal_after_the_last_step_still_ends_the_script(tmp_path):
    script = Script(tmp_path)

    def loop():
        with script.session() as session:
            for _ in session.epochs(1):
                script.learn(DATA[:])
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        loop()


def enumerating(script):
    with script.session() as session:
        for _, batch in enumerate(session.batches(DataLoader(DATA, 2))):
            script.learn(batch)


def with_a_new_optimizer(script):
    with script.session() as session:
        for _ in session.epochs(3):
            script.optimizer = torch.optim.SGD(script.model.parameters(), 0.1)
            for batch in session.batches(DataLoader(DATA, 4)):
                script.learn(batch)


def clamping(script):
    with script.session() as session:
        for _ in session.epochs(3):
            with torch.no_grad():
                script.model[0].weight.mul_(0.9)
            for batch in session.batches(DataLoader(DATA, 4)):
                script.learn(batch)


def unseeded(script):
    by_epochs(
        script, lambda: DataLoader(DATA, 4, collate_fn=lambda _: DATA[random.SystemRandom().sample(range(20), 9)])
    )


def leaving_out_the_scheduler(script):
    with script.session(scheduler={}) as session:
        for batch in session.batches(DataLoader(DATA, 2)):
            script.learn(batch)


@pytest.mark.parametrize(
    ("loop", "warning"),
    [
        (enumerating, "write batches(enumerate(loader))"),
        (with_a_new_optimizer, "No optimizer of the session has stepped"),
        (clamping, "changes weights before the first batch"),
        (unseeded, "gives another batch than before the restart"),
        (leaving_out_the_scheduler, "A StepLR is not in the session"),
    ],
)
def test_what_cannot_be_exact_is_named(tmp_path, restart, caplog, loop, warning):
    with pytest.raises(Fault):
        loop(Script(tmp_path, 7))
    restart()
    loop(Script(tmp_path))
    assert warning in caplog.text


def other_model(output):
    script = Script(output)
    script.model[3] = nn.Linear(8, 2)
    script.optimizer = torch.optim.AdamW(script.model.parameters(), 0.05)
    by_epochs(script)


def nested(output):
    with Script(output / "new").session() as session:
        list(zip(session.batches(DATA), session.batches(DATA), strict=True))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda output: by_epochs(Script(output, lr=0.01)), "optimizer: lr was 0.05 and is now 0.01"),
        (other_model, r"model.3.weight is \[1, 8\] there and \[2, 8\] here"),
        (lambda output: by_epochs(Script(output), lambda: [DATA[:4]]), "which now has fewer"),
        (lambda output: Script(output).session(counts={}).__enter__(), r"the saved run has \[.*and this one \['counts"),
        (lambda output: Script(output).session(step=0).__enter__(), "step is a int, which has no state_dict"),
        (lambda output: Script(output).session(model=nn.Linear(1, 1)).__enter__(), "of no module in the session"),
        (lambda output: by_epochs(Script(output / "new"), epochs=1) or nested(output), "called again during a pass"),
        (lambda output: next(Script(output).session().batches(DATA)), "Enter the session first"),
        (lambda output: kt.Session(output=output), "Say what the session keeps"),
        (lambda _: kt.Session(model=nn.Linear(1, 1), checkpoint=EACH_STEP), "nowhere to save"),
        (lambda output: kt.Session(output=output, checkpoint={"trigger": "min loss"}, a={}).__enter__(), "or time"),
    ],
)
def test_a_mistake_is_refused_by_name_and_loses_nothing(tmp_path, restart, mistake, words):
    with pytest.raises(Fault):
        by_epochs(Script(tmp_path, 8))
    restart()
    with pytest.raises(kt.MisconfigurationException, match=words):
        mistake(tmp_path)
    restart()
    by_epochs(script := Script(tmp_path))
    assert script.batches == 8


def test_a_damaged_checkpoint_is_passed_over(tmp_path, restart):
    by_epochs(expected := Script(None))
    with pytest.raises(Fault):
        by_epochs(Script(tmp_path, 8))
    [file] = tmp_path.glob("session/checkpoints/*007/rank-*")
    file.write_bytes(file.read_bytes()[::-1])
    by_epochs(script := Script(tmp_path))
    assert script.batches == 9
    torch.testing.assert_close(script.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)

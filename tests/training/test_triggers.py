"""Each table is run unbroken, and then with a resume after every iteration in turn."""

import itertools

import pytest

import kubetrain as kt
from kubetrain.api.codec import decode
from kubetrain.api.spec.training import Validation
from kubetrain.conformance.ranks import on_ranks
from tests.support.tasks import Line, at, sigterm_at

SCORES = [5, 6, None, 4, 4, float("nan"), 3.95, 9, 1]

# An epoch is three iterations, of 8, 8 and 4 samples. By the test's clock, an iteration takes 25 s.
TABLE = [
    ((1, "iteration"), [1, 2, 3, 4, 5, 6, 7, 8, 9]),
    ((4, "iteration"), [4, 8]),
    ("4 Iterations", [4, 8]),
    ((1, "epoch"), [3, 6, 9]),
    ("2 epochs", [6]),
    ((15, "sample"), [2, 5, 7, 9]),
    ("1 minute", [3, 5, 8]),
    ((100, "second"), [4, 8]),
    ("1 hour", []),
    ("at 2, 7 iterations", [2, 7]),
    ("at 17,18,41 samples", [3, 7]),
    ("once", [1]),
    ("min score", [1, 4, 7, 9]),
    ("MAX score", [1, 2, 8]),
    (lambda: kt.At([1, 3], "epoch"), [3, 9]),
    (lambda: kt.Once(), [1]),
    (lambda: kt.BestValue("score", min_delta=0.1), [1, 4, 9]),
    (lambda: at(5), [5]),
]


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now


class Timed(Line):
    clock = Clock()

    def compute_loss(self, batch):
        self.clock.now += 25
        return super().compute_loss(batch)


@kt.make_extension(priority=kt.PRIORITY_WRITER)
def score(trainer):
    if trainer.rank == 0 and SCORES[trainer.iteration - 1] is not None:
        kt.report(score=SCORES[trainer.iteration - 1])


def firings(trigger, stop=None, **settings):
    fired = []
    trainer = kt.Trainer(
        Timed, batch_size=8, epochs=3, extensions=[score, *([sigterm_at(stop)] if stop else [])], **settings
    )
    trainer.extend(lambda trainer: fired.append(trainer.iteration), trigger=trigger() if callable(trigger) else trigger)
    trainer.fit()
    return fired


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr("kubetrain.session.session.time", Timed.clock)


@pytest.mark.parametrize(("trigger", "expected"), TABLE, ids=range(len(TABLE)))
def test_a_trigger_fires_at_the_same_iterations_with_or_without_resumes(tmp_path, trigger, expected):
    assert firings(trigger) == expected
    assert list(itertools.chain(*(firings(trigger, stop, output=tmp_path) for stop in range(1, 10)))) == expected


@pytest.mark.slow
def test_all_ranks_decide_alike_though_their_clocks_differ_and_one_alone_reports():
    def on_a_rank():
        from kubetrain.session import session

        class Skewed(Clock):
            def monotonic(self):
                return Timed.clock.now * (1 + 9 * kt.Trainer(Line).rank)

        session.time = Skewed()
        return [firings(trigger) for trigger, _ in TABLE]

    assert on_ranks(on_a_rank, 2) == [[expected for _, expected in TABLE]] * 2


@pytest.mark.parametrize("text", [trigger for trigger, _ in TABLE if isinstance(trigger, str)])
def test_a_job_file_takes_each_text(text):
    assert decode(Validation, {"trigger": text}).trigger == text


@pytest.mark.parametrize("trigger", [(0, "iteration"), (1, "step"), (0.5, "epoch"), "often", 5, "at epochs", "min"])
def test_a_bad_trigger_is_refused_when_it_is_added(trigger):
    with pytest.raises(kt.MisconfigurationException, match="is not a trigger"):
        kt.Trainer(Line).extend(print, trigger=trigger)

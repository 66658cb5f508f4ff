import pytest

import kubetrain as kt
from tests.support.tasks import Line, crash_at, fit

INITIALIZING, RUNNING, FINISHED, INTERRUPTED = kt.TrainerState


@pytest.mark.parametrize(
    ("entering", "exiting", "set_inside", "during", "after"),
    [
        (None, None, None, INITIALIZING, INITIALIZING),
        (RUNNING, None, None, RUNNING, INITIALIZING),
        (RUNNING, FINISHED, None, RUNNING, FINISHED),
        (None, FINISHED, None, INITIALIZING, FINISHED),
        (None, None, FINISHED, INITIALIZING, INITIALIZING),
        (RUNNING, FINISHED, INTERRUPTED, RUNNING, INTERRUPTED),
        (RUNNING, None, INTERRUPTED, RUNNING, INTERRUPTED),
    ],
)
def test_the_decorator_moves_a_trainer(entering, exiting, set_inside, during, after):
    @kt.trainer_state(entering=entering, exiting=exiting)
    def method(trainer):
        seen, trainer.state = trainer.state, set_inside or trainer.state
        return seen

    trainer = kt.Trainer(Line)
    assert (method(trainer), trainer.state) == (during, after)


def test_the_decorator_only_calls_through_on_other_objects():
    class Other:
        state = "mine"

        @kt.trainer_state(entering=RUNNING, exiting=FINISHED)
        def method(self, value):
            return self.state, value

    other = Other()
    assert (other.method(3), other.state) == (("mine", 3), "mine")


def test_fit_runs_and_finishes_and_validate_leaves_the_state_alone():
    seen = []
    trainer = kt.Trainer(Line(evaluates=True), epochs=1, extensions=[lambda trainer: seen.append(trainer.state)])
    trainer.validate()
    assert trainer.state is INITIALIZING
    trainer.fit()
    trainer.test()
    assert (seen, trainer.state) == ([RUNNING], FINISHED)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt, SystemExit])
def test_an_exception_leaves_the_trainer_interrupted(error):
    def fail(trainer):
        raise error

    trainer = kt.Trainer(Line, epochs=1, extensions=[fail])
    with pytest.raises(error):
        trainer.fit()
    assert trainer.state is INTERRUPTED


def test_an_interrupted_trainer_can_fit_again_and_a_finished_one_does_not():
    trainer = kt.Trainer(Line, batch_size=8, epochs=2, extensions=[lambda trainer: None])
    errors = [RuntimeError()]

    def fail_once(trainer):
        if trainer.iteration == 2 and errors:
            raise errors.pop()

    trainer.extend(fail_once)
    with pytest.raises(RuntimeError):
        trainer.fit()
    trainer.fit()
    trainer.fit()
    assert (trainer.state, trainer.task.seen) == (FINISHED, fit().task.seen)


def test_the_error_is_the_users_own():
    with pytest.raises(RuntimeError, match=r"^crash$"):
        fit(extensions=[crash_at(1)])

"""Ways to start and end a fault of the storage at a certain point of a run."""

import contextlib
import logging
from pathlib import Path

from safetensors.torch import load_file

import kubetrain as kt
from tests.support.tasks import Noisy, assert_same, at, fit, log_of, weights_of


def after(iteration, action):
    """An extension. It comes before the built-in ones."""
    return kt.make_extension(at(iteration), f"after {iteration}", priority=1000)(lambda _: action())


@contextlib.contextmanager
def on_warning(text, action):
    """Takes the action at each warning with that text. Gives the list of those."""
    heard = []

    class Listener(logging.Handler):
        def emit(self, record):
            if text in record.getMessage():
                heard.append(record.getMessage())
                action()

    logging.getLogger("kubetrain").addHandler(listener := Listener(logging.WARNING))
    try:
        yield heard
    finally:
        logging.getLogger("kubetrain").removeHandler(listener)


def warnings_logged():
    """Gives the list of the trainer's warnings. Unlike `caplog`, it also works inside a rank."""
    return on_warning("", lambda: None)


def leftovers(output):
    hidden = [path for path in Path(output).rglob(".*") if path.name != ".fence.json"]
    return hidden + [path for path in Path(output).glob("checkpoints/*") if not (path / "manifest.json").exists()]


def assert_unharmed(output, task=Noisy, **settings):
    """The output is that of a run with no fault."""
    unbroken = fit(task, **settings)
    assert_same(load_file(Path(output, "model.safetensors")), weights_of(unbroken))
    assert [row["iteration"] for row in log_of(output)] == list(range(1, unbroken.iteration + 1))
    assert leftovers(output) == []

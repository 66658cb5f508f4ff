"""What every trainer has without being asked."""

import logging
from collections.abc import Mapping

from kubetrain.extensions.evaluation import Evaluation
from kubetrain.extensions.heartbeat import Heartbeat
from kubetrain.extensions.log import Log
from kubetrain.extensions.progress_bar import ProgressBar
from kubetrain.extensions.prometheus import Prometheus
from kubetrain.extensions.schedule import Schedule
from kubetrain.extensions.snapshot import Snapshot
from kubetrain.extensions.triggers import TriggerLike
from kubetrain.training.settings import Settings


def add_default_extensions(schedule: Schedule, settings: Settings, triggers: Mapping[str, TriggerLike]) -> None:
    schedule.add(Evaluation(), trigger=triggers.get("validation"), is_default=True)
    for extension in (Log(), ProgressBar(), Heartbeat(), Prometheus()):
        schedule.add(extension, is_default=True)
    if settings.output:
        schedule.add(Snapshot(), trigger=triggers.get("checkpoint"), is_default=True)


class _ToStandardError(logging.Handler):
    """Speaks only while the program has set up no logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers and logging.lastResort:
            logging.lastResort.emit(record)


def show_log() -> None:
    """A resume, or a checkpoint that was passed over, must not go unseen."""
    log = logging.getLogger("kubetrain")
    if not log.handlers:
        log.addHandler(_ToStandardError())
        log.setLevel(log.level or logging.INFO)

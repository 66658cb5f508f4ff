"""Where `report` goes during a script's session: into the job's status at a pace, and into the output's log."""

import contextlib
import logging
from typing import Any

from kubetrain.api.link import pulse
from kubetrain.reporting import Observation, Pace, report_file
from kubetrain.session.session import WorkerSession

_PAUSE_SECONDS = 0.5

log = logging.getLogger("kubetrain")


class Display(Observation):
    """The session counts the iterations and the epochs itself. What is no number gets a warning, as in any script."""

    def __init__(self, session: WorkerSession) -> None:
        super().__init__()
        self._session, self._pace, self._refused = session, Pace(_PAUSE_SECONDS), set[object]()
        self.knows_total = False
        self._unlogged: dict[str, Any] = {}

    def update(self, values: Any = (), /, **_: Any) -> None:
        pulse.tick()
        progress = self._session.progress
        for name, value in values.items():
            try:
                if name == "iterations":
                    with contextlib.suppress(ValueError, OverflowError):
                        progress.total, self.knows_total = max(int(value), 0), True
                elif name not in ("iteration", "epoch"):
                    progress.observation[name] = value
                    self._unlogged[name] = progress.observation.unread[name]
            except TypeError as error:
                if name not in self._refused:
                    log.warning(error)
                self._refused.add(name)

    def log_as(self, iteration: int, epoch: int) -> None:
        """What has been reported since the last call belongs to that iteration."""
        values, self._unlogged = self._unlogged, {}
        report_file.add(values | {"iteration": iteration, "epoch": epoch})

    def close(self) -> None:
        """What a finished loop has reported since is of its last iteration. Any other will do that work again."""
        if (progress := self._session.progress).finished:
            self.log_as(progress.position.iteration, progress.position.epoch)
        report_file.flush()

    def show(self, *, at_once: bool = False) -> None:
        if self._pace.is_due() or at_once:
            report_file.flush()
            self._session.publisher.status(self._session.output)
            self._session.publisher.metrics()

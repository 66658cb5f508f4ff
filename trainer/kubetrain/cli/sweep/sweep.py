"""Decides when a sweep's trials start, and which stop early."""

import secrets
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace

from kubetrain.api.errors import MisconfigurationException, did_you_mean
from kubetrain.api.status import Phase
from kubetrain.cli.sweep.space import Space
from kubetrain.cli.sweep.stopping import extended, is_poor
from kubetrain.cli.sweep.trial import Goal, Trial, TrialNotes, TrialRunner, TrialState
from kubetrain.job_files.job import JobFile, overridden


@dataclass(frozen=True)
class Sweep:
    runner: TrialRunner
    job: JobFile
    space: Space
    goal: Goal
    definition: str
    count: int
    parallel: int
    _: KW_ONLY
    stops_early: bool

    def run(self) -> Iterator[Trial]:
        """Until all trials are over. Gives a trial whenever its state changes."""
        trials = self.runner.trials
        shown = {number: _headline(each) for number, each in trials.items() if each.state is not TrialState.ACTIVE}
        for _ in self.runner.changes():
            self._check_metric()
            for trial in self._active() if self.stops_early else ():
                self._judge(trial)
            unmade = [number for number in range(self.count) if number not in trials]
            for number in unmade[: max(self.parallel - len(self._active()), 0)]:
                self._start(number)
            for number, trial in sorted(trials.items()):
                if shown.get(number) != (headline := _headline(trial)):
                    shown[number] = headline
                    yield trial
            if not (unmade or self._active()):
                return

    def _active(self) -> list[Trial]:
        return [each for each in self.runner.trials.values() if each.state is TrialState.ACTIVE]

    def _start(self, number: int) -> None:
        trials = list(self.runner.trials.values())
        settings = self.space.choose(number, trials, self.goal, self.count)
        token = trials[0].notes.token if trials else secrets.token_hex(4)
        notes = TrialNotes(number=number, settings=settings, definition=self.definition, token=token)
        self.runner.start(notes, overridden(self.job, settings))

    def _judge(self, trial: Trial) -> None:
        progress, score, notes, key = trial.status.progress, self.goal.score_of(trial), trial.notes, str(self.goal)
        is_running = trial.status.phase is Phase.RUNNING and not notes.stopped_early
        if not (is_running and progress and progress.iterations) or score is None:
            return
        curve = extended(before := notes.curves.get(key, []), progress.iteration / progress.iterations, score)
        if curve != before:
            others = [self._curve_of(each) for each in self.runner.trials.values() if each.notes.number != notes.number]
            stops = is_poor(curve, others)
            self.runner.note(replace(notes, curves=notes.curves | {key: curve}, stopped_early=stops), stops=stops)

    def _curve_of(self, trial: Trial) -> list[tuple[float, float]]:
        curve = trial.notes.curves.get(str(self.goal), [])
        return [*curve, (1.0, self.goal.result_of(trial))] if trial.state is TrialState.SUCCEEDED else curve

    def _check_metric(self) -> None:
        """A slip in its name should cost one trial, and not all."""
        trials, metric = self.runner.trials.values(), self.goal.metric
        finished = [each for each in trials if each.state is TrialState.SUCCEEDED]
        if finished and not any(metric in each.status.metrics for each in trials):
            names = list(finished[0].status.metrics)
            raise MisconfigurationException(
                f'--metric: {finished[0].name} has finished, and has not reported "{metric}".'
                f"{did_you_mean(metric, names)} It has: {', '.join(names) or 'nothing'}. With one of those, the same "
                "command goes on."
            )


def _headline(trial: Trial) -> tuple[str, str | None]:
    return trial.state_in_a_word, trial.status.reason if trial.state is TrialState.ACTIVE else None

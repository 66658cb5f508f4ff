"""A trainer's extensions, in the order in which they run.

For a rescue, no rank starts an extension of the user's before all have ended the one before. So a survivor is ahead of
a dead rank by one call at most, and knows which to make again: none is skipped, and no other is repeated.
"""

import itertools
import logging
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kubetrain.api.enums import TrainerState
from kubetrain.api.errors import MisconfigurationException
from kubetrain.data.seeds import derive, seed_device
from kubetrain.distributed.vote import Verdict
from kubetrain.plugins.plugin import is_ours
from kubetrain.session.session import WorkerSession
from kubetrain.session.waiting import CutShort
from kubetrain.training.extension import Extension
from kubetrain.training.triggers import Trigger, TriggerLike, firing_of, is_built_in, make_trigger

if TYPE_CHECKING:
    from kubetrain.training.trainer import Trainer

log = logging.getLogger("kubetrain")


@dataclass(slots=True)
class Entry:
    name: str
    extension: Any
    trigger: Trigger
    priority: float
    is_default: bool
    is_addition: bool
    """Whether it is of no default's class, and so might draw random numbers, stop the run or change the model."""
    has_own_trigger: bool = field(init=False)
    runs_at_end: bool = field(init=False)
    is_routine: bool = field(init=False)
    """Whether it is a default that is meant for every iteration and runs on each, and so needs no vote after it."""

    def __post_init__(self) -> None:
        self.has_own_trigger = not is_built_in(self.trigger)
        self.runs_at_end = getattr(self.extension, "runs_at_end", False)
        is_meant_for_all = not self.is_addition and type(self.extension).trigger == Extension.trigger
        self.is_routine = is_meant_for_all and firing_of(self.trigger) == firing_of(make_trigger(Extension.trigger))


class ExtensionList:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._need_shared_reports: set[str] = set()
        self._compared: set[str] = set()
        self._fires_alike = True
        self._has_changed = False
        self.cut_short: str | None = None
        """The extension that has started but not ended. It and those after it are still owed this iteration."""
        self.has_fired = True
        """Whether that one's trigger has been asked already."""
        self.unconfirmed: str | None = None
        """The extension that has ended on this rank, but may not have on another."""
        self._on_all_ranks: set[str] = set()
        self._kept_in_step: set[str] = set()

    def add(
        self,
        extension: Any,
        name: str | None = None,
        trigger: TriggerLike | None = None,
        priority: float | None = None,
        *,
        is_default: bool = False,
    ) -> None:
        """A user's extension takes the place of a default one of its class, and its trigger unless it has another."""
        if isinstance(extension, type) or not callable(extension):
            raise MisconfigurationException(
                f"{extension!r} is not an extension. Pass an instance of Extension, or a function of the trainer."
            )
        kept = []
        for each in self.entries:
            if not (each.is_default and isinstance(extension, type(each.extension))):
                kept.append(each)
            elif trigger is None and extension.trigger is each.extension.trigger:
                trigger = each.trigger
        default_classes = {type(each.extension) for each in self.entries if each.is_default}
        entry = Entry(
            _free_name(extension, name or getattr(extension, "name", None), {each.name for each in kept}),
            extension,
            make_trigger(getattr(extension, "trigger", Extension.trigger) if trigger is None else trigger),
            getattr(extension, "priority", Extension.priority) if priority is None else priority,
            is_default,
            is_addition=not is_default and type(extension) not in default_classes,
        )
        self.entries = sorted([*kept, entry], key=lambda each: -each.priority)
        self._has_changed = True

    def initialize(self, trainer: "Trainer") -> None:
        # A trigger of the user's own must see the same names on all ranks, to take the same decision.
        own = {each.name for each in self.entries if each.has_own_trigger and trainer.world_size > 1}
        self._need_shared_reports = own.intersection(*trainer.strategy.world.distinct(own).values())
        for hook in self._hooks("initialize"):
            hook(trainer)

    def vote(self, session: WorkerSession) -> Verdict:
        verdict = session.vote(new_extension=self._has_changed)
        self._fires_alike &= not verdict.new_extension  # The ranks' comparison no longer holds.
        self.unconfirmed = None
        return verdict

    @property
    def may_change_the_model_at_the_start(self) -> bool:
        return not all(map(is_ours, self._hooks("initialize")))

    @property
    def settled(self) -> int:
        """How many of the entries that all ranks have are known to be done with this iteration on all of them."""
        owed = self.unconfirmed or self.cut_short
        done = itertools.takewhile(lambda name: name != owed, (entry.name for entry in self.entries))
        return len(self._on_all_ranks.intersection(done))

    def run(self, trainer: "Trainer", *, is_last: bool, first: int = 0) -> bool:
        """Returns whether any rank may have something for a vote. All ranks get the same answer."""
        needs_vote = not self._fires_alike
        for entry in self.entries[first:]:
            self.cut_short, self.has_fired = entry.name, entry.is_routine
            if entry.is_routine:
                entry.extension.__call__(trainer)  # Python inlines the call of a method, but not of an object.
                continue
            if entry.has_own_trigger:
                if entry.name in self._need_shared_reports:
                    _share_reports(trainer)
                self._keep_step_with(entry, trainer)
                _seed(trainer, "trigger", entry)
            # The run's last evaluation comes in its turn, so that the extensions after it see the result.
            if entry.trigger(trainer) or (is_last and entry.runs_at_end):
                self.has_fired = True
                needs_vote |= entry.name in self._compared
                self._call(entry, trainer)
        self.cut_short, self.has_fired = None, True
        return needs_vote

    def catch_up(self, trainer: "Trainer", session: WorkerSession, *, is_last: bool) -> None:
        """Before the first iteration: finish the one that a stop or a fault cut short."""
        self._compare_with_other_ranks(trainer, keeps_in_step=bool(session.rescue) and trainer.world_size > 1)
        for entry in self.entries:
            if entry.name == self.unconfirmed:
                _seed(trainer, "extension", entry)
                entry.extension(trainer)
        for index, entry in enumerate(self.entries):
            if entry.name == self.cut_short:
                if self.has_fired:
                    self._call(entry, trainer)
                self.run(trainer, is_last=is_last, first=index + self.has_fired)
        self.cut_short = None
        self.vote(session)

    def run_at_end(self, trainer: "Trainer") -> None:
        """After a stop, which nobody knew of when their turn came."""
        for entry in self.entries:
            if entry.runs_at_end:
                entry.extension(trainer)

    def conclude(self, trainer: "Trainer", error: BaseException | None) -> BaseException | None:
        """Run every `on_error` if there is an error, then every `finalize`. Returns the first error."""
        calls = [(hook, (trainer, error, error.__traceback__)) for hook in self._hooks("on_error")] if error else []
        is_cut_short = False
        for hook, arguments in (*calls, *((hook, (trainer,)) for hook in self._hooks("finalize"))):
            try:
                hook(*arguments)
            except CutShort:
                is_cut_short = True
            except BaseException as another:
                if error:
                    log.error("An extension failed too, while the run was ending.", exc_info=another)
                error = error or another
        if is_cut_short:  # The next process finalizes again.
            trainer.state, trainer.progress.finished = TrainerState.INTERRUPTED, False
        return error

    def state_dict(self, *, for_memory: bool = False) -> dict[str, Any]:
        states: dict[str, Any] = {}
        for name, part, holder in self._stateful():
            give = getattr(holder, "_state_for_memory", None) if for_memory else None
            states.setdefault(name, {})[part] = (give or holder.state_dict)()
        return states

    def weights_written_after(self, iteration: int) -> list[str]:
        return [name for hook in self._hooks("_weights_written_after") for name in hook(iteration)]

    def load_state_dict(self, states: dict[str, Any]) -> None:
        """An extension that the checkpoint does not know starts fresh."""
        for name, part, holder in self._stateful():
            if part in states.get(name, {}):
                holder.load_state_dict(states[name][part])

    def _compare_with_other_ranks(self, trainer: "Trainer", *, keeps_in_step: bool) -> None:
        """Compare the ranks' extensions, so that `run` can tell with no collective when any rank needs a vote."""
        compared = [each for each in self.entries if not each.is_routine]
        firings = [(each.runs_at_end, firing_of(each.trigger)) for each in compared]
        # A plugin of the user's can act in any iteration.
        is_known = all(map(is_ours, trainer._parts.plugins)) and not any(each.has_own_trigger for each in compared)
        users = {each.name for each in compared if each.is_addition or each.has_own_trigger}
        names = {each.name for each in self.entries}
        by_rank = trainer.strategy.world.distinct((firings if is_known else None, names, users)).values()
        self._compared, self._has_changed = {each.name for each in compared}, False
        self._fires_alike = all(each == firings for each, _, _ in by_rank)
        self._on_all_ranks = set.intersection(*(each for _, each, _ in by_rank))
        self._kept_in_step = users.intersection(*(each for _, _, each in by_rank)) if keeps_in_step else set()

    def _call(self, entry: Entry, trainer: "Trainer") -> None:
        if not entry.has_own_trigger:  # The user's own may decide otherwise on each rank, so its wait came before it.
            self._keep_step_with(entry, trainer)
        if entry.is_addition:
            _seed(trainer, "extension", entry)
        entry.extension(trainer)
        if entry.name in self._kept_in_step:
            self.unconfirmed = entry.name

    def _keep_step_with(self, entry: Entry, trainer: "Trainer") -> None:
        is_default_evaluation = entry.runs_at_end and not entry.is_addition
        if trainer._session and (entry.name in self._kept_in_step or (self._kept_in_step and is_default_evaluation)):
            self.vote(trainer._session)

    def _hooks(self, name: str) -> list[Any]:
        return [hook for entry in self.entries if (hook := getattr(entry.extension, name, None)) is not None]

    def _stateful(self) -> Iterator[tuple[str, str, Any]]:
        for entry in self.entries:
            for part, holder in (("extension", entry.extension), ("trigger", entry.trigger)):
                if hasattr(holder, "state_dict"):
                    if not hasattr(holder, "load_state_dict"):
                        raise MisconfigurationException(f"The {part} of {entry.name} has no load_state_dict().")
                    yield entry.name, part, holder


def _free_name(extension: Any, chosen: str | None, taken: set[str]) -> str:
    if chosen in taken:
        raise MisconfigurationException(f'There is already an extension named "{chosen}". Give this one another name.')
    base = chosen or getattr(extension, "default_name", getattr(extension, "__name__", type(extension).__name__))
    candidates = (f"{base}_{number}" if number else str(base) for number in range(len(taken) + 1))
    return next(name for name in candidates if name not in taken)


def _seed(trainer: "Trainer", what: str, entry: Entry) -> None:
    """Seed an extension's call, so that it draws the same numbers if a later process makes up for it."""
    seed_device(derive(trainer._parts.settings.seed, what, trainer.iteration, entry.name), trainer.device)


def _share_reports(trainer: "Trainer") -> None:
    world, observation = trainer.strategy.world, trainer.observation
    if not world.all_have(zlib.crc32(repr(sorted(observation)).encode())):
        for of_rank in world.gather(dict(observation)):
            observation.update({name: value for name, value in of_rank.items() if name not in observation})

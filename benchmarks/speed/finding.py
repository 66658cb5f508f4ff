"""One line of the results."""

from typing import NamedTuple


class Finding(NamedTuple):
    measure: str
    ours: float
    theirs: float
    unit: str
    beside: str
    target: float | None = None
    """The highest ratio that passes."""

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    @property
    def holds(self) -> bool:
        return self.target is None or self.ours <= self.target * self.theirs

    def as_row(self) -> str:
        target = "" if self.target is None else f"{self.target:g}{'' if self.holds else ': MISSED'}"
        ours, theirs = (f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}" for value in self[1:3])
        cells = self.measure, f"{ours} {self.unit}", f"{self.beside}: {theirs} {self.unit}", f"{self.ratio:.3f}", target
        return f"| {' | '.join(cells)} |"


HEADER = "| Measure | kubetrain | Beside | Ratio | At most |\n|---|---|---|---|---|"

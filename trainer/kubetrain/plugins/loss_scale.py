"""Dynamic loss scaling, which keeps small fp16 gradients from rounding to zero."""

from dataclasses import dataclass

GROWTH_INTERVAL = 2000


@dataclass
class LossScale:
    """Lives on the host: every rank feeds it the same agreed verdict, so no device is read for it."""

    value: float = 2.0**16
    good_steps: int = 0

    def update(self, finite: bool) -> None:
        self.good_steps = self.good_steps + 1 if finite else 0
        if not finite:
            self.value = max(self.value / 2, 1.0)
        elif self.good_steps == GROWTH_INTERVAL:
            self.value, self.good_steps = self.value * 2, 0

"""Where this worker's time goes. None of it is saved."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from kubetrain.data.batches import Batch


@dataclass
class Meter:
    iterations: int = 0
    samples: int = 0
    data_seconds: float = 0.0
    update_seconds: float = 0.0
    saves: int = 0
    failed_saves: int = 0
    saved_at: float | None = None
    """When the output last held all progress, in seconds since 1970."""
    last_save_seconds: float | None = None
    last_pause_seconds: float | None = None
    pause_seconds: float = 0.0
    gradient_norms: dict[str, Tensor] | None = None
    """This iteration's, by objective. None unless an extension wants them measured."""

    def waiting_for(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        asked = time.monotonic()
        for batch in batches:
            self.data_seconds += time.monotonic() - asked
            yield batch
            asked = time.monotonic()

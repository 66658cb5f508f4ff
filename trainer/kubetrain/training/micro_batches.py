"""The micro-batch of a job that names none: an elastic job's is fixed once, and a lack of GPU memory halves it."""

import logging
from collections.abc import Iterable

from kubetrain.data.batches import Batches, Layout
from kubetrain.session.link import AgentLink
from kubetrain.session.progress import RunProgress
from kubetrain.training.assembly import Assembly

log = logging.getLogger("kubetrain")


def settle_micro_batch(parts: Assembly, progress: RunProgress) -> None:
    """After the restore, since the run's state has the size that it has come to."""
    if parts.settings.micro_batch_size:
        progress.micro_batch_size = None
        return
    link, world, layout = AgentLink.current, parts.strategy.world, parts.train_batches.layout
    size, full_size = progress.micro_batch_size, link and link.full_size
    if full_size:
        size = size or -(-layout.batch_size * world.size // (layout.devices * full_size))
    asked = min(filter(None, (each.micro_batch_size for each in link.ledger.faults)), default=None) if link else None
    if asked and asked <= (size or asked):
        size = asked
        if world.rank == 0:
            log.warning(
                f"A GPU ran out of memory, so a micro-batch now has {size} sample(s) at most. The batch is the same, "
                "but random draws are not. Set microBatchSize to choose."
            )
    progress.micro_batch_size = world.broadcast(size, 0) if link else size
    evaluated = (each for stage in parts.early_stages for each in parts.evaluation_batches(stage).values())
    resize_micro_batches(parts, (parts.train_batches, *evaluated), progress.micro_batch_size)


def resize_micro_batches(parts: Assembly, sets: Iterable[Batches], size: int | None) -> None:
    for batches in sets:
        if size and (parts.is_elastic or size < batches.layout.largest):
            batches.layout.resize(size)


def prepare_for_less_memory(parts: Assembly, layout: Layout) -> None:
    """A pass has failed. Tell the link what is to follow, in case that was for lack of GPU memory."""
    if (link := AgentLink.current) is None:
        return
    if layout.largest == 1:
        link.out_of_memory_advice = "One sample is too much. Use activationCheckpointing, a sharded strategy or bf16."
    elif parts.loss_gathers or parts.loss_gathers_by_itself:
        link.out_of_memory_advice = "The loss needs the whole batch in one pass. Lower batchSize, or use more devices."
    elif parts.settings.micro_batch_size:
        link.out_of_memory_advice = f"Lower microBatchSize from {layout.largest}, which keeps the batch as it is."
    else:
        link.smaller_micro_batch = -(-layout.largest // 2)

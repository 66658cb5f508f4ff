"""Which folder of the output is a session's, since a script may train several times, as for the folds of its data.

The order would not tell: a restarted script may skip what it has finished. So each folder has a key, which stands for
the training's settings, seed, data and first weights. A session takes the first folder with its key, or else a new one.
"""

import json
import logging
import re
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kubetrain.scripts.generators import parts_of
from kubetrain.scripts.replay import digest_of_sample
from kubetrain.session.last_save import newest_checkpoint
from kubetrain.state.checkpoints import Checkpoints
from kubetrain.state.shards import own_shard
from kubetrain.state.storage import open_storage

KEY_FILE = "key"
_LARGEST_CHOSEN_SEED = 2**32
"""torch draws a much larger one for a script that sets none."""
_MOST_ITEMS = 1024

log = logging.getLogger("kubetrain")


def folder_of(output: str, number: int) -> str:
    return f"{output.rstrip('/')}/session{f'-{number}' if number > 1 else ''}"


def key_of(identity: Mapping[str, str], loaders: Iterable[object], weights: Sequence[Tensor]) -> bytes:
    """With no `weights`, it is the start of the key that they would give, and fits that.

    No sample is read, as that could draw, or open a file that a loader worker must open for itself.
    """
    parts = [(path, part) for loader in loaders for path, part in parts_of(loader)]
    data = [vars(part).get(name) for _, part in parts for name in ("indices", "_fingerprint")]
    data += [value for _, part in parts if isinstance(value := vars(part).get("dataset"), list | tuple | Tensor)]
    data += [each for path, part in parts if path.endswith("dataset") for each in vars(part).values() if _is_data(each)]
    seed = torch.initial_seed() if torch.initial_seed() < _LARGEST_CHOSEN_SEED else None
    digests = sorted({digest_of_sample(each, _MOST_ITEMS) for each in data})
    key = f"{zlib.crc32(json.dumps([identity, seed, digests]).encode()):08x}"
    first = [] if seed is None else [own_shard("", each.data).values for each in weights[:: len(weights) // 8 + 1]]
    return (f"{key}-{digest_of_sample(first):08x}" if first else key).encode()


def number_for(output: str, key: bytes, finished: Collection[int], *, is_first: bool) -> int:
    """On rank 0. `finished` are the numbers of this process's earlier sessions, and it `is_first` with none at all."""
    found = (re.fullmatch(r"session(?:-([0-9]+))?", name) for name in open_storage(output).names_in(""))
    numbers = sorted(int(each[1] or 1) for each in found if each)
    keys = {each: open_storage(folder_of(output, each)).read_if_there(KEY_FILE) for each in numbers}
    if fitting := [each for each in numbers if (keys[each] or key).startswith(key) and each not in finished]:
        return fitting[0]
    if is_first and numbers == [1] and not has_finished(folder_of(output, 1)):
        return 1  # The script's only training so far. Whatever differs is then refused, or warned of, by name.
    number = max([*numbers, *finished], default=0) + 1
    if is_first and numbers:
        log.warning(
            f"No training in {output} has this one's settings, seed and data, so it begins anew, in "
            f"{folder_of(output, number)}."
        )
    return number


def _is_data(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | Mapping)


def has_finished(folder: str) -> bool:
    manifest = newest_checkpoint(Checkpoints(open_storage(folder)))
    return manifest is not None and bool(manifest.state.get("script", {}).get("is_end"))

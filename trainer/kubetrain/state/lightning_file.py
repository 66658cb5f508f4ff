"""The weights in a Lightning `.ckpt`, read without importing or running anything that the file names.

Such a file is a pickle, whose hyper-parameters can be objects of any class. torch's restricted unpickler reads it, and
is given an inert stand-in for each name that it does not know.
"""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kubetrain.state.manifest import Damaged
from kubetrain.state.shards import Box

CKPT_SUFFIX = ".ckpt"
_WAY_OUT = "If you trust it, load it yourself and save its state_dict with safetensors."


class MappedTensor(NamedTuple):
    """It stays in the file's pages, of which a rank touches only those that it needs."""

    values: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def read(self, box: Box) -> Tensor:
        return self.values[box.within(Box.of_whole(self.shape))]


def weights_in(path: Path) -> Mapping[str, Any]:
    """The file's `state_dict`. Raises Damaged if that cannot be had safely."""
    if path.is_dir():
        raise Damaged("it is a sharded checkpoint, which is a folder. Consolidate it into one file first.")
    if not zipfile.is_zipfile(path):
        raise Damaged("it is truncated, or was not written by torch.save of torch 1.6 or later.")
    made: list[tuple[Any, str]] = []
    try:
        unknown = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_stand_in(name, made), name) for name in unknown]):
            contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (
        pickle.UnpicklingError,
        EOFError,
        RuntimeError,
        TypeError,
        ValueError,
        LookupError,
        AttributeError,
    ) as error:
        # The rest of torch's message advises turning the restriction off.
        reason = re.search(r"(?:WeightsUnpickler error:\s*|(?=Trying to load))(.+)", str(error))
        said = reason[1] if reason else str(error).partition("\n")[0]
        raise Damaged(f"it cannot be read without running code from it ({said:.200}). {_WAY_OUT}") from None
    weights = contents.get("state_dict") if isinstance(contents, Mapping) else None
    if not (isinstance(weights, Mapping) and weights and all(isinstance(name, str) for name in weights)):
        raise Damaged("it has no state_dict, so it is no checkpoint of Lightning's.")
    classes = {id(each): name for each, name in made}
    for name, value in weights.items():
        if found := _stand_in_within(value, classes):
            raise Damaged(f"{name} in its state_dict needs {found}, which is not imported for a file. {_WAY_OUT}")
    return weights


def _stand_in(name: str, made: list[tuple[Any, str]]) -> type:
    """It takes the place of a class or a function, and forgets whatever it is given."""
    # The unpickler puts items only into the plain containers.
    is_mapping, is_sequence = name.lower().endswith("dict"), name.lower().endswith(("list", "deque"))

    class StandIn:
        def __new__(cls, *_: Any, **__: Any) -> Any:
            made.append((OrderedDict() if is_mapping else [] if is_sequence else object.__new__(cls), name))
            return made[-1][0]

        def __setstate__(self, state: Any) -> None:
            pass

    made.append((StandIn, name))
    return StandIn


def _stand_in_within(value: Any, classes: Mapping[int, str]) -> str | None:
    if id(value) in classes:
        return classes[id(value)]
    items = [*value, *value.values()] if isinstance(value, dict) else value
    inside = items if isinstance(items, list | tuple | set) else ()
    return next(filter(None, (_stand_in_within(each, classes) for each in inside)), None)

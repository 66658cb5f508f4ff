"""A fine-tuning set as a dataset of packed rows.

At the start the ranks each tokenise an equal range of its bytes, and share only the documents' lengths. So a bad row is
found before any training, the run's length is known, and the packing is the same at any size. A document is tokenised
again when it is trained on.
"""

import array
import bisect
import logging
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch.utils.data import Dataset

from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.link import pulse
from kubetrain.huggingface.encoding import CUT_SHORT, BadRow, Document, Encoder
from kubetrain.huggingface.rows import RowFile

_ENTRY = numpy.dtype(
    [("file", "i4"), ("offset", "i8"), ("piece", "i4"), ("number", "i4"), ("length", "i4"), ("checksum", "u4")]
)
"""Of a document: where its row is, the row's piece, which of that piece's it is, and its tokens' count and checksum."""
_PACKED_AT_ONCE = 4096
_MOST_HELD_OUT = 1000

log = logging.getLogger("kubetrain")


class Packs(Dataset[list[Document]]):
    def __init__(self, files: Sequence[RowFile], encoder: Encoder, entries: numpy.ndarray, length: int | None) -> None:
        """With no `length`, each document is by itself."""
        self._files, self._encoder = files, encoder
        order, starts = array.array("q"), array.array("q", [0])
        for pack in _best_fit(entries["length"], length) if length else ([each] for each in range(len(entries))):
            order.extend(pack)
            starts.append(len(order))
        self._entries, self._starts = entries[numpy.asarray(order)], starts

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> list[Document]:
        return [self.document(number) for number in range(self._starts[index], self._starts[index + 1])]

    @property
    def document_count(self) -> int:
        return len(self._entries)

    @property
    def checksum(self) -> int:
        return zlib.crc32(self._entries["checksum"].tobytes())

    def document(self, number: int) -> Document:
        file, offset, piece, of_piece, _, checksum = self._entries[number].tolist()
        try:
            pieces = self._encoder.pieces(self._files[file].line_at(offset))[piece : piece + 1]
            found = [each for encode in pieces for each in encode()[0]][of_piece : of_piece + 1]
        except BadRow:
            found = []
        if [each.checksum for each in found] != [checksum]:
            raise MisconfigurationException(f"{self._files[file].place_of(offset)} has changed since the run began.")
        return found[0]


def index_of(files: Sequence[RowFile], encoder: Encoder) -> numpy.ndarray:
    """An entry for each document, in the files' order. All ranks must call this."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    shares: list[Any] = [_scan(files, encoder, rank, ranks)] * ranks
    if ranks > 1:
        dist.all_gather_object(shares, shares[0])
    parts, remarks, problems = zip(*shares, strict=True)
    for problem in filter(None, problems):
        raise MisconfigurationException(problem)
    if not len(entries := numpy.concatenate(parts)):
        is_cut = any(CUT_SHORT in each for each in remarks)
        why = "the prompts alone are longer than params.length" if is_cut else "there are no rows"
        raise MisconfigurationException(
            f"There is nothing to learn in {', '.join(each.name for each in files[:3])}: {why}."
        )
    for remark in sorted(set().union(*remarks)) if rank == 0 else ():
        found = [each[remark] for each in remarks if remark in each]
        count, (_, file, offset) = sum(each[0] for each in found), found[0]
        log.warning(f"{count} row(s) {remark}. The first is {files[file].place_of(offset)}.")
    return entries


def held_out_apart(entries: numpy.ndarray, share: float) -> tuple[numpy.ndarray, numpy.ndarray]:
    """What is trained on, and whole rows that are not."""
    rows = numpy.cumsum((entries["piece"] == 0) & (entries["number"] == 0)) - 1
    count = min(round(share * (rows[-1] + 1)), _MOST_HELD_OUT, rows[-1])
    is_held = numpy.isin(rows, _shuffled(rows[-1] + 1)[:count])
    return entries[~is_held], entries[is_held]


def _scan(
    files: Sequence[RowFile], encoder: Encoder, rank: int, ranks: int
) -> tuple[numpy.ndarray, dict[str, list[int]], str]:
    """This rank's entries, each remark's count with its first file and offset, and what is wrong with a bad row."""
    sizes = [each.path.stat().st_size for each in files]
    start, stop = (sum(sizes) * each // ranks for each in (rank, rank + 1))
    entries, remarks = [], dict[str, list[int]]()
    for number, (file, size) in enumerate(zip(files, sizes, strict=True)):
        for offset, line in file.lines_between(max(start, 0), stop) if start < size and stop > 0 else ():
            try:
                for piece, encode in enumerate(encoder.pieces(line)):
                    documents, own_remarks = encode()
                    for at, each in enumerate(documents):
                        entries.append((number, offset, piece, at, len(each.tokens), each.checksum))
                    for remark in own_remarks:
                        remarks.setdefault(remark, [0, number, offset])[0] += 1
                    pulse.tick()
            except BadRow as error:
                return numpy.empty(0, _ENTRY), {}, f"{file.place_of(offset)}: {error}"
        start, stop = start - size, stop - size
    return numpy.array(entries, _ENTRY), remarks, ""


def _shuffled(count: int) -> numpy.ndarray:
    """The same in every run, so that runs with other seeds are judged on the same rows."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu").numpy()


def _best_fit(lengths: numpy.ndarray, most: int) -> Iterator[list[int]]:
    """The longest first, each into the fullest pack that has room. No document is split."""
    order = _shuffled(len(lengths))
    for start in range(0, len(order), _PACKED_AT_ONCE):
        packs: list[list[int]] = []
        rooms: list[tuple[int, int]] = []
        chosen = order[start : start + _PACKED_AT_ONCE]
        for negated, number in sorted(zip((-lengths[chosen]).tolist(), chosen.tolist(), strict=True)):
            if (at := bisect.bisect_left(rooms, (-negated, 0))) < len(rooms):
                room, pack = rooms.pop(at)
            else:
                room, pack = most, len(packs)
                packs.append([])
            packs[pack].append(number)
            bisect.insort(rooms, (room + negated, pack))
        yield from packs
        pulse.tick()

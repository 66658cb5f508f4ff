"""Puts and reads shards in the files of one folder: a checkpoint's, or the one that a survivor leaves with its agent.

A store exists once its manifest does, and that is written last. No byte is used before its checksum has been compared.
"""

import functools
import gzip
import hashlib
import json
import math
import uuid
import zlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kubetrain.api.errors import MisconfigurationException
from kubetrain.api.link import pulse
from kubetrain.state.manifest import CRC_BYTES, Damaged, Manifest, Record, Tiling, record_order, record_seed
from kubetrain.state.plan import Holding, Mark, Read, plan_restore
from kubetrain.state.shards import Box, Shard, own_shard
from kubetrain.state.storage import Bytes, Storage

FORMAT = 2
MANIFEST_FILE = "manifest.json"
BOX_BYTES = 32 * 2**20
"""A box is read and checked whole, so this bounds what a resized rank reads beyond its own part."""
_REQUESTS_AT_ONCE = 4


@dataclass(frozen=True)
class Store:
    storage: Storage
    folder: str
    is_durable: bool = True
    """Whether its files must outlive the machine. If not, no write waits for a disk."""

    @property
    def location(self) -> str:
        return f"{self.storage.location}/{self.folder}"

    def put(self, file: str, shards: Sequence[Shard]) -> tuple[dict[str, Tiling], str]:
        """Returns what the file holds, and a digest of it. Each box goes to the host only when its turn comes."""
        tiling_of, digest = functools.cache(functools.partial(_tiling_of, file)), hashlib.sha256(file.encode())
        tilings = {each.key: tiling_of(each.values.dtype, each.shape, each.box) for each in shards}
        boxes = [(each, box) for each in shards for _, box in tilings[each.key].boxes]

        def records() -> Iterator[Bytes]:
            for shard, box in sorted(boxes, key=lambda each: record_order(each[0].key, each[0].values.dtype, each[1])):
                data = bytes_of(box.part_of(shard.values, shard.box))
                crc32 = zlib.crc32(data, record_seed(file, shard.key, box)).to_bytes(CRC_BYTES, "little")
                digest.update(crc32)
                yield from (data, crc32)
                if not self.is_durable:
                    pulse.tick()  # A survivor must show life. A save in the background must not hide a hang.

        if boxes:
            self.write(file, records())
        return tilings, digest.hexdigest()

    def commit(self, manifest: Manifest) -> set[str]:
        """Returns the names of all the files that the store now consists of."""
        index = f"index-{uuid.uuid4().hex[:8]}.json.gz"
        self.write(index, [manifest.to_index()])
        self.write(MANIFEST_FILE, [json.dumps({"format": FORMAT, "index": index}).encode()])
        return {MANIFEST_FILE, index, *manifest.files}

    def write(self, file: str, chunks: Iterable[Bytes]) -> None:
        self.storage.write(f"{self.folder}/{file}", chunks, must_be_new=not self.is_durable)

    def manifest(self) -> Manifest | None:
        """None if the store was never completed."""
        if (data := self.storage.read_if_there(f"{self.folder}/{(file := MANIFEST_FILE)}")) is None:
            return None
        try:
            document = json.loads(data)
            if document["format"] > FORMAT:
                raise MisconfigurationException(
                    f"The checkpoint is in format {document['format']}, and this kubetrain reads up to {FORMAT}. "
                    "Upgrade kubetrain."
                )
            if document["format"] == 1:
                return Manifest.from_format_1(document)
            return Manifest.from_index(self._bytes(file := document["index"].replace("/", "")))
        except (ValueError, KeyError, TypeError, AttributeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise Damaged(f"{file} cannot be read ({type(error).__name__}: {error})") from error

    def read(self, manifest: Manifest, reads: Mapping[str, Sequence[Read]], targets: Mapping[str, Shard]) -> None:
        """Fill the targets, from those of the reads whose files the manifest lists."""
        records_in = functools.cache(manifest.records_in)
        uses: dict[tuple[str, Record], list[tuple[str, Read, int]]] = defaultdict(list)
        for key, of_key in reads.items():
            for read in (each for each in of_key if each.file in manifest.files):
                record = records_in(read.file)[key, read.stored]
                uses[read.file, record._replace(start=0)].append((key, read, record.start))
        for place, data in self._checked(uses):
            for key, (_, _, stored, part), start in uses[place]:
                target, dtype = targets[key], manifest.tensors[key].dtype
                values = torch.frombuffer(data, dtype=dtype, count=stored.numel, offset=start).view(stored.sizes)
                part.part_of(target.values, target.box).copy_(part.part_of(values, stored))
            pulse.tick()

    def read_whole(self, manifest: Manifest, keys: Iterable[str]) -> dict[str, Tensor]:
        tilings = {key: manifest.tensors[key] for key in keys}
        tensors = {key: torch.empty(each.shape, dtype=each.dtype, device="cpu") for key, each in tilings.items()}
        boxes = {key: Box.of_whole(each.shape) for key, each in tilings.items()}
        if (plan := plan_restore([Holding(Mark(manifest.iteration), manifest.tensors)], boxes)) is None:
            raise Damaged("its boxes do not cover its tensors")
        self.read(manifest, plan.reads, {key: own_shard(key, each) for key, each in tensors.items()})
        return tensors

    def verify(self, manifest: Manifest) -> None:
        for file in manifest.files:
            deque(self._checked({(file, each._replace(start=0)) for each in manifest.records_in(file).values()}), 0)

    def _checked(self, records: Iterable[tuple[str, Record]]) -> Iterator[tuple[tuple[str, Record], bytearray]]:
        """Neighbours come in one request, and a few requests run ahead, which bounds the memory."""
        requests: list[tuple[str, list[Record]]] = []
        for file, record in sorted(records):
            last_file, run = requests[-1] if requests else ("", [])
            is_next = last_file == file and run[-1].offset + run[-1].size == record.offset
            if is_next and record.offset + record.size - run[0].offset <= BOX_BYTES:
                run.append(record)
            else:
                requests.append((file, [record]))
        under_way: deque[Future[list[Any]]] = deque()
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
            for number, request in enumerate(requests, start=1):
                under_way.append(threads.submit(self._fetch, *request))
                while len(under_way) > (_REQUESTS_AT_ONCE if number < len(requests) else 0):
                    yield from under_way.popleft().result()

    def _fetch(self, file: str, records: list[Record]) -> list[tuple[tuple[str, Record], bytearray]]:
        start, size = records[0].offset, sum(each.size for each in records)
        if len(data := memoryview(self._bytes(file, start, size))) != size:
            raise Damaged(f"{file} is truncated")
        # Each in memory of its own, which is aligned for any type.
        found = [((file, each), bytearray(data[each.offset - start :][: each.size])) for each in records]
        if any(zlib.crc32(own, each.seed) != each.crc32 for (_, each), own in found):
            raise Damaged(f"{file} does not match its checksum")
        return found

    def _bytes(self, file: str, start: int = 0, size: int | None = None) -> bytes:
        """Only what is missing or changed is damage. An outage must not send a job back to an older checkpoint."""
        try:
            return self.storage.read(f"{self.folder}/{file}", start, size)
        except FileNotFoundError:
            raise Damaged(f"{file} is missing") from None


def _tiling_of(file: str, dtype: torch.dtype, shape: tuple[int, ...], box: Box) -> Tiling:
    most, row = BOX_BYTES // dtype.itemsize, math.prod(box.sizes[1:])
    step = most // row * row if 0 < row <= most else most
    runs = (box.run(start, min(start + step, box.numel)) for start in range(0, box.numel, step))
    return Tiling(dtype, shape, tuple((file, each) for run in runs for each in run))


def bytes_of(values: Tensor) -> memoryview:
    is_as_stored = type(values) is Tensor and values.is_cpu and values.is_contiguous()
    if not is_as_stored or values.is_conj() or values.is_neg():
        values = torch.empty(values.shape, dtype=values.dtype, device="cpu").copy_(values)
    return values.as_strided([values.numel()], [1]).view(torch.uint8).numpy().data

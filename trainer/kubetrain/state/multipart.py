"""Uploads a large file to S3 in parts, several at a time. s3fs's own files send one part after another."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from kubetrain.state.storage import Bytes

MOST_PARTS = 10_000
LEAST_PART_BYTES = 16 * 2**20
_MOST_PART_BYTES = 5 * 2**30
_PARTS_AT_ONCE = 4


def part_bytes(number: int, size: int | None) -> int:
    """Counted from 0. Where the file's size is unknown, the parts double often enough for S3's largest file."""
    wanted = -(-size // MOST_PARTS) if size else LEAST_PART_BYTES << number // (MOST_PARTS // 12)
    return min(max(wanted, LEAST_PART_BYTES), _MOST_PART_BYTES)


def parts_of(chunks: Iterable[Bytes], size: int | None) -> Iterator[bytes]:
    """At least one, which may be empty."""
    pieces: list[Bytes] = []
    number, room = 0, part_bytes(0, size)
    for chunk in (memoryview(each) for each in chunks):
        while len(chunk) > room:
            yield b"".join([*pieces, chunk[:room]])
            number += 1
            pieces, chunk, room = [], chunk[room:], part_bytes(number, size)
        pieces.append(chunk)
        room -= len(chunk)
    yield b"".join(pieces)


def upload(files: Any, path: str, parts: Iterable[bytes]) -> None:
    """`files` is s3fs's file system. Only a few parts are in memory at once."""
    bucket, _, key = path.partition("/")
    target = {"Bucket": bucket, "Key": key}
    target["UploadId"] = files.call_s3("create_multipart_upload", **target)["UploadId"]

    def send(number: int, part: bytes) -> dict[str, Any]:
        answer = files.call_s3("upload_part", **target, PartNumber=number, Body=part)
        return {"PartNumber": number, "ETag": answer["ETag"]}

    try:
        sent, under_way = [], deque[Future[dict[str, Any]]]()
        with ThreadPoolExecutor(_PARTS_AT_ONCE) as threads:
            for number, part in enumerate(parts, start=1):
                under_way.append(threads.submit(send, number, part))
                if len(under_way) == _PARTS_AT_ONCE:
                    sent.append(under_way.popleft().result())
            sent += [each.result() for each in under_way]
        files.call_s3("complete_multipart_upload", **target, MultipartUpload={"Parts": sent})
    except BaseException:
        with contextlib.suppress(Exception):
            files.call_s3("abort_multipart_upload", **target)
        raise


def abort_unfinished(files: Any, root: str) -> None:
    """No listing shows their parts, and yet they are paid for. Other folders may be other runs' outputs."""
    bucket, _, prefix = f"{root}/".partition("/")
    for each in files.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix).get("Uploads", []):
        folder, slash, _ = each["Key"].removeprefix(prefix).partition("/")
        if not slash or folder in ("checkpoints", "export"):
            files.call_s3("abort_multipart_upload", Bucket=bucket, Key=each["Key"], UploadId=each["UploadId"])

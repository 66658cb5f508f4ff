"""The folder that `Task.export` fills. On a disk it is the real one, as an export may use what lies beside it.

From the start of an export until its checkpoint is marked as finished, a note lists what the folder held before. So
whoever finds the note can remove what an unfinished export has added, and nothing else.
"""

import contextlib
import json
import tempfile
from pathlib import Path

from kubetrain.state.checkpoints import Checkpoints
from kubetrain.state.storage import FULL_ERRNOS, Storage

EXPORT_FOLDER = "export"
_NOTE_FILE = ".exporting.json"


def begin_export(storage: Storage, iteration: int) -> Path:
    note = {"iteration": iteration, "earlier": storage.names_in(EXPORT_FOLDER)}
    storage.write(_NOTE_FILE, [json.dumps(note).encode()])
    (folder := storage.local_copy(EXPORT_FOLDER, fetch=False)).mkdir(exist_ok=True)
    return folder


def raise_if_full(folder: Path) -> None:
    """An export that ends on a full disk may be cut short with no error, as `torch.save` of torch 2.9 leaves it."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(b"1")
    except OSError as error:
        if error.errno in FULL_ERRNOS:
            raise OSError(error.errno, f"{error.strerror}, so the export may not be whole", str(folder)) from None


def keep_export(storage: Storage) -> None:
    storage.remove(_NOTE_FILE)


def remove_unfinished_export(storage: Storage) -> None:
    if (data := storage.read_if_there(_NOTE_FILE)) is None:
        return
    note = json.loads(data)
    if Checkpoints(storage).ending(note["iteration"]) is None:
        for name in set(storage.names_in(EXPORT_FOLDER)).difference(note["earlier"]):
            storage.remove(f"{EXPORT_FOLDER}/{name}")
        with contextlib.suppress(OSError):  # Only if it is empty, and no mount or link.
            storage.local_copy(EXPORT_FOLDER, fetch=False).rmdir()
    storage.remove(_NOTE_FILE)

"""The folder that `Task.export` fills. On a disk it is the real one, as an export may use what lies beside it.

While an export is unfinished, a mark lists what the folder held before. So whoever finds the mark can remove what that
export has added, and nothing else.
"""

import contextlib
import json
from pathlib import Path

from kubetrain.state.storage import Storage

EXPORT_FOLDER = "export"
_MARK_FILE = ".exporting.json"


def begin_export(storage: Storage) -> Path:
    undo_export(storage)
    storage.write(_MARK_FILE, [json.dumps(storage.names_in(EXPORT_FOLDER)).encode()])
    (folder := storage.local_copy(EXPORT_FOLDER, fetch=False)).mkdir(exist_ok=True)
    return folder


def finish_export(storage: Storage) -> None:
    storage.publish(EXPORT_FOLDER)
    storage.remove(_MARK_FILE)


def undo_export(storage: Storage) -> None:
    """If there is an unfinished one."""
    if (mark := storage.read_if_there(_MARK_FILE)) is None:
        return
    earlier = json.loads(mark)
    for name in set(storage.names_in(EXPORT_FOLDER)).difference(earlier):
        storage.remove(f"{EXPORT_FOLDER}/{name}")
    if not earlier:
        with contextlib.suppress(OSError):  # It may be a mount, or a link to another volume.
            storage.local_copy(EXPORT_FOLDER, fetch=False).rmdir()
    storage.remove(_MARK_FILE)

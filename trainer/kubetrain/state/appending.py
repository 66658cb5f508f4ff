"""Files that grow, such as the log.

What is added stays in memory until it has been written, and what a failed write has left is cut off before the next.
So however often the storage fails, each file ends up with every byte once.
"""

import threading
from collections import deque
from collections.abc import Callable

from kubetrain.state.storage import Storage


class GrowingFile:
    def __init__(self, storage: Storage, name: str, on_loss: Callable[[str], None]) -> None:
        """`on_loss` hears the name if someone has deleted what was written."""
        self._storage, self._name, self._on_loss = storage, name, on_loss
        self.unwritten: deque[bytes] = deque()
        """Any thread may add to it."""
        self._size: int | None = None
        self._may_be_torn = False
        self._writing = threading.Lock()

    def flush(self) -> None:
        with self._writing:
            if not (chunks := self.unwritten.copy()):
                return
            with self._storage.local_copy(self._name).open("ab") as file:
                size = file.tell()
                if self._size is not None and size < self._size:
                    self._on_loss(self._name)
                elif self._size is not None and self._may_be_torn:
                    size = file.truncate(self._size)
                self._size, self._may_be_torn = size, True
                size += file.write(b"".join(chunks))
            self._size, self._may_be_torn = size, False
            for _ in chunks:
                self.unwritten.popleft()

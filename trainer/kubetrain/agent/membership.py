"""The file through which the operator tells an agent of its peers. It can change at any time."""

import json
from pathlib import Path

from kubetrain.api.assignment import MEMBERSHIP_FILE, Membership
from kubetrain.api.codec import decode
from kubetrain.api.errors import FieldError


class MembershipFile:
    def __init__(self, folder: Path) -> None:
        self._path, self._text = folder / MEMBERSHIP_FILE, b""

    def read_if_changed(self) -> Membership | None:
        """None also while the file is missing or half written."""
        try:
            if (text := self._path.read_bytes()) == self._text:
                return None
            membership = decode(Membership, json.loads(text), lenient=True)
        except (OSError, ValueError, FieldError):
            return None
        self._text = text
        return membership

"""What GNU tar says about a folder that a job was writing to while it was packed."""

import os
import re
from dataclasses import dataclass
from pathlib import PurePosixPath

_REMARK = re.compile(
    rb"tar: (?P<name>\..*): (?:(?P<changed>file changed as we read it)|(?P<shrank>File shrank by .*)"
    rb"|File removed before we read it|(?:Warning: )?Cannot \w+: No such file or directory|socket ignored)"
)
_SUMMARY = b"tar: Exiting with failure status due to previous errors"
_LOG = re.compile(r"\.(jsonl|log|out|err)$|\.tfevents\.|(^|/)(metrics\.csv|log[^/]*\.txt)$")


@dataclass(frozen=True)
class TarReport:
    changed: set[str]
    """Files whose copy may be part old and part new, and folders. A log that has not shrunk is taken to have grown."""
    is_harmless: bool
    """Whether changes and removals are all that tar has complained of."""

    @classmethod
    def of(cls, said: bytes) -> "TarReport":
        lines = [line for line in said.split(b"\n") if line.startswith(b"tar: ") and line != _SUMMARY]
        remarks = [(found, _unescaped(found["name"])) for line in lines if (found := _REMARK.fullmatch(line))]
        changed = {name for found, name in remarks if found["shrank"] or (found["changed"] and not _LOG.search(name))}
        return cls(changed, is_harmless=0 < len(remarks) == len(lines))


def _unescaped(name: bytes) -> str:
    """In the C locale, tar writes a name as C would, and a colon as `\\:`."""
    plain = re.sub(rb"\\([0-3][0-7]{2}|.)", lambda m: bytes([int(m[1], 8)]) if len(m[1]) == 3 else m[1], name)
    return str(PurePosixPath(os.fsdecode(plain)))

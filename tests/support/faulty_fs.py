"""`python3 faulty_fs.py BACKING MOUNT FAULTS`: a FUSE mount of a folder, which fails as the file FAULTS says.

Each of its lines has an errno, and patterns for the operation and the path. The kernel caches nothing, and no file is
kept open, so that the folder's own file system can be made read-only at any time. Debian's Python runs this.
"""

import os
import sys
from fnmatch import fnmatch
from pathlib import Path

from fusepy import FUSE, Operations

BACKING, MOUNT, FAULTS = sys.argv[1:]
ATTRIBUTES = ("st_mode", "st_nlink", "st_uid", "st_gid", "st_size", "st_atime", "st_mtime", "st_ctime")


class Faulty(Operations):
    def __call__(self, operation, path, *arguments):
        if path is None:  # A file is being closed that was replaced or removed while it was open.
            return 0
        for number, operations, paths in map(str.split, Path(FAULTS).read_text().splitlines()):
            if fnmatch(operation, operations) and fnmatch(path, paths) and operation not in ("init", "destroy"):
                raise OSError(int(number), os.strerror(int(number)))
        return super().__call__(operation, BACKING + path, *arguments)

    chmod, mkdir, rmdir, unlink, utimens = map(staticmethod, (os.chmod, os.mkdir, os.rmdir, os.unlink, os.utime))

    def getattr(self, path, handle=None):
        about = os.lstat(path)
        return {name: getattr(about, name) for name in ATTRIBUTES}

    def readdir(self, path, handle):
        return [".", "..", *(each.name for each in Path(path).iterdir())]

    def rename(self, path, target):
        Path(path).replace(BACKING + target)

    def create(self, path, mode):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode))
        return 0

    def truncate(self, path, size, handle=None):
        os.truncate(path, size)

    def read(self, path, size, offset, handle):
        with Path(path).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), size, offset)

    def write(self, path, data, offset, handle):
        with Path(path).open("r+b", buffering=0) as file:
            return os.pwrite(file.fileno(), data, offset)


# Without hard_remove, FUSE itself would leave hidden files behind in an outage.
OPTIONS = dict.fromkeys(("foreground", "allow_other", "big_writes", "hard_remove"), True)
FUSE(Faulty(), MOUNT, attr_timeout=0, entry_timeout=0, **OPTIONS)

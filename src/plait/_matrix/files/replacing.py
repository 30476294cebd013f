"""Writes a file so that its name has, at every moment, either all of the old content or all of the new."""

import errno
import os
import secrets
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO


def replace_file(path: Path, write: Callable[[IO[bytes]], None]) -> None:
    try:
        old = path.stat()
    except FileNotFoundError:
        old = None
    if old and not stat.S_ISREG(old.st_mode):  # a pipe or a device has no content to keep, and must stay what it is
        with open(path, "wb") as file:
            return write(file)
    if old and not os.access(path, os.W_OK):  # renaming would ask only the folder
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".plait-{secrets.token_hex(8)}.tmp")  # the target's own name may be the longest
    try:
        # The system applies the umask to a new file. One that replaces another is private until it has that one's mode.
        with open(temporary, "xb", opener=partial(os.open, mode=0o600 if old else 0o666)) as file:
            write(file)
            file.flush()
            if old:
                _copy_permissions(old, temporary)
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise


def _copy_permissions(old: os.stat_result, path: Path) -> None:
    if sys.platform != "win32":
        with suppress(OSError):  # only a member may choose the group, and only root the owner
            os.chown(path, -1, old.st_gid)
            os.chown(path, old.st_uid, -1)
    os.chmod(path, stat.S_IMODE(old.st_mode))

"""Compiled code on disk, where a damaged file counts as a missing one."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("PLAIT_CACHE_DIR") or os.path.join(caches, "plait"))


def read_cached(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, record = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return record if hashlib.sha256(record).digest() == digest else None


def write_cached(path: Path, record: bytes) -> None:
    with contextlib.suppress(OSError):  # an unwritable cache only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(record).digest() + record)
        os.replace(file.name, path)

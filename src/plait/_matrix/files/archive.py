"""Finds the matrix in a tar archive, in one pass and in memory.

SuiteSparse's archives hold NAME/NAME.mtx or NAME/NAME.rb, beside companions such as NAME/NAME_b.mtx.
"""

import io
import re
import tarfile
from collections.abc import Callable
from pathlib import PurePosixPath

from plait._errors import InvalidValueError
from plait._matrix.building.foreign import RawMatrix
from plait._matrix.files.errors import listing, naming
from plait._matrix.files.source import Source
from plait._runtime.memory import require_host_memory

_SUFFIX = re.compile(r"\.(mtx|mm|rb|hb|[rcip][suhzr][ae]|mat|npz)(\.gz|\.bz2)?$", re.IGNORECASE)
_VECTORS = ("b", "x", "coord")  # right-hand sides, solutions and coordinates


def is_tar(head: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "replace")
    except tarfile.HeaderError:
        return False
    return True


def read_tar(source: Source, is_matrix: Callable[[bytes], bool], read: Callable[[Source], RawMatrix]) -> RawMatrix:
    files: list[PurePosixPath] = []
    candidates: list[PurePosixPath] = []
    held: dict[PurePosixPath, bytes] = {}  # in case that no file is named after its folder
    found, size = None, 0
    with tarfile.open(fileobj=source, mode="r|", bufsize=1 << 16) as archive:
        for member in archive:
            path, size = PurePosixPath(member.name), size + member.size
            require_host_memory(size, f"inflating it as far as {path}")
            source.expect(member.size)
            if not member.isfile() or path.name.startswith("._"):  # macOS adds such a file for each real one
                continue
            files.append(path)
            content = Source(archive.extractfile(member))
            # By its suffix too, so that a damaged matrix is refused, and no companion is read in its place.
            if _is_vector(path) or not (_SUFFIX.search(path.name) or is_matrix(content.head)):
                continue
            candidates.append(path)
            content.expect(member.size)
            if found is None and _is_named_after_folder(path):
                held.clear()
                with naming(str(path)):
                    found = read(content)
            elif found is None:
                held[path] = content.take(member.size)
    source.skip()  # the checksum comes last
    path = _the_matrix(candidates, files)
    if found is not None:
        return found
    with naming(str(path)):
        return read(Source(io.BytesIO(held.pop(path))))


def _the_matrix(candidates: list[PurePosixPath], files: list[PurePosixPath]) -> PurePosixPath:
    if not candidates:
        only = f", only {listing([*map(str, files)])}" if files else ""
        raise InvalidValueError(f"the archive holds no matrix{only}")
    best = [path for path in candidates if _is_named_after_folder(path)]
    if not best:
        shortest = min(candidates, key=lambda path: len(_stem(path)))
        prefix = f"{shortest.parent / _stem(shortest)}_"
        best = [path for path in candidates if not str(path).startswith(prefix)]
    if len(best) > 1:
        raise InvalidValueError(
            f"the archive holds several matrices: {listing(sorted(map(str, best)))}. "
            f"Pass the one that you want, as in tarfile.open(path).extractfile({str(min(best))!r})."
        )
    return best[0]


def _stem(path: PurePosixPath) -> str:
    return _SUFFIX.sub("", path.name) if _SUFFIX.search(path.name) else path.stem


def _is_named_after_folder(path: PurePosixPath) -> bool:
    return _stem(path) == path.parent.name


def _is_vector(path: PurePosixPath) -> bool:
    return _stem(path) in (f"{path.parent.name}_{kind}" for kind in _VECTORS)

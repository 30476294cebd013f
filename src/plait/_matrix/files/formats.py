"""Tells a file's format by its first bytes, and hands it to that format's reader."""

import bz2
import gzip
import re
from collections.abc import Callable
from functools import partial

from plait._errors import InvalidValueError
from plait._matrix.building.foreign import RawMatrix
from plait._matrix.files.archive import is_tar, read_tar
from plait._matrix.files.boeing import is_boeing, read_boeing
from plait._matrix.files.market import read_market
from plait._matrix.files.market_header import is_market
from plait._matrix.files.matlab import is_matlab, is_matlab_4, read_matlab, read_matlab_4
from plait._matrix.files.npz import is_zip, read_npz
from plait._matrix.files.source import Source

_MOST_WRAPPINGS = 4  # a .tar.gz of .mtx.gz files has three, and a browser may add one
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")
_READERS: list[tuple[Callable[[bytes], bool], Callable[[Source], RawMatrix]]] = [
    (is_zip, read_npz),
    (is_matlab, read_matlab),
    (is_matlab_4, read_matlab_4),
    (is_boeing, read_boeing),
    (is_market, read_market),
]


def read_any(source: Source, wrappings: int = 0) -> RawMatrix:
    if wrappings > _MOST_WRAPPINGS:
        raise InvalidValueError(f"it is packed more than {_MOST_WRAPPINGS} times over; unpack it first")
    head, read_inner = source.head, partial(read_any, wrappings=wrappings + 1)
    if is_tar(head):
        return read_tar(source, _is_matrix, read_inner)
    if (is_gzip := head.startswith(b"\x1f\x8b")) or _BZIP2.match(head):
        with (gzip.open if is_gzip else bz2.open)(source) as file:
            return read_inner(Source(file, source))
    # Matrix Market's banner may come after any amount of blank space, so its reader has the last word.
    return next((read for fits, read in _READERS if fits(head)), read_market)(source)


def _is_matrix(head: bytes) -> bool:
    return any(fits(head) for fits, _ in _READERS)

"""The banner and the size line of a Matrix Market file."""

import re
from dataclasses import dataclass

from plait._errors import InvalidValueError
from plait._matrix.files.text import BLANK, Text

_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*%%?matrixmarket\s", re.IGNORECASE)
BLANK_OR_COMMENTS = re.compile(r"(?:\s++|%.*+)*+")
_BANNER = "%%MatrixMarket matrix coordinate real general"
_WORDS = {
    "object": ("matrix",),
    "format": ("coordinate", "array"),
    "field": ("real", "double", "float", "integer", "unsigned-integer", "complex", "pattern"),
    "symmetry": ("general", "symmetric", "skew-symmetric", "hermitian"),
}


@dataclass(frozen=True)
class Header:
    format: str
    field: str
    symmetry: str
    shape: tuple[int, int]
    entries: int  # the lines that must follow


def is_market(head: bytes) -> bool:
    return bool(_START.match(head))


def read_header(text: Text) -> Header:
    text.skip(BLANK)
    line = text.line().strip()
    banner, *words = line.lower().split() or [""]
    if banner not in ("%%matrixmarket", "%matrixmarket"):
        raise InvalidValueError(
            f"a Matrix Market file is UTF-8 text that starts like {_BANNER!r}, but this starts with {line[:40]!r}. "
            "Nor is it a Harwell-Boeing, Rutherford-Boeing, .mat or .npz file. plait unpacks gzip, bzip2 and tar; "
            "unpack any other archive first."
        )
    if len(words) != len(_WORDS):
        raise InvalidValueError(f"the banner {line[:100]!r} must have five words, like {_BANNER!r}")
    for word, (role, known) in zip(words, _WORDS.items(), strict=True):
        if word not in known:
            raise InvalidValueError(f"the banner's {role} is {word[:40]!r}, but plait reads only {', '.join(known)}")
    _, format, field, symmetry = words
    if (format, field) == ("array", "pattern"):
        raise InvalidValueError("the banner says 'array pattern', but an array must have values")

    text.skip(BLANK_OR_COMMENTS)
    line, number = text.line().strip(), text.lines
    names = ["rows", "columns", "entries"] if format == "coordinate" else ["rows", "columns"]
    sizes = line.partition("%")[0].split()
    if len(sizes) != len(names) or not all(re.fullmatch(r"[0-9]{1,18}", size) for size in sizes):
        found = f"line {number} is {line[:60]!r}" if line else "the file ends: it is truncated"
        raise InvalidValueError(f"the size line must give the {', '.join(names)} as whole numbers, but {found}")
    rows, columns, *stated = map(int, sizes)
    if symmetry != "general" and rows != columns:
        raise InvalidValueError(f"a {symmetry} matrix must be square, but line {number} says {rows} x {columns}")
    triangle = rows * (rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
    entries = stated[0] if stated else rows * columns if symmetry == "general" else triangle
    return Header(format, field, symmetry, (rows, columns), entries)

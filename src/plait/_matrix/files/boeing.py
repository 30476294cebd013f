"""Harwell-Boeing files, and Rutherford-Boeing's, which differ only in having no right-hand sides.

A header of four or five lines is followed by the arrays of CSC, counted from 1. `scipy.io.hb_read` takes only real
unsymmetric matrices whose fields do not touch.
"""

import re
from typing import NamedTuple

import numpy as np

from plait._errors import InvalidValueError
from plait._matrix.building.foreign import RawMatrix
from plait._matrix.files.fortran import Format, parse_format, read_indices, read_reals
from plait._matrix.files.source import Source
from plait._matrix.files.symmetry import mirrored
from plait._matrix.files.text import BLANK, Text
from plait._runtime.arrays import Array

_START = re.compile(rb"[^\n]*\n[ \t]*\d+(?:[ \t]+\d+){2,4}\b[^\n]*\n[ \t]*[rcipq][suhzr][ae]\s", re.IGNORECASE)
_COUNT = re.compile(r"(?<!\S)[0-9]{1,18}(?!\S)")
_FORMAT = re.compile(r"\((?:[^()]|\([^()]*\))*\)")
_SYMMETRIES = {"U": "general", "R": "general", "S": "symmetric", "H": "hermitian", "Z": "skew-symmetric"}
_NUMBERS_A_VALUE = {"R": 1, "I": 1, "C": 2, "P": 0, "Q": 0}  # the values of Q are in another file
_LONG_LINE = 256


class Header(NamedTuple):
    numbers_a_value: int
    symmetry: str
    shape: tuple[int, int]
    entries: int
    formats: list[Format]  # of the column starts, the row indices and the values, as far as the file has them
    right_hand_lines: int


def is_boeing(head: bytes) -> bool:
    return bool(_START.match(re.sub(rb"\r\n?", b"\n", head)))


def read_boeing(source: Source) -> RawMatrix:
    text = Text(source)
    numbers_a_value, symmetry, shape, entries, formats, right_hand_lines = _read_header(text)
    source.expect_matrix(shape, entries, symmetry != "general")
    source.expect((shape[1] + right_hand_lines) * _LONG_LINE)

    starts = read_indices(text, formats[0], shape[1] + 1, "column starts")
    _check_starts(starts, entries)
    rows = read_indices(text, formats[1], entries, "row indices") if entries else np.empty(0, np.int64)
    columns = np.repeat(np.arange(shape[1]), np.diff(starts))
    if (outside := (rows < 1) | (rows > shape[0])).any():
        at = outside.argmax()
        raise InvalidValueError(
            f"entry {at + 1}, in column {columns[at] + 1}, has the row {rows[at]}. "
            f"The matrix is {shape[0]} x {shape[1]}, and indices count from 1."
        )
    count = entries * numbers_a_value
    values = read_reals(text, formats[2], count, "values") if count else np.ones(entries)
    _read_rest(text, right_hand_lines)
    values = values.view(complex) if numbers_a_value == 2 else values
    return RawMatrix("coo", *mirrored(rows - 1, columns, values, symmetry), shape)


def _read_header(text: Text) -> Header:
    _, line_counts, kind, format_line = (text.line() for _ in range(4))
    if not format_line.endswith("\n"):
        raise InvalidValueError("the file ends within its Harwell-Boeing header: it is truncated")
    code, *words = kind.upper().split()
    if code[2] == "E":
        raise InvalidValueError(
            f"its type {code} is elemental: it holds finite elements, and plait reads only assembled matrices. "
            "Assemble it first; SuiteSparse serves its elemental matrices assembled."
        )
    if len(words) < 3 or not all(map(_COUNT.fullmatch, words[:3])):
        raise InvalidValueError(
            f"line 3 must give the type and the numbers of rows, columns and entries, but is {kind.strip()[:80]!r}"
        )
    rows, columns, entries = map(int, words[:3])
    numbers_a_value, symmetry = _NUMBERS_A_VALUE[code[0]], _SYMMETRIES[code[1]]
    if symmetry != "general" and rows != columns:
        raise InvalidValueError(f"a {symmetry} matrix must be square, but line 3 says {rows} x {columns}")

    names = ["column starts", "row indices", "values"][: 1 if not entries else 3 if numbers_a_value else 2]
    formats = [*map(parse_format, _FORMAT.findall(format_line)[: len(names)])]
    if len(formats) < len(names):
        raise InvalidValueError(
            f"line 4 must give the formats of the {', '.join(names)}, but is {format_line.strip()[:80]!r}"
        )
    right_hand_lines = sum(map(int, _COUNT.findall(line_counts[:72])[4:5]))
    if right_hand_lines:
        text.line()  # it describes them
    return Header(numbers_a_value, symmetry, (rows, columns), entries, formats, right_hand_lines)


def _check_starts(starts: Array, entries: int) -> None:
    if starts[0] != 1 or starts[-1] != entries + 1:
        raise InvalidValueError(
            f"the column starts run from {starts[0]} to {starts[-1]}, but must run from 1 to {entries + 1}, "
            f"since the header promises {entries} entries"
        )
    if (falls := starts[1:] < starts[:-1]).any():
        at = falls.argmax()
        raise InvalidValueError(f"column {at + 1} starts at entry {starts[at]}, but the next one at {starts[at + 1]}")


def _read_rest(text: Text, right_hand_lines: int) -> None:
    """Reads to the end, where a compressed file has its checksum."""
    while right_hand_lines and text.chunk():
        pass
    text.skip(BLANK)
    if line := text.line():
        raise InvalidValueError(
            f"line {text.lines} is {line.strip()[:80]!r}, but the matrix has ended, and the header announces no "
            "right-hand sides. If the file holds several matrices, split it."
        )

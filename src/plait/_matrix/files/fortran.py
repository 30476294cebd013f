"""Reads numbers as a Fortran format such as (1P,4D20.12) lays them out, a chunk of lines at a time.

The fields become the rows of an array of characters. With their digits blanked to 0, millions of them have a few
distinct forms. Only those are matched against the grammar, and each that NumPy would misread is rewritten as a whole.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from plait._errors import InvalidValueError
from plait._matrix.files.overflow import BEYOND_FLOAT64
from plait._matrix.files.text import Text
from plait._runtime.arrays import Array

_FORMAT = re.compile(
    r"\((?:(?P<scale>[-+]?\d{1,2})P,?)?(?:(?P<groups>[1-9]\d*)?\()?(?:(?P<gap>\d{1,2})X,)?"
    r"(?:(?P<inner_scale>[-+]?\d{1,2})P,?)?(?P<repeat>[1-9]\d*)?(?P<letter>E[SN]|[IEDFG])(?P<width>[1-9]\d?)"
    r"(?:\.(?P<decimals>\d{1,2}))?(?:E\d)?\)?\)"
)
_TO_FORM = bytes.maketrans(b"123456789", b"000000000")
_TO_PLAIN = bytes.maketrans(b"dDqQe\0", b"EEEEE?")
_REAL = re.compile(rb" *(?P<digits>[-+]?(?:0+\.?0*|\.0+))(?P<mark>E[-+ ]?|[-+])?(?P<exponent>(?(mark)0{1,9}))")
_NOT_FINITE = re.compile(rb" *[-+]?(?:inf|infinity|nan)", re.IGNORECASE)
_BEFORE_MINUS = re.compile(rb"(E[-+]\d+|NAN|INF)(?=-)")
_WHOLE_EXPONENT = re.compile(rb"E[-+]\d\d$")
_WIDEST = 400  # the digits of the largest float64, and some
_CARD, _CARD_DATA = 80, 72


class Format(NamedTuple):
    text: str
    per_line: int
    width: int
    decimals: int  # in a number that has no point
    scale: int  # a number that has no exponent was multiplied by this power of ten
    is_integer: bool


def parse_format(text: str) -> Format:
    if not (match := _FORMAT.fullmatch(text.upper().replace(" ", ""))):
        raise InvalidValueError(
            f"the format {text[:40]} is not one that plait reads: one repeated field, like (16I5) or (1P,4D20.12)"
        )
    per_line, is_integer = int(match["groups"] or 1) * int(match["repeat"] or 1), match["letter"] == "I"
    width = int(match["width"]) + (0 if match["repeat"] else int(match["gap"] or 0))
    if is_integer:
        return Format(text, per_line, width, 0, 0, True)
    scale = int(match["inner_scale"] or match["scale"] or 0)
    return Format(text, per_line, width, int(match["decimals"] or 0), scale, False)


class _Unreadable(Exception):
    """The field at this position holds no number of its kind."""

    def __init__(self, position: int, cause: str) -> None:
        self.position, self.cause = position, cause


def read_indices(text: Text, format: Format, count: int, what: str) -> Array:
    return np.concatenate([np.empty(0, np.int64), *_chunks(text, format, count, what, _indices)])


def read_reals(text: Text, format: Format, count: int, what: str) -> Array:
    return np.concatenate([np.empty(0), *_chunks(text, format, count, what, _reals)])


def _chunks(
    text: Text, format: Format, count: int, what: str, convert: Callable[[Array, Format], Array]
) -> Iterator[Array]:
    done = 0
    while done < count:
        first_line, chunk = text.lines + 1, text.chunk(-((done - count) // format.per_line))
        if not chunk:
            raise InvalidValueError(
                f"the header promises {count} {what}, but the file ends after {done}: it is truncated"
            )
        plain = chunk.removesuffix("\n").encode("ascii", "replace").translate(_TO_PLAIN)
        lines, is_ended = [*map(bytes.rstrip, plain.split(b"\n"))], chunk.endswith("\n")
        wanted, fault = min(len(lines) * format.per_line, count - done), None
        for fields, meant in _layouts(lines, format, wanted, is_ended):
            try:
                numbers = convert(fields, meant)
                break
            except _Unreadable as error:
                fault = fault or (
                    f"number {done + error.position + 1} of the {what}, on line "
                    f"{first_line + error.position // format.per_line}, is "
                    f"{fields[error.position].tobytes().decode().strip()[:80]!r}, which {error.cause}"
                )
        else:
            raise InvalidValueError(fault or _misfit(lines, first_line, format, wanted, what, is_ended))
        yield numbers
        done += wanted


def _layouts(lines: list[bytes], format: Format, count: int, is_ended: bool) -> Iterator[tuple[Array, Format]]:
    """Gives each way to cut the lines into `count` fields, the format's own first, and the format that then holds."""
    per_line, width = format.per_line, format.width
    if (fields := _columns(lines, per_line, width, count)) is not None:
        yield fields, format
    if per_line * width <= _CARD_DATA and all(len(line) == _CARD for line in lines):  # cards, numbered at the right
        cards = [line[:_CARD_DATA].rstrip() for line in lines]
        if (fields := _columns(cards, per_line, width, count)) is not None:
            yield fields, format
    # scipy.io.hb_write makes its real fields one narrower than it says. A line that was cut can be as long, but
    # has lost its exponent.
    fields = _columns(lines, per_line, width - 1, count) if count > 1 and not format.is_integer else None
    if fields is not None and (is_ended or _WHOLE_EXPONENT.search(lines[-1])):
        yield fields, format
    # Other programs just leave spaces, and mean 12 by 12. There, only a line end shows that the last number is whole.
    if is_ended:
        words = _BEFORE_MINUS.sub(rb"\1 ", b" ".join(lines)).split()
        if len(words) == count and (width := max(map(len, words))) <= _WIDEST:
            aligned = np.strings.rjust(np.array(words), width)
            yield aligned.view(np.uint8).reshape(count, width), format._replace(decimals=0)


def _columns(lines: list[bytes], per_line: int, width: int, count: int) -> Array | None:
    joined = b"".join(lines)
    if len(joined) != count * width or not width or set(map(len, lines[:-1])) - {per_line * width}:
        return None
    return np.frombuffer(joined, np.uint8).reshape(count, width)


def _misfit(lines: list[bytes], first_line: int, format: Format, count: int, what: str, is_ended: bool) -> str:
    """Describes the first line that has neither the length nor the words for its share of `count` numbers."""
    for at, line in enumerate(lines):
        wanted = min(format.per_line, count - at * format.per_line)
        if len(line) not in (wanted * format.width, wanted * (format.width - 1)) and len(line.split()) != wanted:
            break
    advice = "Is the file truncated, or its header wrong?"
    if not is_ended:
        advice = "The file has no last line end, so it looks truncated. If it is whole, end its last line."
    found = line.decode()[:100]
    return f"line {first_line + at} is {found!r}, but must hold {wanted} of the {what}, as {format.text}. {advice}"


def _indices(fields: Array, format: Format) -> Array:
    numbers, has_begun, is_wrong = np.zeros(len(fields), np.int64), *np.zeros((2, len(fields)), bool)
    for characters in np.ascontiguousarray(fields.T):
        digits = characters - np.uint8(ord("0"))
        is_digit = digits < 10
        is_wrong |= ~is_digit & (has_begun | ((characters != ord(" ")) & (characters != ord("+"))))
        is_wrong |= numbers >= 10**17
        has_begun |= is_digit
        numbers *= 10
        numbers += digits * is_digit
    if (is_wrong := is_wrong | ~has_begun).any():
        raise _Unreadable(int(is_wrong.argmax()), "is no index: those are whole numbers from 1, of up to 18 digits")
    return numbers


def _reals(fields: Array, format: Format) -> Array:
    words = _strings(fields)
    forms = np.frombuffer(fields.tobytes().translate(_TO_FORM), words.dtype)
    values, is_plain, is_literal = np.empty(len(words)), np.ones(len(words), bool), np.zeros(len(words), bool)
    for form in dict.fromkeys(forms.tolist()):
        if _NOT_FINITE.fullmatch(form):
            is_literal |= forms == form
            continue
        if not (match := _REAL.fullmatch(form)):
            raise _Unreadable(int((forms == form).argmax()), "is no number. Values are written like -1.5E-02.")
        mark = match["mark"]
        shift = (0 if b"." in form else format.decimals) + (0 if mark else format.scale)
        if shift or mark in (b"+", b"-", b"E "):
            chosen = forms == form
            values[chosen], is_plain[chosen] = _rewritten(fields[chosen], match, shift).astype(float), False
    values[is_plain] = words[is_plain].astype(float)
    if (overflows := np.isinf(values) & ~is_literal).any():
        raise _Unreadable(int(overflows.argmax()), BEYOND_FLOAT64)
    return values


def _rewritten(fields: Array, form: re.Match[bytes], shift: int) -> Array:
    """Gives numbers of one form with an exponent that NumPy reads. Dividing by ten afterwards would round twice."""
    exponents = np.zeros(len(fields), np.int64)
    if mark := form["mark"]:
        exponents = _strings(fields[:, form.start("exponent") :]).astype(np.int64) * (-1 if b"-" in mark else 1)
    digits = _strings(fields[:, : form.end("digits")])
    return np.strings.add(np.strings.add(digits, b"E"), (exponents - shift).astype("S12"))


def _strings(fields: Array) -> Array:
    return np.ascontiguousarray(fields).view(f"S{fields.shape[1]}")[:, 0]

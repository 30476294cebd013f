"""Checks every line of a Matrix Market body, and rewrites it in the plain form that SciPy reads right.

SciPy stops at the first character that it does not know and drops the rest of the line: it reads 1.5D-2 as
1.5, and 1,5 as 1. Here all digits are blanked to 0, which leaves a few distinct forms among millions of
lines, and only those are matched against the grammar.
"""

import re
from collections.abc import Iterator

from plait._errors import InvalidValueError
from plait._matrix.files.market_header import BLANK_OR_COMMENTS, Header
from plait._matrix.files.text import Text

_TO_FORM = bytes.maketrans(b"123456789", b"000000000")
_TO_PLAIN = bytes.maketrans(b"dD\t\f\v", b"ee   ")
_COMMENT = re.compile(rb"%[^\n]*")
_LEADING_PLUS = re.compile(rb"(?<![^ \n])\+(?=[0-9.iInN])")
_BLANK_LINES = re.compile(rb"\n[ \n]*\n")
_INDEX = rb"0{1,18}"
_REAL = rb"-?(?:(?:0+(?:\.0*)?|\.0+)(?:e[-+]?0+)?|inf|infinity|nan)"


def plain_chunks(text: Text, header: Header) -> Iterator[tuple[bytes, int]]:
    """Gives chunks that have one entry on each line, and the number of those."""
    names, grammar = _grammar(header)
    entries = 0
    while True:
        text.skip(BLANK_OR_COMMENTS)
        first_line = text.lines + 1
        if not (original := text.chunk()):
            break
        chunk = (original if original.endswith("\n") else original + "\n").encode().translate(_TO_PLAIN)
        if b"%" in chunk:
            chunk = _COMMENT.sub(b"", chunk)
        if b" +" in chunk or b"\n+" in chunk or chunk.startswith(b"+"):
            chunk = _LEADING_PLUS.sub(b"", chunk)

        forms = chunk.translate(_TO_FORM).split(b"\n")[:-1]
        distinct = set(forms)
        blank = {form for form in distinct if not form.strip()}
        if wrong := {form for form in distinct - blank if not grammar.fullmatch(form)}:
            at = next(index for index, form in enumerate(forms) if form in wrong)
            raise _refusal(first_line + at, original.split("\n")[at], names, header)
        if not original.endswith("\n") and _is_cut_short(forms[-1], set(forms[:-1]) - blank):
            raise InvalidValueError(
                f"the file ends in {original.split()[-1][:80]!r}, which is shorter than the values before it, and no "
                "line end follows: it looks truncated. If it is whole, end its last line."
            )
        if blank:
            chunk = _BLANK_LINES.sub(b"\n", chunk)
        entries += (count := chunk.count(b"\n"))
        if entries > header.entries:
            raise InvalidValueError(f"the size line promises {header.entries} entries, but the file has more")
        yield chunk, count
    if entries < header.entries:
        raise InvalidValueError(
            f"the size line promises {header.entries} entries, but the file ends after {entries}: it is truncated"
        )


def _is_cut_short(last: bytes, others: set[bytes]) -> bool:
    """Says whether the last value looks truncated. That shows only if all the others have one long format."""
    formats = {form.split()[-1].translate(None, b"+-").lower() for form in others}
    if len(formats) != 1 or not last.strip() or last.endswith(b" "):
        return False
    (usual,), own = formats, last.split()[-1].translate(None, b"+-").lower()
    return b".000000" in usual and own != usual and usual.startswith(own)


def _grammar(header: Header) -> tuple[list[str], re.Pattern[bytes]]:
    parts = {"row": _INDEX, "column": _INDEX} if header.format == "coordinate" else {}
    if header.field == "complex":
        parts |= {"real part": _REAL, "imaginary part": _REAL}
    elif header.field != "pattern":
        parts["value"] = _REAL
    return [*parts], re.compile(rb" *+" + rb" ++".join(parts.values()) + rb" *+", re.IGNORECASE)


def _refusal(number: int, line: str, names: list[str], header: Header) -> InvalidValueError:
    if "," in line or ";" in line:
        advice = "Separate numbers by spaces, and write decimals with a point."
    elif len(line.split()) != len(names):
        advice = "Is the file truncated, or its banner wrong?"
    else:
        advice = "Indices are whole numbers from 1, and values are written like -1.5e-2."
    return InvalidValueError(
        f"line {number} is {line.strip()[:80]!r}, but each line of a '{header.format} {header.field}' file "
        f"holds: {', '.join(names)}. {advice}"
    )

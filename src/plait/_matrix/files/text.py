"""A text file, in chunks of whole lines."""

import io
import re

from plait._errors import InvalidValueError
from plait._matrix.files.source import Source

LONGEST_LINE = 1 << 20
BLANK = re.compile(r"\s*")
_CHUNK = 1 << 22


class Text:
    """This gives lines that end in a line feed, whatever they end in in the file. Only the last may have no end."""

    def __init__(self, source: Source) -> None:
        self._file = io.TextIOWrapper(io.BufferedReader(source), encoding="utf-8-sig", errors="replace")
        self._unread = ""
        self.lines = 0  # those given so far

    def chunk(self, most_lines: int | None = None) -> str:
        """Gives the next few megabytes, or nothing at the file's end."""
        chunk, self._unread = self._unread or self._read(), ""
        count = chunk.count("\n") + (chunk[-1:] not in "\n")
        if most_lines is not None and count > most_lines:
            self._unread = chunk.split("\n", most_lines)[-1]
            chunk, count = chunk[: len(chunk) - len(self._unread)], most_lines
        self.lines += count
        return chunk

    def line(self) -> str:
        line = self.chunk(1)
        if len(line) >= LONGEST_LINE:
            raise InvalidValueError(f"line {self.lines} is longer than {LONGEST_LINE} characters")
        return line

    def skip(self, filler: re.Pattern[str]) -> None:
        """Passes over what `filler` matches, which may be nothing, however many chunks that fills."""
        while chunk := self._unread or self._read():
            end = match.end() if (match := filler.match(chunk)) else 0
            self.lines += chunk.count("\n", 0, end)
            self._unread = chunk[end:]
            if self._unread:
                return

    def _read(self) -> str:
        chunk, rest_of_line = self._file.read(_CHUNK), self._file.readline(LONGEST_LINE)
        if len(rest_of_line) == LONGEST_LINE:
            raise InvalidValueError(f"a line after line {self.lines} is longer than {LONGEST_LINE} characters")
        return chunk + rest_of_line

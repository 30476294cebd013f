"""The bytes of a file, read once from front to back, so that a pipe serves as well as a disk."""

from __future__ import annotations

import io
import math
from typing import IO, Any

from plait._errors import InvalidValueError
from plait._runtime.memory import format_bytes, require_host_memory

_HEAD = 4096
_BLOCK = 1 << 22
_UNDECLARED = 1 << 28  # room for comments and padding, which takes a second or two to get through

# Low estimates of the peak, so that only a hopeless file is refused.
_BYTES_AN_ENTRY = 40
_BYTES_A_ROW = 24
_LONG_ENTRY = 256  # in characters


class Source(io.RawIOBase):
    """This reads anything with a `read` method, of bytes or text, and never closes it.

    What is not a plain file on disk may inflate without end. So it may give no more than the memory holds, and little
    more than its readers have said that they `expect`.
    """

    def __init__(self, file: Any, outer: Source | None = None, is_on_disk: bool = False) -> None:
        self._file, self._outer, self._is_on_disk = file, outer, is_on_disk
        self._count, self._checked, self._expected = 0, 0, 0.0
        head = b""
        while len(head) < _HEAD and (more := self._fetch(_HEAD - len(head))):
            head += more
        self.head = head  # the first bytes, which tell the format; they are still to be read
        self._unread = memoryview(head)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = memoryview(self._fetch(min(len(buffer), _BLOCK)))
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        return count

    def expect(self, size: float) -> None:
        """Notes that a header has announced `size` more bytes."""
        self._expected += size
        if self._outer:
            self._outer.expect(size)

    def expect_matrix(self, shape: tuple[int, int], entries: int, is_mirrored: bool) -> None:
        """Notes what a text file's header announces, and refuses it at once if the memory cannot hold that."""
        claim = f"the header claims {shape[0]} x {shape[1]} with {entries} entries, which"
        require_host_memory(entries * (1 + is_mirrored) * _BYTES_AN_ENTRY + shape[0] * _BYTES_A_ROW, claim)
        self.expect(entries * _LONG_ENTRY)

    def take(self, size: float) -> bytes:
        """Gives the next `size` bytes, or fewer at the file's end."""
        taken = io.BytesIO()
        while block := self.read(int(min(size - taken.tell(), _BLOCK))):
            taken.write(block)
        return taken.getvalue()

    def skip(self, size: float = math.inf) -> int:
        """Passes over the next `size` bytes, and says how many there were."""
        count = 0
        while block := self.read(int(min(size - count, _BLOCK))):
            count += len(block)
        return count

    def whole(self) -> IO[bytes]:
        """Gives all of a source that is still unread, for a reader that must seek."""
        if self._is_on_disk:
            self._file.seek(0)
            return self._file
        self.expect(math.inf)
        return io.BytesIO(self.take(math.inf))

    def _fetch(self, size: int) -> bytes:
        try:
            block = self._file.read(size) if size else b""
        except UnicodeError as error:
            raise InvalidValueError(
                f"it is open as text, but cannot be decoded ({error}). Open it with 'rb', or pass sys.stdin.buffer."
            ) from None
        if isinstance(block, str):
            block = block.encode(errors="surrogateescape")
        if block is None:
            raise InvalidValueError("it is in non-blocking mode, and has nothing to give yet; use os.set_blocking")
        self._count += len(block)
        if not self._is_on_disk and self._count > self._checked + _BLOCK:
            self._checked = self._count
            require_host_memory(self._count, "it inflates too far: what has come so far")
            if self._count > self._expected + _UNDECLARED:
                raise InvalidValueError(
                    f"it inflates to over {format_bytes(_UNDECLARED)} more than its headers announce. "
                    "If it really has so many comments, unpack it first and pass the path."
                )
        return block

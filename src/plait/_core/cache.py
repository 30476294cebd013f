"""A bounded cache that threads may share."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

from plait._runtime.host.interrupts import fork_safe_lock

Entry = TypeVar("Entry")


class BoundedCache(Generic[Entry]):
    """This cache drops its oldest entry, so that a hit is one lookup and takes no lock."""

    def __init__(self, capacity: int) -> None:
        self._entries: dict[Hashable, Entry] = {}
        self._capacity, self._lock = capacity, fork_safe_lock()
        self.get = self._entries.get

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, key: Hashable, entry: Entry) -> None:
        with self._lock:
            self._entries[key] = entry
            while len(self._entries) > self._capacity:
                try:  # noqa: SIM105, since `suppress` would double the time
                    del self._entries[next(iter(self._entries))]
                except (RuntimeError, StopIteration, KeyError):  # `discard` came between
                    pass

    def discard(self, key: Hashable) -> None:
        self._entries.pop(key, None)  # with no lock, so that a finaliser may call it

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

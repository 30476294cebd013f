"""What CUDA graphs have captured of a product or a computation. A replay tells no one, so it counts until `release`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from plait._sparse.storage import Storage

if TYPE_CHECKING:
    from plait._runtime.gpu import Gpu

_kept_for_graphs: set[object] = set()


class Captures:
    """Call its methods with the storages' locks held."""

    def __init__(self) -> None:
        self.storages: set[Storage] = set()

    def note(self, storages: Iterable[Storage], kept: object | None) -> None:
        """`kept` is the owner, if it must outlive all references to it."""
        for storage in {*storages} - self.storages:
            storage.usage.enter_graph()
            self.storages.add(storage)
        if kept is not None:
            _kept_for_graphs.add(kept)

    def release(self, gpu: Gpu, owner: object) -> None:
        if self.storages:
            gpu.wait_for_all_streams()
        while self.storages:
            self.storages.pop().usage.graphs -= 1
        _kept_for_graphs.discard(owner)

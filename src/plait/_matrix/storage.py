"""A matrix's arrays on one device, and everything that must follow when its values change."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakSet, WeakValueDictionary

import numpy as np

from plait._core.kernel import Commit
from plait._errors import InvalidValueError
from plait._matrix.assembly import Assembly
from plait._matrix.building.checks import changed_external_values
from plait._matrix.derived.conversion import converted
from plait._matrix.pattern import Pattern
from plait._runtime.arrays import Array, Dense, DType, describe, tensor_kind
from plait._runtime.host.interrupts import fork_safe_lock, uninterrupted
from plait._runtime.numbers.sparse_types import sum_dtype
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._matrix.siblings import Family
    from plait._runtime.cuda.ordering import Usage


class Follower(Protocol):
    captured: bool

    @property
    def can_refresh(self) -> bool: ...

    def refresh(self, stream: int) -> object:
        """Queues the reading of the values as they are then, with no allocation and no wait. Gives what it writes."""

    def stage(self, values: Array, place: Place) -> Commit:
        """Does all that can fail to take new values, and changes nothing. The commit cannot fail, and may run twice."""


class Storage:
    """On a GPU new values overwrite the old, so that captured graphs see them. On the host they replace the
    array, so that products need no lock and run side by side.
    """

    usage: Usage
    family: Family | None = None  # of the matrices that `with_values` has made on its pattern
    batch: tuple[int, ...] = ()  # the leading axes of the values
    borrowed = False
    is_result = False  # whether `tensor` is plait's own, and not the user's
    version = 0  # counts the announced changes of the values
    wait_for_readers: Callable[[], object] = bool  # which have yet to queue their work. Call it without the lock.
    _finite_version = -1
    _checked_signature: object = None  # of the external array, when its memory was last found to be `values`

    def __init__(
        self,
        place: Place,
        pattern: Pattern,
        values: Array,
        assembly: Assembly | None = None,
        *,
        borrowed: bool = False,
        queued: bool = False,
        shared_pattern: bool = False,
        external_values: Dense | None = None,
    ) -> None:
        """Call while `allocating` at `place`. `borrowed` values are the user's memory, never to be written.
        If `queued`, the pattern is complete but work on the values may still be under way.
        A `shared_pattern` has other owners.
        `external_values` is the array of `with_values`, or a stand-in if it was copied.
        """
        self.gpu = place.gpu
        self.device = place.device
        self.pattern = pattern
        self.values = values
        self.dtype: DType = values.dtype
        self.assembly = assembly or Assembly(pattern.nnz)
        self.nnz = pattern.nnz  # as a plain number, for torch.compile
        self.external_values = external_values
        self.tensor_kind = tensor_kind(self.device, external_values)  # if PyTorch or JAX gets the values
        self.tensor = external_values.source if external_values and self.tensor_kind else None
        self.changes_externally = bool(external_values)  # unannounced, so that each call must read them anew
        self.borrowed = borrowed
        self._pooled = not place.allocator
        self.lock = fork_safe_lock()
        if place.gpu:
            self.usage = place.gpu.new_usage()
            if shared_pattern or borrowed or pattern.is_lent:
                self.usage.share()
            if queued:
                self.usage.leave_written(place.stream)
            else:
                place.wait()  # from here on, any stream may read the arrays
                self.usage.leave(place.stream)
            self._cancel_free = self.usage.free_after(self, (pattern, values, assembly), self._pooled)

    # Many storages never need these three. Each is made by `setdefault`, so that two threads get the same.

    @cached_property
    def followers(self) -> WeakSet[Follower]:
        return vars(self).setdefault("followers", WeakSet())

    @cached_property
    def handles(self) -> WeakValueDictionary[int, Any]:
        """Gives the tensors that stand for it in compiled graphs. A backward pass that recomputes has saved one."""
        return vars(self).setdefault("handles", WeakValueDictionary())

    @cached_property
    def _replicas(self) -> WeakValueDictionary[int, Storage]:
        return vars(self).setdefault("_replicas", WeakValueDictionary())

    @property
    def nbytes(self) -> int:
        return self.pattern.nbytes + self.nnz * self.dtype.itemsize

    def place(self) -> Place:
        return Place.on(self.device, self.external_values)

    def usage_on(self, stream: int) -> Usage:
        """Gives what orders the reading of its arrays on that stream."""
        return self.usage

    def sibling(self, place: Place, values: Array, external_values: Dense | None = None) -> Storage:
        """Gives a storage of other values on the same pattern. Call while `allocating` here."""
        if self.gpu:
            self.usage.share()
        return Storage(
            place,
            self.pattern,
            values,
            self.assembly,
            queued=True,
            shared_pattern=True,
            external_values=external_values,
        )

    def catch_up(self, used: Storage, stream: int) -> None:
        """Reads values that change externally, before this storage or its replica `used` is used on `stream`."""
        if used is self:
            return self.check_external_values()
        if used.gpu:
            used.gpu.refuse_capture(stream, "reading the values of a matrix on another device")
        with self.reading(self.place(), "copying a matrix's values to another device"):
            self._stage_replica(used, self.values)()

    def current_values(self) -> Dense:
        """Checks and describes the values, for one run of a kernel."""
        self.check_external_values()
        external = self.external_values
        return external if external and external.address else describe(self.values, "the values")

    def check_external_values(self) -> None:
        """Refuses an external array that is no longer what `values` reads, or that needs a gradient."""
        if not (before := self.external_values) or before.source is None:
            return
        signature = before.framework.signature_of(before.source)
        if signature == self._checked_signature:
            return
        now = describe(before.source, "data")
        if any(
            getattr(now, name) != getattr(before, name) for name in ("shape", "dtype", "device", "address", "strides")
        ):
            raise changed_external_values()
        if not self.gpu and (values := now.framework.read(now)).__array_interface__ != self.values.__array_interface__:
            self.values = values
        self._checked_signature = signature if self.gpu or not now.framework.reads_a_copy(now) else None

    @contextmanager
    def reading(self, place: Place, doing: str, *, pattern_only: bool = False) -> Iterator[Any]:
        """Works like `place.allocating`, in order with changes of the values."""
        with self.lock, place.allocating(doing) as xp:
            if not pattern_only:
                self.check_external_values()
            if self.gpu:
                self.usage.enter(place.stream)
            try:
                yield xp
            finally:
                if self.gpu:
                    self.usage.leave(place.stream)

    def is_finite(self, place: Place) -> bool:
        """Says whether the values are surely free of infinities and NaNs. It waits, unless it has seen them before."""
        if self._finite_version != self.version or self.changes_externally or self.borrowed:
            with self.reading(place, "looking at a matrix's values") as xp, np.errstate(all="ignore"):
                is_finite = xp.isfinite(self.values.sum(dtype=sum_dtype(self.dtype)))
                self._finite_version = self.version if is_finite else -1
                return bool(is_finite)
        return True

    def copy_to(self, target: Place, dtype: DType | None = None) -> Storage:
        """Gives a matrix of its own, with the same values and order of assembly."""
        here = target if target.device == self.device else self.place()
        pattern, assembly = self.pattern, self.assembly

        def copied(array: Array) -> Array:
            if here is target:
                return array.copy()
            return self.gpu.to_host(array) if self.gpu else array  # bringing it to the GPU copies it

        with self.reading(here, "copying a matrix"):
            values = converted(here, self.values, dtype or self.dtype)
            arrays = [pattern.indptr, pattern.indices, assembly.order, assembly.starts]
            arrays = [None if array is None else copied(array) for array in arrays]
            arrays.append(values if here is target and values is not self.values else copied(values))
        with target.allocating("copying a matrix"):
            indptr, indices, order, starts, values = map(target.bring, arrays)
            pattern = replace(pattern, indptr=indptr, indices=indices, is_lent=False)
            return Storage(target, pattern, values, replace(assembly, order=order, starts=starts))

    def on(self, place: Place) -> Storage:
        """Gives this storage, or a replica on the place's device that follows it for as long as someone holds it."""
        if place.device == self.device:
            return self
        with self.lock:
            replica = self._replicas.get(place.device)
            if replica is None:
                replica = self._replicas[place.device] = self.copy_to(replace(place, allocator=None))
                replica.lock = self.lock
            return replica

    @property
    def can_own_values(self) -> bool:
        return bool(self.borrowed and self.gpu and not self.usage.graphs)

    def own_values(self, place: Place) -> None:
        """Leaves the user's memory, so that the values can be overwritten. Call with the lock held."""
        with self.reading(replace(place, allocator=None), "copying a matrix's values"):
            lent, own = self.values, self.values.copy()
            place.wait()
        self.values, self.borrowed = own, False
        self.usage.free_after(self, (self.pattern, own, self.assembly), self._pooled)
        self.usage.free_when_done(lent)
        self._cancel_free()

    def stage(self, values: Array, place: Place) -> Commit:
        """Call with the lock held, while `allocating`. On the host the storage takes `values` as its own."""
        if self.gpu and self.borrowed:
            raise InvalidValueError(
                "the values cannot change: a captured CUDA graph reads them from the array that was lent with "
                "copy=False. Build the matrix with copy=True, or capture a plan."
            )
        commits = [follower.stage(values, place) for follower in self.followers]
        replica_commits = [self._stage_replica(replica, values) for replica in self._replicas.values()]

        def commit() -> None:
            self._announce_change()
            if self.gpu:
                self.usage.enter_to_write(place.stream)
                self.values[...] = values
            else:
                self.values, self.borrowed = values, False
            for follow in commits:
                follow()
            if self.gpu:
                self.usage.leave_written(place.stream)
            for follow in replica_commits:
                follow()

        return partial(uninterrupted, commit)

    @property
    def can_be_overwritten(self) -> bool:
        return not self.borrowed and not self._replicas and all(each.can_refresh for each in self.followers)

    def overwrite(self, write: Callable[[], None], stream: int, capturing: bool, kept_for_graph: list[object]) -> None:
        """Lets a kernel write the values in place, if they `can_be_overwritten`. Call with the lock held."""
        self._announce_change()
        if capturing:
            self.changes_externally = True  # a replay tells no one
        else:
            self.usage.enter_to_write(stream)
        unwritten = [write]

        def write_and_refresh() -> None:
            if unwritten:  # it may add to the values, so it must not run twice
                unwritten.pop()()
            for follower in self.followers:
                if not capturing:
                    follower.refresh(stream)
                elif follower.captured:  # its own graph does not refresh it
                    kept_for_graph.append(follower.refresh(stream))
            if not capturing:
                self.usage.leave_written(stream)

        uninterrupted(write_and_refresh)

    def _announce_change(self) -> None:
        """Tells the backward passes that need the old values."""
        self.version += 1
        for handle in self.handles.values():
            dense = describe(handle, "a handle")
            dense.framework.prepare_to_write(dense)

    def _stage_replica(self, replica: Storage, values: Array) -> Commit:
        on_host = self.gpu.to_host(values) if self.gpu else np.ascontiguousarray(values)
        there = Place.on(replica.device)
        with there.allocating("changing a matrix's values"):
            staged = replica.stage(there.bring(on_host), there)

        def commit() -> None:
            with there.allocating("changing a matrix's values"):
                staged()

        return commit

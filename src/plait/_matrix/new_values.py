"""The methods that give a `SparseMatrix` new values on its pattern."""

from __future__ import annotations

from typing import Any

from plait._errors import InvalidValueError
from plait._matrix.building import checks
from plait._matrix.derived.conversion import converted
from plait._matrix.plan_cache import PlanCache
from plait._matrix.storage import Storage
from plait._matrix.view import View
from plait._runtime.arrays import Array, describe
from plait._runtime.cuda.streams import stream_handle
from plait._runtime.hook import untraced
from plait._runtime.numbers.sparse_types import check_convertible
from plait._runtime.places import Place


class NewValues:
    __slots__ = ()

    _view: View
    _plans: PlanCache

    def set_values(self, data: Any, *, stream: Any = None) -> None:
        """Sets new values, in canonical order. Views and plans follow; work queued earlier sees the old ones."""
        self._change_values(data, "set_values", stream)

    def assemble(self, data: Any, *, stream: Any = None) -> None:
        """Sets values as `set_values` does, but in the order that the matrix was built from, duplicates and all."""
        self._change_values(data, "assemble", stream)

    def _settable_storage(self, wanted: str) -> Storage:
        storage = self._view.whole_storage(wanted)
        if storage.external_values:
            raise InvalidValueError(
                f"this matrix reads the array that was given to with_values, so it cannot be used for `{wanted}`; "
                "write to that array, or call with_values again"
            )
        storage.wait_for_readers()
        return storage

    @untraced
    def _change_values(self, data: Any, method: str, stream: Any) -> None:
        storage, dense = self._settable_storage(method), describe(data, "data")
        assembling = method == "assemble"
        if assembling:
            checks.check_length(dense, "data", storage.assembly.count, "the matrix was built from that many entries")
        else:
            why = "one value for each stored entry. For values in the order of construction, use assemble"
            checks.check_length(dense, "data", storage.nnz, why)
        check_convertible(dense.dtype, storage.dtype)
        place = Place.on(storage.device, dense, stream=None if stream is None else stream_handle(stream))
        with storage.lock, place.allocating("changing a matrix's values"):
            self._make_writable(place)
            given = place.fetch(dense)
            values = (storage.assembly.apply if assembling else converted)(place, given, storage.dtype)
            self._store(place, values.copy() if values is given and not storage.gpu else values)
            place.finish_reading(dense)

    def _store(self, place: Place, values: Array) -> None:
        """Makes `values` those of the matrix and of its plans. Call with the lock held, while `allocating`."""
        self._plans.before_new_values()
        self._view.storage.stage(place.xp.ascontiguousarray(values), place)()

    def _take_values(self, values: Array) -> None:
        """Sets values as `set_values` does, from a new host array that no one else holds and so needs no copy."""
        storage = self._view.storage
        if storage.gpu:
            return self.set_values(values)
        with storage.lock:
            self._store(Place(), values.astype(storage.dtype, copy=False))

    def _make_writable(self, place: Place) -> None:
        storage = self._view.storage
        with storage.lock:
            if storage.can_own_values:
                self._plans.forget()  # they read the user's array
                storage.own_values(place if place.device == storage.device else Place.on(storage.device))

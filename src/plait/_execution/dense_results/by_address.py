"""A repeated product or solve on a GPU whose operands are bare addresses, as a compiler's runtime gives them."""

from __future__ import annotations

from collections.abc import Sequence

from plait._execution.dense_results.call import DenseResultCall
from plait._execution.dense_results.gpu_product import GpuProduct
from plait._execution.dense_results.shared_product import SharedProduct
from plait._problems.layouts import strides_of
from plait._runtime.arrays import ALIGNMENT


class ProductByAddress:
    """It is one more single call of its matrix each time, so a loop of them moves on to a plan."""

    def __init__(self, call: DenseResultCall) -> None:
        """`call` has an `out`. Its arrays are only examples of the layouts."""
        assert call.y
        self._call, self._place, self._storage = call, call.place_for(call.options), call.view.storage
        self._strides = strides_of(call.x), strides_of(call.y)
        self._alpha = call.operation.with_scale(1.0, call.view.scale)
        self._find_history()

    def _find_history(self) -> None:
        self._version, self._history = self._storage.version, self._call.counted(self._place, 0)[0]

    @property
    def takes_any_values(self) -> bool:
        return self._history.first.is_shared

    def __call__(self, addresses: Sequence[int], values: int = 0) -> bool:
        """Queues the work on the addresses of x and the result, or gives False for the general way.

        `values` is the address of the matrix's values, if it `takes_any_values`.
        """
        gpu, stream = self._place.gpu, self._place.stream
        if (addresses[0] | addresses[1] | values) % ALIGNMENT or not gpu.is_current():  # type: ignore[union-attr]
            return False
        if self._history.calls >= self._history.review_at or self._storage.version != self._version:
            self._find_history()
        self._history.calls += 1
        product: GpuProduct = self._history.current  # type: ignore[assignment]
        if isinstance(product, SharedProduct):
            product.queue_at(values, addresses, self._strides, self._alpha, stream)
            return True
        if product.must_catch_up:
            product.catch_up(stream)
        product.queue(addresses, self._strides, self._alpha, 0.0, stream)
        return True

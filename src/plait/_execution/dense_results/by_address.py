"""A repeated product or solve on a GPU whose operands are bare addresses, as a compiler's runtime gives them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from plait._execution.dense_results.call import DenseResultCall
from plait._problems.layouts import strides_of
from plait._runtime.arrays import ALIGNMENT


class _Running:
    """It holds the product that the calls now use."""

    def __init__(self, product: Any, stream: int) -> None:
        self.product, self.launch = product, product.launcher(stream, self)


class ProductByAddress:
    """Each call counts as a single call of the matrix, so a loop moves on to a plan. It must outlast its work."""

    def __init__(self, call: DenseResultCall) -> None:
        """`call` has an `out`. Its arrays are only examples of the layouts."""
        self._call, self._place, self._storage = call, call.place_for(call.options), call.view.storage
        assert call.y and self._place.gpu
        self._gpu, self._strides = self._place.gpu, (strides_of(call.x), strides_of(call.y))
        self._alpha = call.operation.with_scale(1.0, call.view.scale)
        self._renew()

    def _renew(self) -> None:
        """Call with the storage's lock held, unless no one else has this yet."""
        self._version, self._history = self._storage.version, self._call.counted(self._place, 0)[0]
        self._place.wait()  # for the runs of the last product, whose memory may now be freed
        self._running = _Running(self._history.current, self._place.stream)

    def function(self, with_values: bool, from_left: bool) -> Callable[[list[int]], bool] | None:
        """Gives one that queues the work on the operands' addresses and the result's, or gives False.

        `with_values` says that the matrix is among those, by its values. Not every product can take that.
        """
        if with_values and not self._history.first.is_shared:
            return None
        x_place, gpu, storage, lock = int(with_values and not from_left), self._gpu, self._storage, self._storage.lock
        current_context, context, strides, alpha = gpu.current_context, gpu.context_address, self._strides, self._alpha

        def launch(addresses: list[int]) -> bool:
            x, y, values = addresses[x_place], addresses[-1], addresses[1 - x_place]
            if (x | y | values) % ALIGNMENT or current_context() != context:
                return False
            with lock:
                history, running = self._history, self._running
                history.calls = calls = history.calls + 1
                is_due = calls >= history.review_at or history.current is not running.product
                if is_due or storage.version != self._version:
                    self._renew()
                    running = self._running
                running.launch((x, y), strides, alpha, values)
            return True

        return launch

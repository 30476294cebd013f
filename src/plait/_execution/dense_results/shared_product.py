"""A product that serves all matrices of `with_values` whose arrays differ only in their address."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from plait._core.kernel import Strides
from plait._execution.dense_results.gpu_product import GpuProduct, Launch
from plait._matrix.siblings import Sibling
from plait._runtime.arrays import Dense
from plait._runtime.numbers.scalars import Factor


class SharedProduct(GpuProduct):
    """It is prepared on a sibling's `stand_in`, and runs only within `reading`, or by its `launcher`."""

    is_shared = True
    _storage: Sibling

    def run_on(self, sibling: Any, x: Dense, y: Dense | None, alpha: Factor, beta: Factor, stream: int) -> Any:
        with self._gpu.made_current():
            return self.reading(sibling, stream, self.run, x, y, alpha, beta, stream, sibling.external_values)

    def reading(self, sibling: Sibling, stream: int, work: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `work`, which runs this product on `stream`, for the sibling's values. The GPU must be current."""
        with self._lock:
            sibling.check_external_values()
            self._storage.values.move_to(sibling.external_values.address)
            if not stream and not sibling.own_usage:
                return work(*arguments)
            usage = sibling.usage
            if self._gpu.is_capturing(stream):
                usage.enter_graph()
                return work(*arguments)
            usage.enter(stream)
            try:
                return work(*arguments)
            finally:
                usage.leave(stream)

    def launcher(self, stream: int, owner: object) -> Launch:
        """Its function's last argument is the address of the values."""
        launch, move_to = super().launcher(stream, owner), self._storage.values.move_to

        def launch_on(addresses: Sequence[int], strides: Sequence[Strides], alpha: Factor, values: int) -> None:
            move_to(values)
            launch(addresses, strides, alpha, values)

        return launch_on

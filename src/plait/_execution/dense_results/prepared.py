"""A product or a solve, prepared for a plan or for a step of a contraction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from plait._core.kernel import GpuKernel
from plait._core.prepared import OneKernel, as_planned
from plait._execution.dense_results.fast_call import fast_call_for, for_a_plan, from_the_left
from plait._execution.dense_results.gpu_product import GpuProduct
from plait._execution.dense_results.product import Product
from plait._runtime.arrays import Array, Dense, Framework
from plait._runtime.numbers.scalars import planned_factor

if TYPE_CHECKING:
    from plait._execution.dense_results.call import DenseResultCall


class PreparedProduct(OneKernel[Product]):
    def __init__(self, product: Product, call: DenseResultCall) -> None:
        super().__init__(product, call.dense)
        self._device, self._flipped, self._scale = call.device, call.flipped, call.view.scale
        self._y_kind = call.shape, call.dtype, (call.y or call.x).device
        fast = fast_call_for(product, call.x, call.y)
        fast = from_the_left(fast) if call.flipped else fast
        self.fast_call = fast and for_a_plan(fast, product, self._scale)
        self._is_lone = len(call.x.shape) == 1 and not call.view.storage.external_values
        ((self._x_name, self._x_kind),) = self.kinds.items()

    def run(self, operands: Sequence[Any], out: Any, alpha: Any, beta: Any, stream: int | None) -> Any:
        if type(alpha) is not float or type(beta) is not float or self._scale != 1:
            dtype, device = self._y_kind[1], self._device
            alpha = self.chosen.operation.with_scale(planned_factor(alpha, "alpha", dtype, device), self._scale)
            beta = planned_factor(beta, "beta", dtype, device)
        source = as_planned(operands[0], self._x_name, self._x_kind)
        target = None if out is None else as_planned(out, "out", self._y_kind)
        if not self._flipped:
            return self.chosen.run(source, target, alpha, beta, stream)
        result = self.chosen.run(source.transposed(), target and target.transposed(), alpha, beta, stream)
        return result.T if out is None else out

    def as_kernel(self) -> GpuKernel:
        assert isinstance(self.chosen, GpuProduct)
        return self.chosen.as_kernel(self._scale)

    def lone(self, framework: Framework, own_x: Array | None) -> Callable[..., Any] | None:
        """Gives the `fast_call` of a contraction that is this product alone. With `own_x`, it takes no operand."""
        product, like = self.chosen, Dense(framework, None, *self._x_kind)
        assert isinstance(product, GpuProduct)
        if not self._is_lone or not (fast := fast_call_for(product, like, None, by_address=own_x is not None)):
            return None
        call = for_a_plan(fast, product, self._scale)
        if own_x is None:
            return call
        product.in_use.append(own_x)
        address = (own_x.data.ptr,)
        return lambda operands, *rest: call(address, *rest)

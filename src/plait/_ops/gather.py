"""A matrix or a batch with the values that a view stands for. Unlike `copy`, it shares the pattern and never waits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from plait._core.operation import PUBLIC, Backward, Public, Spec
from plait._core.options import DEFAULTS
from plait._execution.batches.call import BatchCall
from plait._execution.batches.task import BatchOperation, Task
from plait._execution.batches.work import BatchWork
from plait._matrix.derived.csr import Step
from plait._matrix.derived.selection import Selection
from plait._matrix.matrix import SparseMatrix
from plait._problems.batches import BatchProblem
from plait._runtime.hook import differentiable

if TYPE_CHECKING:
    from plait._runtime.arrays import Dense
    from plait._runtime.places import Place


class Gather(BatchOperation):
    same_entries = 0

    def result(self, operands: Sequence[Any]) -> Spec:
        return Spec(operands[0].shape, operands[0].dtype, is_sparse=True)

    def task(self, operands: Sequence[Any]) -> Task:
        return Task(BatchProblem, operands[0]._any_view, ())

    def needs(self, wanted: Sequence[bool]) -> list[bool]:
        return [False]

    def gradients(
        self, backward: Backward, operands: Sequence[Any], result: Any, gradient: Any, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        return [backward.of_entries(0, gradient)]


GATHER = Gather()


class _Gathering(BatchWork):
    doing = "copying a view's values"

    def _prepare(self, call: BatchCall, place: Place, planned: bool) -> None:
        """The view's steps are all that it runs."""
        self._steps.append(Step(Selection(self.pattern, self.order), self.dtype, 1.0, self.task.entries.conjugated))

    def _compute(self, dense: Sequence[Dense], out: Dense | None, alpha: Any, beta: Any, place: Place) -> Any:
        storage = self.task.entries.storage
        values = place.fetch(self._values(storage, place))
        is_stored = not any(step.changes(storage.dtype) for step in self._steps)
        return self._delivered(values.copy() if is_stored else values, dense, None, place)


@differentiable
def gathered(a: SparseMatrix, /, *, deterministic: bool = False) -> SparseMatrix:
    """It is always deterministic."""
    return BatchCall(GATHER, [a], None, 1, 0, DEFAULTS, _Gathering).run()


PUBLIC["gathered"] = Public(gathered, lambda are_sparse, options: GATHER)

"""One call that gives a sparse matrix: checks its operands, works out its dtype and device, and states its problem."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from plait._errors import InvalidTypeError, InvalidValueError
from plait._planning.options import Options
from plait._runtime.arrays import Dense, DType, tensor_kind
from plait._runtime.devices import device_name
from plait._runtime.halves import common_dtype
from plait._runtime.places import Place
from plait._runtime.scalars import factor_of, on_device
from plait._sparse.dtypes import dtype_name, sampled_dtype, sum_dtype
from plait._sparse.layouts import layout_of
from plait._sparse.matrix import SparseMatrix
from plait._sparse.options import result_dtype, work_device
from plait._sparse.pattern import Pattern
from plait._sparse.sparse_result.problem import (
    DenseForm,
    EntrywiseProblem,
    MaskedProblem,
    Problem,
    ProductProblem,
    SampledProblem,
    SumProblem,
)


class Call(ABC):
    beta_scales_out = True
    scales_operands = False  # whether the views' scales reach their values, and not alpha and beta

    def __init__(
        self,
        matrices: list[SparseMatrix],
        dense: dict[str, Dense],
        dtype: DType,
        shape: tuple[int, int],
        out: Any,
        alpha: Any,
        beta: Any,
        options: Options,
    ) -> None:
        self.matrices, self.dense, self.shape = matrices, dense, shape
        self.views = [each._view for each in matrices]
        self.out = checked_out(out, shape)
        self.deterministic = options.deterministic
        self.alpha, self.beta = factor_of(alpha, "alpha"), factor_of(beta, "beta")
        self.dtype = result_dtype(dtype, self.out.dtype if self.out else None, alpha, beta)
        operands = {**dense, **on_device(alpha=self.alpha, beta=self.beta)}
        self.device = work_device(options.device, max(view.storage.device for view in self.views), operands)
        self.place = options.place(self.device, *operands.values(), *(view.storage.live for view in self.views))

        # A sampled product's values are of its dense operands' kind.
        self.tensor_kind = tensor_kind(
            self.device, *(dense.values() or (view.storage.tensor_kind for view in self.views))
        )

    @abstractmethod
    def problem(self, place: Place, patterns: list[Pattern], planned: bool) -> Problem:
        """`patterns` are those of the views."""

    def _title(self, work: str) -> str:
        facts = []
        for name, view in zip("AB", self.views, strict=False):
            (rows, columns), nnz = view.storage.pattern.shape, view.storage.pattern.nnz
            facts.append(f"{name} is {rows} x {columns} with {nnz} {dtype_name(view.storage.dtype)} entries")
        facts += [
            f"{name} is {each.shape[0]} x {each.shape[1]} and {dtype_name(each.dtype)}"
            for name, each in self.dense.items()
        ]
        return (
            f"{work} on {device_name(self.device)}, where {', '.join(facts)} and the result is {dtype_name(self.dtype)}"
        )


def checked_out(out: Any, shape: tuple[int, int]) -> SparseMatrix | None:
    if out is None:
        return None
    if not isinstance(out, SparseMatrix):
        raise InvalidTypeError(
            f"out is a {type(out).__name__}, but the result is sparse; pass a SparseMatrix that an earlier call gave"
        )
    out._settable_storage("out")
    if out.shape != shape:
        raise InvalidValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    return out


class SumCall(Call):
    beta_scales_out = False

    def __init__(self, a: SparseMatrix, b: SparseMatrix, *rest: Any) -> None:
        if a.shape != b.shape:
            advice = "; is one of them transposed?" if a.shape == b.shape[::-1] else ""
            raise InvalidValueError(f"a matrix of shape {a.shape} and one of shape {b.shape} cannot be added{advice}")
        super().__init__([a, b], {}, common_dtype([a.dtype, b.dtype]), a.shape, *rest)

    def problem(self, place: Place, patterns: list[Pattern], planned: bool) -> Problem:
        title = self._title(f"{self.views[0].spelled('A')} + {self.views[1].spelled('B')}")
        return SumProblem(place, title, sum_dtype(self.dtype), planned, *patterns)


class ProductCall(Call):
    scales_operands = True  # the unscaled product may overflow where the scaled one does not

    def __init__(self, a: SparseMatrix, b: SparseMatrix, memory_limit: int | None, *rest: Any) -> None:
        if a.shape[1] != b.shape[0]:
            raise InvalidValueError(
                f"a matrix of shape {a.shape} times one of shape {b.shape} does not fit: "
                f"the second must have {a.shape[1]} rows"
            )
        self._memory_limit = memory_limit
        super().__init__([a, b], {}, common_dtype([a.dtype, b.dtype]), (a.shape[0], b.shape[1]), *rest)

    def problem(self, place: Place, patterns: list[Pattern], planned: bool) -> Problem:
        title = self._title(f"{self.views[0].spelled('A')} @ {self.views[1].spelled('B')}")
        (a, b), dtype = patterns, sum_dtype(self.dtype)
        return ProductProblem(place, title, dtype, planned, a, b, self._memory_limit, self.deterministic)


class SampledCall(Call):
    def __init__(self, s: SparseMatrix, u: Dense, v: Dense, *rest: Any) -> None:
        if len(u.shape) != 2 or len(v.shape) != 2 or u.shape[1] != v.shape[0] or (u.shape[0], v.shape[1]) != s.shape:
            v_is_transposed = len(u.shape) == 2 and (u.shape[0], v.shape) == (s.shape[0], (s.shape[1], u.shape[1]))
            advice = "; pass V.T" if v_is_transposed else ""
            raise InvalidValueError(
                f"a matrix of shape {s.shape} samples U @ V for U of shape ({s.shape[0]}, k) and V of shape "
                f"(k, {s.shape[1]}), but U has shape {u.shape} and V has shape {v.shape}{advice}"
            )
        super().__init__([s], {"U": u, "V": v}, sampled_dtype(s.dtype, u.dtype, v.dtype), s.shape, *rest)

    def problem(self, place: Place, patterns: list[Pattern], planned: bool) -> Problem:
        operands = self.dense["U"], self.dense["V"].transposed()
        u, w = (DenseForm((each.shape[0], each.shape[1]), each.dtype, layout_of(each)) for each in operands)
        title = self._title(f"U @ V at the entries of {self.views[0].spelled('A')}")
        pattern = patterns[0].for_a_result(place)
        return SampledProblem(place, title, self.dtype, planned, pattern, u, w, self.deterministic)


class MaskedCall(Call):
    """a @ b.T at the entries of `mask`, which is on the device of the work. Only einsum makes it."""

    scales_operands = True

    def __init__(self, mask: Pattern, a: SparseMatrix, b: SparseMatrix, *rest: Any) -> None:
        self._mask = mask
        super().__init__([a, b], {}, common_dtype([a.dtype, b.dtype]), mask.shape, *rest)

    def problem(self, place: Place, patterns: list[Pattern], planned: bool) -> Problem:
        title = self._title(f"A @ B.T at {self._mask.nnz} entries")
        return MaskedProblem(place, title, sum_dtype(self.dtype), planned, self._mask, *patterns)


class EntrywiseCall(Call):
    """The values of one matrix, or their products with those of a second on the same pattern. Only einsum makes it."""

    scales_operands = True

    def __init__(self, matrices: list[SparseMatrix], *rest: Any) -> None:
        super().__init__(matrices, {}, common_dtype(each.dtype for each in matrices), matrices[0].shape, *rest)

    def problem(self, place: Place, patterns: list[Pattern], planned: bool) -> Problem:
        title = self._title(" * ".join(view.spelled(name) for name, view in zip("AB", self.views, strict=False)))
        pattern = patterns[0].for_a_result(place)
        return EntrywiseProblem(place, title, sum_dtype(self.dtype), planned, pattern, has_b=len(patterns) > 1)

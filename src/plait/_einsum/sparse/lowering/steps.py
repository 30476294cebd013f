"""The steps of a contraction with sparse operands. Each reads and writes slots in a list of arrays."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from plait._core.kernel import Strides
from plait._core.options import Options
from plait._core.prepared import Prepared
from plait._core.program import Launch
from plait._einsum.dense.prepared import PreparedContraction
from plait._einsum.dense.single.call import contract
from plait._einsum.parse.keywords import Keywords
from plait._einsum.sparse.lowering.buffers import Buffers
from plait._execution.dense_results.call import DenseResultCall, repeated
from plait._execution.dense_results.prepared import PreparedProduct
from plait._execution.sparse_results.computation import Computation
from plait._execution.sparse_results.gpu_computation import GpuComputation
from plait._matrix.matrix import SparseMatrix
from plait._matrix.storage import Storage
from plait._ops.multiply import MULTIPLY
from plait._problems.layouts import can_be_read, strides_of
from plait._problems.network import Term
from plait._runtime.arrays import ALIGNMENT, Array, Framework, describe
from plait._runtime.arrays.overlap import overlap
from plait._runtime.numbers.scalars import factor_of, planned_factor
from plait._runtime.places import Place


class Settings(NamedTuple):
    place: Place
    sparse: Options
    dense: Options
    kept: bool = False  # whether the steps serve many calls
    planned: bool = False  # whether each step is a plan too, and not a single call
    tune: bool = False
    mutable: bool = False


class Step(ABC):
    formula = ""  # empty for one that only makes a view
    is_last = False  # whether it is among those that write the result, and so takes the scalars
    is_sparse = False
    flops = 0.0

    def prepare(self, arrays: list[Any], settings: Settings, room: int | None, alpha: Any, beta: Any) -> None:  # noqa: B027
        """`arrays` are examples. `room` bounds its own workspace."""

    @abstractmethod
    def run(self, arrays: list[Any], alpha: Any, beta: Any, stream: int) -> None: ...

    def launches(self, buffers: Buffers, adds: bool) -> list[Launch]:
        """Gives its part of a `Program` on a GPU, for scalars of the host. `adds` says whether beta is nonzero."""
        return [buffers.launch_on_arrays(self)]

    @property
    def backend(self) -> str:
        return ""

    @property
    def workspace_bytes(self) -> int:
        """Gives the bytes beyond those that `Memory` has counted."""
        return 0

    def explain(self) -> list[str]:
        """Says what the step is, and then any details."""
        return []

    def close(self) -> None:  # noqa: B027
        pass


class Reshape(Step):
    def __init__(self, source: int, axes: Term, shape: tuple[int, ...], target: int) -> None:
        self._source, self._axes, self._shape, self._target = source, axes, shape, target

    def run(self, arrays: list[Any], alpha: Any, beta: Any, stream: int) -> None:
        arrays[self._target] = arrays[self._source].transpose(self._axes).reshape(self._shape)

    def launches(self, buffers: Buffers, adds: bool) -> list[Launch]:
        buffers.add_view(self, self._source, self._target)
        return []


class ReadValues(Step):
    """Puts a matrix's present values in a slot, with no copy. On the host, new values never overwrite the old."""

    def __init__(self, storage: Storage, target: int) -> None:
        self._storage, self._target = storage, target

    def run(self, arrays: list[Any], alpha: Any, beta: Any, stream: int) -> None:
        with self._storage.reading(Place(), "reading a matrix's values"):
            arrays[self._target] = self._storage.values


class OnArrays(Step):
    """NumPy or CuPy does such a step."""

    def __init__(self, place: Place, source: int, target: int) -> None:
        self._gpu, self._source, self._target = place.gpu, source, target

    def run(self, arrays: list[Any], alpha: Any, beta: Any, stream: int) -> None:
        gpu, target = self._gpu, arrays[self._target]
        if target.size and gpu:
            with gpu.beside_captures(), gpu.on_stream(stream):  # CuPy loads a kernel at its first use
                self._write(arrays[self._source], target)
        elif target.size:
            self._write(arrays[self._source], target)

    @abstractmethod
    def _write(self, source: Array, target: Array) -> None: ...


class Gather(OnArrays):
    def __init__(self, place: Place, source: int, places: Array, target: int, axis: int = 0) -> None:
        super().__init__(place, source, target)
        self._places, self._axis = places, axis

    def _write(self, source: Array, target: Array) -> None:
        if self._gpu:
            source.take(self._places, self._axis, target)
        elif source.flags.c_contiguous:
            source.take(self._places, self._axis, target, mode="clip")  # any other mode works through a buffer
        else:  # `take` would copy it whole
            target[...] = source[index_along(self._axis, self._places)]

    def explain(self) -> list[str]:
        return ["gathered at the stored entries"]


def index_along(axis: int, places: Array) -> tuple[Any, ...]:
    return *[slice(None)] * axis, places


class Convert(OnArrays):
    """This step converts between a result of halves and its sums. It reads the result only if beta needs that."""

    def run(self, arrays: list[Any], alpha: Any, beta: Any, stream: int) -> None:
        if self._source or factor_of(beta, "beta"):
            super().run(arrays, alpha, beta, stream)

    def _write(self, source: Array, target: Array) -> None:
        with np.errstate(over="ignore"):
            target[...] = source

    def explain(self) -> list[str]:
        return ["rounded to the result's type" if self._source else "out, widened"]


def _suit_a_kernel(arrays: Sequence[Array]) -> bool:
    """Says whether all have elements, and the last, which is the output, overlaps no other."""
    *inputs, output = (describe(each, "an operand") for each in arrays)
    return all(each.size for each in arrays) and not any(overlap(each, output) for each in inputs)


def _strides(arrays: Sequence[Array]) -> list[Strides]:
    return [strides_of(describe(each, "an operand")) for each in arrays]


class _Delegating(Step):
    """Within a plan such a step is prepared, and otherwise it is a single call."""

    title = _backend = ""
    _plan: Prepared | None = None

    @property
    def backend(self) -> str:
        return self._plan.backend if self._plan else self._backend

    @property
    def workspace_bytes(self) -> int:
        return self._plan.workspace_bytes if self._plan else 0

    def explain(self) -> list[str]:
        return [f"{self.title}, by {self.backend}", *(self._plan.explain().splitlines()[1:] if self._plan else [])]

    def close(self) -> None:
        if self._plan:
            self._plan.close()


class Contract(_Delegating):
    title = "a dense contraction"
    _plan: PreparedContraction | None = None

    def __init__(self, sources: Sequence[int], terms: Sequence[Term], output: Term, target: int) -> None:
        self._sources, self._subscripts, self._target = sources, (tuple(terms), output), target

    def prepare(self, arrays: list[Any], settings: Settings, room: int | None, alpha: Any, beta: Any) -> None:
        options = settings.dense
        keywords = Keywords(
            memory_limit=room, backend=options.backend, allocator=options.allocator, deterministic=options.deterministic
        )
        if settings.planned:
            keywords = keywords._replace(out=arrays[self._target], alpha=alpha, beta=beta, stream=options.stream)
            operands = [arrays[source] for source in self._sources]
            self._plan = PreparedContraction(self._subscripts, operands, keywords, settings.tune)
        self._keywords = keywords._replace(out=None)

    def run(self, arrays: list[Any], alpha: Any, beta: Any, stream: int) -> None:
        operands, out = [arrays[source] for source in self._sources], arrays[self._target]
        if self._plan:
            self._plan.run(operands, out, alpha, beta, stream)
        else:
            contract(
                self._subscripts, operands, self._keywords._replace(out=out, alpha=alpha, beta=beta, stream=stream)
            )

    def launches(self, buffers: Buffers, adds: bool) -> list[Launch]:
        *operands, out = arrays = [buffers.arrays[place] for place in (*self._sources, self._target)]
        if self._plan and _suit_a_kernel(arrays) and (kernel := self._plan.as_kernel(operands, out)):
            return [Launch(kernel, [*map(buffers.slot, (*self._sources, self._target))], is_scaled=self.is_last)]
        return super().launches(buffers, adds)


class Multiply(_Delegating):
    """If it `loops`, the first axis of both arrays counts separate products."""

    is_sparse = True
    _plan: PreparedProduct | None = None

    def __init__(self, matrix: SparseMatrix, source: int, target: int, loops: bool) -> None:
        self._matrix, self._source, self._target, self._loops = matrix, source, target, loops
        self.title = "a sparse matrix times " + ("each of several dense arrays" if loops else "a dense array")

    def prepare(self, arrays: list[Any], settings: Settings, room: int | None, alpha: Any, beta: Any) -> None:
        # A plan for a misaligned x takes an aligned one too with no allocation, as a capture needs.
        x, y = max(islice(self._pairs(arrays), 2), key=lambda pair: describe(pair[0], "x").address % ALIGNMENT)
        is_there = self._matrix._view.storage.device == settings.place.device  # naming the device forbids a fast call
        self._options = settings.sparse._replace(device=None) if is_there else settings.sparse
        if settings.planned:
            call = self._call(x, y, alpha, beta, settings.sparse)
            plan = call.prepare(settings.tune, settings.mutable, math.inf if room is None else room)
            if room is None or plan.workspace_bytes <= room:
                self._plan = plan
            else:
                self._backend = plan.backend
                self.title += " in single calls, since a plan would exceed the limit"
                plan.close()

    def run(self, arrays: list[Any], alpha: Any, beta: Any, stream: int) -> None:
        plan = self._plan
        for x, y in self._pairs(arrays):
            if not plan:
                options = self._options._replace(stream=stream)
                if repeated(MULTIPLY, self._matrix, x, y, alpha, beta, options) is None:
                    self._call(x, y, alpha, beta, options).run()
            elif not plan.fast_call or plan.fast_call((x,), y, alpha, beta, stream) is None:
                plan.run([x], y, alpha, beta, stream)

    def _call(self, x: Array, y: Array, alpha: Any, beta: Any, options: Options) -> DenseResultCall:
        return DenseResultCall(MULTIPLY, (self._matrix, describe(x, "x")), describe(y, "out"), alpha, beta, options)

    def launches(self, buffers: Buffers, adds: bool) -> list[Launch]:
        pairs = [*self._pairs(buffers.arrays)]
        if not self._plan or not all(_suit_a_kernel(pair) and can_be_read(describe(pair[0], "x")) for pair in pairs):
            return super().launches(buffers, adds)
        kernel, places = self._plan.as_kernel(), (self._source, self._target)
        return [
            Launch(kernel, [*map(buffers.slot, places, pair)], _strides(pair), is_scaled=self.is_last) for pair in pairs
        ]

    def lone(self, arrays: list[Any], framework: Framework) -> Callable[..., Any] | None:
        """Works as `PreparedProduct.lone` does. `arrays` has only the step list's own."""
        return self._plan.lone(framework, arrays[self._source]) if self._plan and not self._loops else None

    def _pairs(self, arrays: list[Any]) -> Iterator[tuple[Array, Array]]:
        x, y = arrays[self._source], arrays[self._target]
        return zip(x, y, strict=True) if self._loops else iter([(x, y)])


class Compute(Step):
    """This step has a sparse result. As the last step it gives a matrix, and otherwise only its values."""

    is_sparse = True

    def __init__(self, title: str, computation: Computation, sources: Sequence[int], target: int) -> None:
        """`sources` are U and V.T of a sampled product."""
        self._title, self._computation, self._sources, self._target = title, computation, sources, target

    def prepare(self, arrays: list[Any], settings: Settings, room: int | None, alpha: Any, beta: Any) -> None:
        computation, out = self._computation, arrays[self._target]
        if settings.planned and isinstance(out, SparseMatrix) and isinstance(computation, GpuComputation):
            computation.expect_out(out, settings.place)

    def run(self, arrays: list[Any], alpha: Any, beta: Any, stream: int) -> None:
        computation, target = self._computation, arrays[self._target]
        if not self.is_last:
            return computation.write_values(
                [describe(arrays[each], "U or V") for each in self._sources], target, stream
            )
        alpha, beta = (
            planned_factor(each, "a scalar", computation.dtype, computation.device) for each in (alpha, beta)
        )
        arrays[self._target] = computation.run([], target, alpha, beta, stream)

    def launches(self, buffers: Buffers, adds: bool) -> list[Launch]:
        computation, places = self._computation, (*self._sources, self._target)
        arrays = [buffers.arrays[place] for place in places]
        assert isinstance(computation, GpuComputation)
        if not (_suit_a_kernel(arrays) and all(can_be_read(describe(each, "U or V")) for each in arrays)):
            return super().launches(buffers, adds)
        return [Launch(computation.as_kernel(), [*map(buffers.slot, places)], _strides(arrays))]

    @property
    def backend(self) -> str:
        return self._computation.choice.backend

    def explain(self) -> list[str]:
        kernel, notes = self._computation.kernel, self._computation.choice.notes
        return [f"{self._title}, by {self.backend}: {kernel.description if kernel else 'closed'}", *notes]

    def close(self) -> None:
        self._computation.close()

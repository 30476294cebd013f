"""What kernels need and Numba's Python lacks: pointer arithmetic, atomics, hints, and calls through an address.

Only this module imports llvmlite's `ir` and Numba's `cgutils`, which are tested with llvmlite 0.50 and Numba 0.68.
"""

from __future__ import annotations

import platform
from collections.abc import Callable
from typing import Any, TypeVar

import numba
from llvmlite import ir as ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

INT32, _INT64, _BYTES = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()
declared = cgutils.get_or_insert_function  # takes a module, a function's type and its name


def inlined(function: Function) -> Function:
    """Compiles a kernel's helper, anew for each combination of types."""
    return numba.njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


def instruction(define: Callable[..., Any]) -> Callable[..., Any]:
    """`define` gets a context and the arguments' types. It gives the signature, and a function that emits the code."""
    return intrinsic(prefer_literal=True)(define)


def constant(value: bool | int, *arguments: Any) -> Any:
    """The definition of an instruction whose result follows from the types alone."""
    kind = types.boolean if isinstance(value, bool) else types.int64
    return kind(*arguments), lambda context, *_: context.get_constant(kind, value)


@instruction
def at(typing: Any, pointer: Any, offset: Any) -> Any:
    return pointer(pointer, types.int64), lambda context, builder, _, given: builder.gep(given[0], [given[1]])


@instruction
def pointer_to(typing: Any, address: Any, dtype: Any) -> Any:
    kind = types.CPointer(dtype.instance_type)

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.inttoptr(given[0], context.get_value_type(kind))

    return kind(types.int64, dtype), emit


@instruction
def as_reals(typing: Any, pointer: Any) -> Any:
    kind = types.CPointer(getattr(pointer.dtype, "underlying_float", pointer.dtype))
    return kind(pointer), lambda context, builder, _, given: builder.bitcast(given[0], context.get_value_type(kind))


@instruction
def is_complex(typing: Any, pointer: Any) -> Any:
    return constant(isinstance(pointer.dtype, types.Complex), pointer)


@instruction
def looked_up(typing: Any, order: Any, index: Any) -> Any:
    """order[index], or the index itself if `order` is no pointer."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        if not isinstance(order, types.CPointer):
            return given[1]
        return context.cast(builder, builder.load(builder.gep(given[0], [given[1]])), order.dtype, types.int64)

    return types.int64(order, types.int64), emit


@instruction
def keep_loops_plain(typing: Any) -> Any:
    """Stops LLVM from unrolling and vectorising this kernel's loops, which slows short rows and the compilation."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> None:
        builder.function.attributes.add("optsize")
        builder.function.attributes.add("noinline")  # into Numba's wrapper, which lacks the other attribute

    return types.void(), emit


@instruction
def lowest_bit(typing: Any, word: Any) -> Any:
    """Gives the place of the lowest set bit of a word that is not 0."""
    return types.int64(types.int64), lambda _, builder, __, given: builder.cttz(given[0], ir.IntType(1)(1))


@instruction
def count_bits(typing: Any, word: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, given: builder.ctpop(given[0])


@instruction
def either(typing: Any, condition: Any, first: Any, second: Any) -> Any:
    """Gives `first if condition else second` with no branch, for a condition that the processor cannot predict."""
    kind = typing.unify_types(first, second)

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        chosen = builder.select(*given)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return kind(types.boolean, kind, kind), emit


@instruction
def prefetch(typing: Any, pointer: Any, byte: Any) -> Any:
    """Of any address, valid or not."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, INT32, INT32, INT32])
        address = builder.gep(builder.bitcast(given[0], _BYTES), [given[1]])
        function = declared(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, INT32(0), INT32(3), INT32(1)])  # to read, into every cache, as data

    return types.void(pointer, types.int64), emit


@instruction
def pause(typing: Any) -> Any:
    """Some tens of nanoseconds of a spinning wait."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> None:
        if platform.machine().lower() in ("x86_64", "amd64"):
            kind = ir.FunctionType(ir.VoidType(), [])
            builder.call(declared(builder.module, kind, "llvm.x86.sse2.pause"), [])
        else:
            builder.fence("seq_cst")

    return types.void(), emit


@instruction
def peek(typing: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, builder, _, given: builder.load_atomic(given[0], "acquire", 8)


@instruction
def exchange(typing: Any, pointer: Any, new: Any) -> Any:
    """Gives the old value, as the next does."""
    return types.int64(pointer, types.int64), lambda _, builder, __, given: builder.atomic_rmw(
        "xchg", *given, "acq_rel"
    )


@instruction
def count_up(typing: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda _, builder, __, given: builder.atomic_rmw("add", *given, _INT64(1), "monotonic")


@instruction
def replace_if(typing: Any, pointer: Any, old: Any, new: Any) -> Any:
    """Whether it held `old`."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*given, "acq_rel", "acquire"), 1)

    return types.boolean(pointer, types.int64, types.int64), emit


@instruction
def call(typing: Any, function: Any, arguments: Any) -> Any:
    """Calls the C function at an address with a tuple of int64s and pointers, and ignores its result."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> None:
        values = cgutils.unpack_tuple(builder, given[1])
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in values])
        builder.call(builder.inttoptr(given[0], kind.as_pointer()), values)

    return types.void(types.int64, arguments), emit

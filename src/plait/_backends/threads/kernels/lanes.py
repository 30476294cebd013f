"""A fixed number of reals in vector registers. Complex numbers take two lanes each.

LLVM splits or pads them to fit the processor. Left to itself, it would keep a row's sums in memory.
"""

from __future__ import annotations

from typing import Any

from numba import types
from numba.extending import models, register_model

from plait._backends.threads.kernels.machine import INT32, constant, declared, inlined, instruction, ir, prefetch

_CACHE_LINE = 64


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count, self.itemsize = dtype, count, dtype.bitwidth // 8
        super().__init__(f"Lanes({dtype}, {count})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), lanes.count))


def _shuffled(builder: Any, first: Any, second: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT32, len(places)), places))


def _spread(context: Any, builder: Any, value: Any, kind: Any, lanes: Lanes) -> Any:
    if kind == lanes:
        return value
    empty = ir.Constant(context.get_value_type(lanes), None)
    first = builder.insert_element(empty, context.cast(builder, value, kind, lanes.dtype), INT32(0))
    return _shuffled(builder, first, empty, [0] * lanes.count)


@instruction
def zeros(typing: Any, pointer: Any, count: Any) -> Any:
    """Of the type that `pointer` points to. `count` is a literal."""
    lanes = Lanes(pointer.dtype, count.literal_value)
    return lanes(pointer, count), lambda context, *_: ir.Constant(context.get_value_type(lanes), None)


@instruction
def count_of(typing: Any, lanes: Any) -> Any:
    return constant(lanes.count, lanes)


@instruction
def bytes_of(typing: Any, lanes: Any) -> Any:
    return constant(lanes.count * lanes.itemsize, lanes)


@instruction
def load(typing: Any, pointer: Any, like: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.load(builder.bitcast(given[0], given[1].type.as_pointer()), align=like.itemsize)

    return like(pointer, like), emit


@instruction
def store(typing: Any, pointer: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, given: Any) -> None:
        builder.store(given[1], builder.bitcast(given[0], given[1].type.as_pointer()), align=lanes.itemsize)

    return types.void(pointer, lanes), emit


@instruction
def load_number(typing: Any, pointer: Any) -> Any:
    """Gives the real or complex number there, as one lane or two."""
    number = pointer.dtype
    lanes = Lanes(number.underlying_float, 2) if isinstance(number, types.Complex) else Lanes(number, 1)

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.load(builder.bitcast(given[0], context.get_value_type(lanes).as_pointer()), align=lanes.itemsize)

    return lanes(pointer), emit


def _first_lanes(context: Any, builder: Any, count: Any, lanes: Lanes) -> Any:
    numbers = Lanes(types.int64, lanes.count)
    each = ir.Constant(context.get_value_type(numbers), [*range(lanes.count)])
    return builder.icmp_signed("<", each, _spread(context, builder, count, types.int64, numbers))


def _call_intrinsic(builder: Any, name: str, lanes: Lanes, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in arguments])
    suffix = f"v{lanes.count}{lanes.dtype.name[0]}{lanes.dtype.bitwidth}"
    return builder.call(declared(builder.module, kind, name.format(suffix)), arguments)


@instruction
def load_first(typing: Any, pointer: Any, count: Any, like: Any) -> Any:
    """Loads at most `count` lanes, and gives -1 for the others. One number's lanes are always loaded whole."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        vector = given[2].type
        place = builder.bitcast(given[0], vector.as_pointer())
        if like.count <= 2:
            return builder.load(place, align=like.itemsize)
        rest = INT32(like.itemsize), _first_lanes(context, builder, given[1], like), ir.Constant(vector, -1)
        return _call_intrinsic(builder, "llvm.masked.load.{}.p0", like, vector, place, *rest)

    return like(pointer, types.int64, like), emit


@instruction
def store_first(typing: Any, pointer: Any, count: Any, lanes: Any) -> Any:
    """Stores the lanes that `load_first` would load."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> None:
        place = builder.bitcast(given[0], given[2].type.as_pointer())
        if lanes.count <= 2:
            builder.store(given[2], place, align=lanes.itemsize)
        else:
            rest = INT32(lanes.itemsize), _first_lanes(context, builder, given[1], lanes)
            _call_intrinsic(builder, "llvm.masked.store.{}.p0", lanes, ir.VoidType(), given[2], place, *rest)

    return types.void(pointer, types.int64, lanes), emit


@instruction
def kept_if(typing: Any, flag: Any, lanes: Any) -> Any:
    """Gives the lanes if the flag is 1, and zeros if it is 0, whatever they hold and with no branch."""
    bits = Lanes(types.Integer.from_bitwidth(lanes.dtype.bitwidth), lanes.count)

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        mask = _spread(context, builder, builder.neg(given[0]), types.int64, bits)
        return builder.bitcast(builder.and_(mask, builder.bitcast(given[1], mask.type)), given[1].type)

    return lanes(types.int64, lanes), emit


@instruction
def count_below(typing: Any, lanes: Any, limit: Any) -> Any:
    """Counts the integer lanes that are below the limit."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        below = builder.icmp_signed("<", given[0], _spread(context, builder, given[1], limit, lanes))
        return builder.zext(builder.ctpop(builder.bitcast(below, ir.IntType(lanes.count))), ir.IntType(64))

    return types.int64(lanes, limit), emit


@instruction
def holds(typing: Any, lanes: Any, value: Any) -> Any:
    """Says whether any of the integer lanes has that value."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        equal = builder.icmp_signed("==", given[0], _spread(context, builder, given[1], value, lanes))
        return builder.icmp_signed("!=", builder.bitcast(equal, ir.IntType(lanes.count)), ir.IntType(lanes.count)(0))

    return types.boolean(lanes, value), emit


@instruction
def nonzero_bits(typing: Any, lanes: Any) -> Any:
    """Gives a word with a bit for each of 64 integer lanes that is not 0."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.bitcast(builder.icmp_signed("!=", given[0], ir.Constant(given[0].type, None)), ir.IntType(64))

    return types.int64(lanes), emit


@instruction
def largest(typing: Any, like: Any) -> Any:
    """Gives the largest integer in each lane."""
    return like(like), lambda context, *_: ir.Constant(context.get_value_type(like), [like.dtype.maxval] * like.count)


@instruction
def add(typing: Any, first: Any, second: Any) -> Any:
    return first(first, second), lambda context, builder, _, given: builder.fadd(*given)


@instruction
def subtract(typing: Any, first: Any, second: Any) -> Any:
    return first(first, second), lambda context, builder, _, given: builder.fsub(*given)


@instruction
def divided(typing: Any, lanes: Any, divisor: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.fdiv(given[0], _spread(context, builder, given[1], divisor, lanes))

    return lanes(lanes, divisor), emit


@instruction
def times(typing: Any, factor: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.fmul(_spread(context, builder, given[0], factor, lanes), given[1])

    return lanes(factor, lanes), emit


@instruction
def add_product(typing: Any, sums: Any, factor: Any, lanes: Any) -> Any:
    """sums + factor * lanes, fused where the processor can. The factor is lanes, or one real."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        factors = _spread(context, builder, given[1], factor, lanes)
        return _call_intrinsic(builder, "llvm.fmuladd.{}", lanes, factors.type, factors, given[2], given[0])

    return lanes(sums, factor, lanes), emit


@instruction
def swapped(typing: Any, lanes: Any) -> Any:
    """Real parts for imaginary ones."""
    places = [(lane ^ 1) % lanes.count for lane in range(lanes.count)]
    return lanes(lanes), lambda context, builder, _, given: _shuffled(builder, given[0], given[0], places)


@instruction
def conjugate(typing: Any, lanes: Any) -> Any:
    places = [lane + lane % 2 * lanes.count for lane in range(lanes.count)]
    return lanes(lanes), lambda _, builder, __, given: _shuffled(builder, given[0], builder.fneg(given[0]), places)


@instruction
def total(typing: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        sums, count = given[0], lanes.count
        while count := count // 2:
            halves = (_shuffled(builder, sums, sums, [*range(start, start + count)]) for start in (0, count))
            sums = builder.fadd(*halves)
        return builder.extract_element(sums, INT32(0))

    return lanes.dtype(lanes), emit


@inlined
def prefetch_bytes(pointer: Any, count: int) -> None:
    for byte in range(0, count, _CACHE_LINE):
        prefetch(pointer, byte)
    prefetch(pointer, count - 1)

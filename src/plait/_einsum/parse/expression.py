"""Reads einsum's subscripts, in either form, and fits them to the operands' shapes."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from plait._errors import InvalidTypeError, InvalidValueError
from plait._problems.network import UNIT, Network

Labels: TypeAlias = tuple[Hashable, ...]  # with `...` for an ellipsis
# The text, or the interleaved form's labels of each operand and of the output.
Subscripts: TypeAlias = str | tuple[tuple[Labels, ...], Labels | None]

_SPACES = re.compile(r"[ \t\r\n\xa0]")  # other kinds of space are among opt_einsum's symbols
_LONGEST_TITLE = 80


class _Broadcast(NamedTuple):
    """This label marks an axis under the ellipsis."""

    from_end: int


def split_arguments(arguments: Sequence[Any]) -> tuple[Subscripts, Sequence[Any]]:
    """Splits einsum's positional arguments into the subscripts and the operands."""
    if len(arguments) > 1 and isinstance(arguments[0], str):
        return arguments[0], arguments[1:]
    if len(arguments) < 2:
        raise InvalidValueError('einsum takes subscripts and operands, as in einsum("ij,jk->ik", a, b)')
    if isinstance(arguments[0], bytes):
        return arguments[0].decode(errors="replace"), arguments[1:]
    output = _label_list(arguments[-1], "the output") if len(arguments) % 2 else None
    terms = tuple(_label_list(labels, f"operand {place}") for place, labels in enumerate(arguments[1::2]))
    return (terms, output), arguments[: 2 * len(terms) : 2]


def _label_list(labels: Any, owner: str) -> Labels:
    if isinstance(labels, np.ndarray) and labels.ndim == 1 and labels.dtype.kind in "iuU":
        labels = labels.tolist()
    if isinstance(labels, (list, tuple, range, str)):
        with suppress(TypeError):  # a tensor that holds an integer would be hashed by its identity
            found = tuple(operator.index(label) if hasattr(label, "__index__") else label for label in labels)
            frozenset(found)  # they must be hashable
            return found
    raise InvalidTypeError(
        f'the subscripts of {owner} are a {type(labels).__name__}. Write einsum("ij,jk->ik", a, b), or follow each '
        "operand with a list of its labels, as in einsum(a, [0, 1], b, [1, 2], [0, 2])"
    )


def title_of(subscripts: Subscripts) -> str:
    if isinstance(subscripts, str):
        text = f'"{subscripts}"'
    else:
        text = ", ".join(str(list(labels)) for labels in subscripts[0]).replace("Ellipsis", "...")
        text += "" if subscripts[1] is None else f" -> {list(subscripts[1])}".replace("Ellipsis", "...")
    return f"einsum({text if len(text) <= _LONGEST_TITLE else f'{text[:50]} [...] {text[-20:]}'})"


class Wiring(NamedTuple):
    """A wiring gives the label of each axis. An axis of extent 1 may be broadcast along a longer label."""

    axes: list[Labels]
    output_axes: Labels
    extents: dict[Hashable, int]


def wiring_of(subscripts: Subscripts, shapes: Sequence[tuple[int, ...]], unchecked: Collection[int] = ()) -> Wiring:
    """The extents of the operands in `unchecked` count as 1."""
    try:
        terms, output = _parse(subscripts) if isinstance(subscripts, str) else subscripts
        if len(terms) != len(shapes):
            raise InvalidValueError(f"the subscripts name {len(terms)} operands, but {len(shapes)} were given")
        axes = [_axes(term, shape, place) for place, (term, shape) in enumerate(zip(terms, shapes, strict=True))]
        extents = _extents(axes, [(1,) * len(each) if at in unchecked else each for at, each in enumerate(shapes)])
        return Wiring(axes, _output_axes(output, axes), extents)
    except InvalidValueError as error:
        is_typeset = isinstance(subscripts, str) and re.search("[\u2010-\u2015\u2026\u2192\u2212\uff0c]", subscripts)
        advice = f". {is_typeset[0]!r} counts as an index; type ',', '->' and '...' in ASCII" if is_typeset else ""
        raise InvalidValueError(f"{title_of(subscripts)}: {error}{advice}") from None


def network_of(subscripts: Subscripts, shapes: Sequence[tuple[int, ...]]) -> Network:
    axes, output_axes, extents = wiring_of(subscripts, shapes)
    labels = [label for label, extent in extents.items() if extent != 1]
    numbers = {label: number for number, label in enumerate(labels)}
    return Network(
        axes=tuple(
            tuple(UNIT if extent == 1 else numbers[label] for label, extent in zip(own, shape, strict=True))
            for own, shape in zip(axes, shapes, strict=True)
        ),
        output_axes=tuple(numbers.get(label, UNIT) for label in output_axes),
        extents=tuple(extents[label] for label in labels),
        names=tuple(map(name_of, labels)),
    )


def whole_network_of(wiring: Wiring, shapes: Sequence[tuple[int, ...]]) -> Network:
    """Gives a network in which every axis has a label. An axis that is broadcast gets a label of its own."""
    extents, names = [*wiring.extents.values()], [*map(name_of, wiring.extents)]
    numbers = {label: number for number, label in enumerate(wiring.extents)}

    def number_of(label: Hashable, extent: int) -> int:
        if extent == wiring.extents[label]:
            return numbers[label]
        extents.append(1)
        names.append("1")
        return len(extents) - 1

    axes = tuple(tuple(map(number_of, own, shape)) for own, shape in zip(wiring.axes, shapes, strict=True))
    return Network(axes, tuple(numbers[label] for label in wiring.output_axes), tuple(extents), tuple(names))


def name_of(label: Hashable) -> str:
    return f"...{-label.from_end}" if isinstance(label, _Broadcast) else str(label)


def _parse(text: str) -> tuple[tuple[Labels, ...], Labels | None]:
    inputs, arrow, output = _SPACES.sub("", text).partition("->")
    return tuple(map(_parse_term, inputs.split(","))), _parse_term(output) if arrow else None


def _parse_term(term: str) -> Labels:
    labels = re.findall(r"\.\.\.|.", term)
    for label in labels:
        if len(label) == 1 and label.isascii() and not label.isalnum():
            raise InvalidValueError(
                f"{label!r} in {term!r} is not an index. Use letters for indices, ',' between operands, "
                "one '->' before the output, and '...' for the remaining axes"
            )
    return tuple(... if label == "..." else label for label in labels)


def _expanded(term: Labels, count: int, owner: str) -> Labels:
    if term.count(...) > 1:
        raise InvalidValueError(f"{owner} has more than one '...'")
    if ... not in term:
        return term
    at = term.index(...)
    return (*term[:at], *(_Broadcast(count - axis) for axis in range(count)), *term[at + 1 :])


def _axes(term: Labels, shape: tuple[int, ...], place: int) -> Labels:
    named = [label for label in term if label is not ...]
    axes = _expanded(term, len(shape) - len(named), f"operand {place}")
    if len(axes) != len(shape):
        raise InvalidValueError(
            f"operand {place} has shape {shape}, so {len(shape)} axes, but {len(named)} indices "
            f"({', '.join(map(repr, named))})" + "; '...' stands for the others" * (len(shape) > len(named))
        )
    return axes


def named_label(label: Hashable) -> str:
    return f"axis {-label.from_end} of '...'" if isinstance(label, _Broadcast) else f"index {label!r}"


def _extents(axes: Sequence[Labels], shapes: Sequence[tuple[int, ...]]) -> dict[Hashable, int]:
    """Gives each label's extent. An extent of 1 is broadcast, but not along an operand's diagonal."""
    extents: dict[Hashable, int] = {}
    sources: dict[Hashable, int] = {}
    for place, (labels, shape) in enumerate(zip(axes, shapes, strict=True)):
        own: dict[Hashable, int] = {}
        for label, extent in zip(labels, shape, strict=True):
            if own.setdefault(label, extent) != extent:
                raise InvalidValueError(
                    f"{named_label(label)} is both {own[label]} and {extent} in operand {place}, "
                    f"shape {shape}; a diagonal needs equal extents"
                )
            if extents.get(label, 1) == 1:
                extents[label], sources[label] = extent, place
            elif extent not in (1, extents[label]):
                first = sources[label]
                raise InvalidValueError(
                    f"{named_label(label)} is {extents[label]} in operand {first}, shape {shapes[first]}, but "
                    f"{extent} in operand {place}, shape {shape}. They must be equal, or one must be 1"
                )
    return extents


def _output_axes(output: Labels | None, axes: Sequence[Labels]) -> Labels:
    counts = Counter(label for labels in axes for label in labels)
    broadcast = sum(isinstance(label, _Broadcast) for label in counts)
    if output is None:
        once: list[Any] = [label for label, count in counts.items() if count == 1 and not isinstance(label, _Broadcast)]
        try:
            output = (..., *sorted(once))
        except TypeError:
            raise InvalidValueError("these labels cannot be sorted, so list the output's labels too") from None
    if broadcast and ... not in output:
        raise InvalidValueError(f"'...' stands for {broadcast} axes of the operands, so the output needs it too")
    output = _expanded(output, broadcast, "the output")
    for label, count in Counter(output).items():
        if count > 1:
            raise InvalidValueError(f"{named_label(label)} appears {count} times in the output")
        if label not in counts:
            raise InvalidValueError(f"{named_label(label)} is in the output, but in no operand")
    return output

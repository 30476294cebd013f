"""A single call with block tensors. One that repeats finds its contraction again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from plait._blocks.layout import BlockLayout
from plait._blocks.tensor import BlockTensor
from plait._core.cache import BoundedCache
from plait._einsum.blocks.contraction import UNPLANNED, Contraction
from plait._einsum.blocks.formula import Factor, Formula, formula_for
from plait._einsum.blocks.request import Operand, operand_of, options_for, request_for, target_of
from plait._einsum.dense.gpu.workspace import Shortage
from plait._einsum.parse.expression import Subscripts
from plait._einsum.parse.keywords import Keywords
from plait._einsum.parse.signature import scalars_for
from plait._runtime.arrays import Dense

# A sweep meets each layout once, so the caches must not hold much.
_CAPACITY, _LARGE_BYTES, _MOST_BYTES = 128, 1 << 20, 1 << 26  # of an entry's layouts and tables

_formulas = BoundedCache[Formula](_CAPACITY)
_contractions = BoundedCache[Contraction](_CAPACITY)
_large_contractions = BoundedCache[Contraction](8)


def contract(subscripts: Subscripts, given: Sequence[Any], keywords: Keywords) -> Any:
    operands, target = [operand_of(each, f"operand {at}") for at, each in enumerate(given)], target_of(keywords.out)
    key = subscripts, tuple(each.kind for each in operands), target and target.kind
    key_types = [each.layout._key_types for each in operands if each.layout]
    if not (formula := _formulas.get((key, *key_types))):
        formula = formula_for(*key)
        if formula.nbytes <= _LARGE_BYTES:
            _formulas.put((key, *key_types), formula)
    array, layout = evaluate(formula, operands, keywords, target and target.dense)
    return keywords.out if target else BlockTensor._of(layout, array) if layout else array


def evaluate(
    formula: Formula, operands: Sequence[Operand], keywords: Keywords, out: Dense | None = None
) -> tuple[Any, BlockLayout | None]:
    """Gives the result's array, and its layout unless it is dense."""
    options = options_for(keywords)
    request, model = request_for(formula, operands, out, keywords, options)
    alpha, beta = scalars_for(request, keywords.alpha, keywords.beta, out is not None)
    arrays = [each.dense for each in operands]
    arguments = arrays, out, model, alpha, beta, options.stream, options.allocator, keywords.progress
    if contraction := _contractions.get(request) or _large_contractions.get(request):
        try:
            return contraction.run(*arguments), contraction.layout
        except Shortage:  # less memory is free than when it was sliced
            _contractions.discard(request)
            _large_contractions.discard(request)

    place = replace(options.place(request.device, model, *arrays, out), allocator=None)  # the tables outlast the call
    if place.gpu and place.stream:
        place.gpu.refuse_capture(place.stream, UNPLANNED)
    contraction = Contraction(request, place, model, progress=keywords.progress)
    result = contraction.run(*arguments)
    nbytes = contraction.table_bytes + formula._replace(result=Factor((), contraction.layout)).nbytes
    if nbytes <= _MOST_BYTES:
        (_contractions if nbytes <= _LARGE_BYTES else _large_contractions).put(request, contraction)
    return result, contraction.layout

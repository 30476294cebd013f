"""The signature by which a repeated call finds its route: the least that tells two calls apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from plait._runtime.arrays import Dense, DType, as_array, describe, framework_of, known_framework
from plait._runtime.numbers.contraction_types import scalar_for
from plait._runtime.numbers.scalars import Factor, are_plain, factor_of, is_scalar, may_vanish, missing_out


def signature_of(operands: Sequence[Any], out: Any) -> tuple[Sequence[Any], list[Any], list[int]]:
    """Gives the operands as arrays, then the kinds and the addresses of those and of any `out`."""
    kinds, addresses = [], []
    for array in operands if out is None else (*operands, out):
        framework = known_framework(type(array))
        if framework is None:
            if out is not None:
                describe(out, "out")
            return signature_of([dense.source for dense in describe_all(operands)], out)
        kind, address = framework.signature_of(array)
        kinds.append(kind)
        addresses.append(address)
    return operands, kinds, addresses


def describe_all(operands: Sequence[Any]) -> list[Dense]:
    return [describe(as_array(operand), f"operand {place}") for place, operand in enumerate(operands)]


def scalar_kind(value: Any) -> object:
    """Gives what decides the result's dtype, and whether a library can take the scalar."""
    kind = type(value)
    if kind is int or kind is float or kind is bool or kind is complex:
        return kind, not value, value == 1, may_vanish(value)
    if is_scalar(value):
        return np.asarray(value).dtype, not value, may_vanish(complex(value))
    if not (framework := framework_of(value)):
        return kind
    factor = factor_of(value, "alpha or beta")
    return framework.signature_of(value)[0], not factor, are_plain(factor, 0)


class _Typed(Protocol):
    @property
    def dtype(self) -> DType: ...

    @property
    def device(self) -> int: ...


def scalars_for(request: _Typed, alpha: Any, beta: Any, has_out: bool) -> tuple[Factor, Factor]:
    if not (type(alpha) is int and alpha == 1):
        alpha = scalar_for(request.dtype, request.device, alpha, "alpha")
    if not (type(beta) is int and beta == 0):
        beta = scalar_for(request.dtype, request.device, beta, "beta")
    if beta and not has_out:
        raise missing_out(beta)
    return alpha, beta

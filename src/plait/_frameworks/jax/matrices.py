"""Matrices that kernels can read, for the structures that JAX has traced."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from plait._errors import InvalidValueError
from plait._frameworks.pytrees import Structure
from plait._matrix.matrix import SparseMatrix, from_view, sharing
from plait._matrix.pattern import Pattern
from plait._matrix.plan_cache import PlanCache
from plait._runtime.arrays import Array, DType, describe
from plait._runtime.devices import device_name
from plait._runtime.places import Place


def reading(structure: Structure, values: Array) -> SparseMatrix:
    """Gives the matrix on an array of NumPy or CuPy, which is on the structure's device."""
    plain = sharing(structure.pattern, values)
    storage = plain._any_view.storage
    storage.assembly = structure.assembly
    return from_view(structure.view_of(storage), plain._plans)


def blank_matrix(structure: Structure, shape: tuple[int, ...], dtype: DType) -> SparseMatrix:
    """Gives the matrix on ones that take no memory."""
    with (place := Place.on(structure.device)).allocating("tracing a call") as xp:
        return reading(structure, xp.broadcast_to(place.bring(np.ones(1, dtype)), shape))


def moved(structure: Structure, place: Place) -> Structure:
    """Gives the structure on the place's device. The pattern keeps that copy."""
    if structure.device == place.device:
        return structure
    pattern, assembly = structure.pattern, structure.assembly

    def here(array: Array) -> Array:
        with place.allocating("copying a pattern"):
            return None if array is None else place.fetch(describe(array, "a pattern"))

    def copy() -> Pattern:
        return replace(pattern, indptr=here(pattern.indptr), indices=here(pattern.indices), is_lent=False)

    there = pattern.derive(place, ("on", place.device), copy, keep=True)
    if structure.in_source_order and "source" not in there.kept:
        there.kept["source"] = replace(assembly, order=here(assembly.order), starts=here(assembly.starts))
    return replace(structure, pattern=there, device=place.device)


def following(matrix: SparseMatrix, place: Place) -> SparseMatrix:
    """Gives the matrix, or a copy on the place's device that gets its new values too."""
    view, storage = matrix._any_view, matrix._any_view.storage
    if storage.device == place.device:
        return matrix
    if storage.changes_externally:
        raise InvalidValueError(
            f"JAX runs the function on {device_name(place.device)}, but a matrix reads its values from an array on "
            f"{device_name(storage.device)}; move the matrix and the array, or give with_values an array of JAX"
        )
    return from_view(view.on(storage.on(place)), PlanCache())


def pattern_of_view(matrix: SparseMatrix) -> tuple[Pattern, int]:
    """Gives the pattern of a result that has the view's entries, and its device."""
    view, storage = matrix._any_view, matrix._any_view.storage
    pattern = view.steps(place := storage.place(), storage, view.dtype, scaled=False)[-1].selection.pattern
    return pattern.for_all_results(place), storage.device


def same_or_new(result: SparseMatrix, operands: Sequence[Structure]) -> tuple[Pattern, int]:
    """Gives an operand's pattern if the result's equals it, since a loop must give back the pytree that it took."""
    storage = result._view.storage
    pattern = storage.pattern
    with storage.reading(place := storage.place(), "comparing patterns", pattern_only=True) as xp:
        for other in (each.pattern for each in operands if each.device == storage.device and not each.pattern.is_lent):
            if other.shape == pattern.shape and all(map(xp.array_equal, other.csr, pattern.csr)):
                return other, storage.device
        place.wait()
    return pattern, storage.device

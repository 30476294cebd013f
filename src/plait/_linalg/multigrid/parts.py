"""Chooses the back end's functions for a place."""

from __future__ import annotations

from types import ModuleType

from plait._backends.native.multigrid import aggregation as gpu_aggregation
from plait._backends.native.multigrid import matrices as gpu_matrices
from plait._backends.scipy.multigrid import aggregation as host_aggregation
from plait._backends.scipy.multigrid import matrices as host_matrices
from plait._backends.shared.multigrid import BlockMatrix, Kind, Step
from plait._runtime.arrays import Array
from plait._runtime.places import Place


def matrices(place: Place) -> ModuleType:
    return gpu_matrices if place.gpu else host_matrices


def aggregation(place: Place) -> ModuleType:
    return gpu_aggregation if place.gpu else host_aggregation


def times(place: Place, a: BlockMatrix, x: Array) -> Array:
    y = place.xp.empty(a.shape[0], x.dtype)
    matrices(place).prepared(place, Step(Kind.PRODUCT, a, x, y))(place.stream)
    return y

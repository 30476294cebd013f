"""Chooses the back end's functions for a place."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from plait._backends.native.multigrid import aggregation as gpu_aggregation
from plait._backends.native.multigrid import matrices as gpu_matrices
from plait._backends.scipy.multigrid import aggregation as host_aggregation
from plait._backends.scipy.multigrid import matrices as host_matrices
from plait._backends.shared.multigrid import BlockMatrix, Kind, Step
from plait._backends.threads import multigrid as threads
from plait._runtime.arrays import Array
from plait._runtime.places import Place


def matrices(place: Place) -> ModuleType:
    return gpu_matrices if place.gpu else host_matrices


def aggregation(place: Place) -> ModuleType:
    return gpu_aggregation if place.gpu else host_aggregation


def prepared(place: Place, step: Step) -> Callable[[Any], object]:
    """Gives a function of the stream that does the step."""
    if place.gpu:
        return gpu_matrices.prepared(place, step)
    return threads.prepared(step) or host_matrices.prepared(step)


def times(place: Place, a: BlockMatrix, x: Array) -> Array:
    y = place.xp.empty(a.shape[0], x.dtype)
    prepared(place, Step(Kind.PRODUCT, a, x, y))(place.stream)
    return y

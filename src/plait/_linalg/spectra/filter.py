"""A Chebyshev polynomial of A, with which a Lanczos step does many products for one pass over its basis."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from plait._linalg.engine.operator import Operator
from plait._linalg.engine.recording import Vector
from plait._runtime.arrays import Array

# The polynomial is about cosh(_GROWTH) at the outermost eigenvalue. More would need more products in all.
_GROWTH, _HIGHEST_DEGREE = 2.5, 25


class Filter(NamedTuple):
    """It is at most 1 in size within `radius` of `center`. Being odd, it keeps the order of what lies beyond."""

    center: float = 0.0
    radius: float = 1.0
    degree: int = 1

    @classmethod
    def between(cls, low: float, high: float, outermost: float) -> Filter:
        center, radius = (low + high) / 2, abs(high - low) / 2
        rate = math.acosh(max(abs(outermost - center) / radius, 1 + 1e-9))
        return cls(center, radius, (min(int(_GROWTH / rate), _HIGHEST_DEGREE) - 1) | 1)

    def record(self, a: Operator, v: Vector) -> Vector:
        if self.degree == 1:
            return a(v)
        run = v.recording
        slope, offset = run.constant(2 / self.radius), run.constant(2 * self.center / self.radius)
        product, older, newer = a(v), run.vector(v.length), run.vector(v.length)
        newer.set((slope * 0.5) * product - (offset * 0.5) * v)
        for degree in range(2, self.degree + 1):
            older.set(slope * a(newer, product) - offset * newer - (v if degree == 2 else older))
            older, newer = newer, older
        return newer

    def eigenvalues(self, filtered: Array) -> Array:
        """Inverts the polynomial. What it has damped stays between its ends."""
        if self.degree == 1:
            return filtered
        outside = np.sign(filtered) * np.cosh(np.arccosh(np.maximum(abs(filtered), 1)) / self.degree)
        return self.center + self.radius * np.where(abs(filtered) > 1, outside, filtered)

    def residual_share(self, filtered: Array) -> Array:
        """Gives the residual for the polynomial with which that for A is at most 1."""
        if self.degree == 1:
            return np.ones_like(filtered)
        return np.maximum(abs(filtered) - 1, 0) / (abs(self.eigenvalues(filtered) - self.center) + self.radius)

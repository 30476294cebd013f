"""What the problems of all operations on matrices share."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from plait._core.problem import Problem
from plait._problems.layouts import DenseLayout
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu


@dataclass(frozen=True, eq=False)
class MatrixProblem(Problem):
    place: Place
    title: str = field(default="", kw_only=True)

    @property
    def on_gpu(self) -> bool:
        return self.place.gpu is not None

    @property
    def gpu(self) -> Gpu:
        assert self.place.gpu
        return self.place.gpu

    @property
    def timed_operands(self) -> list[DenseLayout]:
        """Describes the inputs and the output on which a plan times the candidates. With none, the rule chooses."""
        return []

    def __str__(self) -> str:
        return self.title

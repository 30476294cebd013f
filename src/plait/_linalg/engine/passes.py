"""Fuses a section's statements into passes, each of which reads and writes its vectors once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from plait._linalg.engine.recording import Statement

MOST_ARRAYS = 16  # as in passes.cu


@dataclass
class Pass:
    """Its scalar statements all run before its first element, so none of them can use one of its own dot products."""

    totals: list[str]  # the dot products of the pass before, which this one adds up
    statements: list[Statement] = field(default_factory=list)
    arrays: list[int] = field(default_factory=list)
    loaded: list[int] = field(default_factory=list)  # at the element's own index
    gathered: set[int] = field(default_factory=set)  # at any index
    written: set[int] = field(default_factory=set)
    dots: list[str] = field(default_factory=list)
    extent: int | None = None  # a vector whose length is the pass's

    def can_take(self, statement: Statement, lengths: Sequence[int]) -> bool:
        if any(name in self.dots for name in statement.scalars):
            return False
        if not (vectors := _vectors_of(statement)):
            return True
        if self.extent is not None and lengths[vectors[0]] != lengths[self.extent]:
            return False
        reads_others_work = statement.kind == "gather" and statement.vectors[0] in self.written
        fits = len({*self.arrays, *vectors}) <= MOST_ARRAYS
        return fits and not reads_others_work and statement.vector not in self.gathered

    def take(self, statement: Statement) -> None:
        self.statements.append(statement)
        if not (vectors := _vectors_of(statement)):
            return
        self.extent, self.arrays = vectors[0], [*dict.fromkeys([*self.arrays, *vectors])]
        if statement.kind == "gather":
            self.gathered.update(statement.vectors)
        else:
            self.loaded = [*dict.fromkeys([*self.loaded, *(at for at in statement.vectors if at not in self.written)])]
        if statement.kind == "dot":
            self.dots.append(statement.scalar)
        else:
            self.written.add(statement.vector)


def _vectors_of(statement: Statement) -> tuple[int, ...]:
    return statement.vectors if statement.vector < 0 else (statement.vector, *statement.vectors)


def fused(statements: Sequence[Statement], lengths: Sequence[int]) -> list[Pass | Statement]:
    """Gives the passes, and between them the statements that are kernels of their own."""
    steps: list[Pass | Statement] = []
    current = Pass([])
    for statement in statements:
        stands_alone = statement.kind in ("apply", "extend")
        # Scalar statements alone can wait for the pass that follows an operator.
        if current.arrays if stands_alone else not current.can_take(statement, lengths):
            steps.append(current)
            current = Pass(current.dots)
        if stands_alone:
            steps.append(statement)
        else:
            current.take(statement)
    while current.statements or current.totals:
        steps.append(current)
        current = Pass(current.dots)
    return steps

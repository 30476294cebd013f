"""One contraction to time: its operands, its reference, and its results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import opt_einsum
from opt_einsum.paths import ssa_to_linear

from plait._bench.contenders import Contender
from plait._bench.measure import THOROUGH, Pace, Timing, take_turns
from plait._core.cost_model import machine_for
from plait._einsum.order.search import Search
from plait._einsum.parse.expression import network_of, title_of
from plait._runtime.arrays import Array, DType
from plait._runtime.places import Place


@dataclass
class EinsumResult(Timing):
    name: str
    expression: str
    shapes: list[tuple[int, ...]]
    dtype: str

    @property
    def subject(self) -> str:
        return self.name

    @property
    def heading(self) -> str:
        return f"{self.name}: {self.dtype}"


class EinsumCase:
    """The operands are positive and scaled so that no sum cancels or overflows, and each element can be checked."""

    def __init__(
        self, subscripts: str, shapes: Sequence[tuple[int, ...]], dtype: DType, place: Place, name: str = ""
    ) -> None:
        self.subscripts, self.place, self.dtype, self.name = subscripts, place, dtype, name or title_of(subscripts)
        self.network = network = network_of(subscripts, shapes)
        self.nbytes = sum(map(network.size, (*network.terms, network.output))) * dtype.itemsize
        place.require_memory(self.nbytes, "the operands and the result")
        random, seen = place.xp.random.default_rng(0), {*network.output}
        self.operands: list[Array] = []
        for shape, term in zip(shapes, network.terms, strict=True):
            values = place.xp.asarray(random.random(shape) + 0.5)
            if dtype.kind == "c":
                values = values + 0.1j * (random.random(shape) - 0.5)
            values /= max(network.size({*term} - seen), 1)
            self.operands.append(place.xp.asarray(values, dtype))
            seen.update(term)
        self.expected = self._reference()

    def _reference(self) -> Array:
        """Computes the right result by opt_einsum on NumPy or CuPy, in double precision. Only the order is plait's."""
        precise = [each.astype(np.result_type(each.dtype, np.float64), copy=False) for each in self.operands]
        path: Any = "auto"
        if len(precise) > 2 and not self.network.is_empty:
            search = Search(self.network, machine_for(self.place.device, precise[0].dtype))
            path = ssa_to_linear(search.run(100, progress=False, repeatable=True)[0][0].path)
        return opt_einsum.contract(self.subscripts, *precise, optimize=path)

    def poisoned_result(self) -> Array:
        return self.place.xp.full(self.network.shape, np.nan, self.dtype)

    def measure(self, contenders: Sequence[Contender], pace: Pace = THOROUGH) -> list[EinsumResult]:
        xp, tolerance = (
            self.place.xp,
            float(2**-7 if self.dtype.name == "bfloat16" else np.finfo(self.dtype).eps) ** 0.6,
        )

        def judge(result: Timing, found: Any) -> None:
            found = xp.from_dlpack(found) if hasattr(found, "layout") else xp.asarray(found)
            errors = abs(found.astype(self.expected.dtype, copy=False) - self.expected) / (
                abs(self.expected) + np.finfo(float).tiny
            )
            deviation = float(errors.max()) if errors.size else 0.0
            result.judge(deviation, deviation <= tolerance, self.nbytes)

        subject = self.name, self.subscripts, [each.shape for each in self.operands], str(self.dtype)
        results = [EinsumResult(*subject, contender=each.name, is_plait=each.is_plait) for each in contenders]
        take_turns(self, contenders, results, judge, rehearse=False, pace=pace)
        return results

"""Writes a method's passes as CUDA functions, for passes.cu."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import NamedTuple

from plait._kernels import sources
from plait._linalg.engine.passes import Pass, fused
from plait._linalg.engine.recording import Recording, Statement
from plait._runtime.arrays import DType
from plait._runtime.cuda.launch import KernelName, c_type

ONLY_COPIES_STATE = 0  # the number of the pass that has no statements
_BYTES_IN_FLIGHT = 80  # for each thread: enough to keep the memory busy, and few enough for its registers


class Launch(NamedTuple):
    number: int  # of its function
    arrays: list[int]
    extent: int | None
    dots: int


class Compiled(NamedTuple):
    kernel: KernelName
    sections: dict[str, list[Launch | Statement]]
    slots: dict[str, int]  # in the state, of the scalars that outlast a pass
    stored: set[int]  # the vectors that outlast a pass
    most_dots: int


class _Method(NamedTuple):
    """This is all of a recording that decides its code."""

    dtype: DType
    sections: tuple[tuple[str, tuple[Statement, ...]], ...]
    scalars: tuple[bool, ...]
    variables: tuple[str, ...]
    lengths: tuple[int, ...]  # for each vector, the first that has its length
    dtypes: tuple[tuple[int, DType], ...]
    outputs: frozenset[int]


def compiled(recording: Recording) -> Compiled:
    sections = tuple((name, tuple(statements)) for name, statements in recording.sections.items())
    scalars = tuple(recording.scalars), tuple(recording.variables)
    lengths, dtypes = tuple(map(recording.lengths.index, recording.lengths)), tuple(recording.dtypes.items())
    return _compiled(_Method(recording.dtype, sections, *scalars, lengths, dtypes, frozenset(recording.outputs)))


@lru_cache(256)
def _compiled(method: _Method) -> Compiled:
    sections = {name: fused(statements, method.lengths) for name, statements in method.sections}
    steps = [step for section in sections.values() for step in section]
    passes = [step for step in steps if isinstance(step, Pass)]
    lasting = [*method.variables, *(name for each in passes for name in _inputs(each))]
    slots = {name: slot for slot, name in enumerate(dict.fromkeys(lasting))}
    stored = set(method.outputs)
    for step in steps:
        stored.update([*step.loaded, *step.gathered] if isinstance(step, Pass) else (step.vector, *step.vectors))

    # Arrays are numbered within a pass, so the steps of a recurrence can share one function.
    functions: dict[str, int] = {}

    def launch(step: Pass, used_once: Collection[int] = ()) -> Launch:
        body = "\n".join(_Writer(step, method, slots, stored, used_once).lines())
        return Launch(functions.setdefault(body, len(functions)), step.arrays, step.extent, len(step.dots))

    launch(Pass([]))
    launches = {
        name: [launch(step, once) if isinstance(step, Pass) else step for step in section]
        for name, section in sections.items()
        for once in [_used_once(section) if name == "step" else ()]
    }
    cases = "".join(f"if (pass.number == {number}) {{\n{body}\nreturn;\n}}\n" for body, number in functions.items())
    text = f"template <class T>\n__device__ __forceinline__ void select_pass(const Pass& pass) {{\n{cases}}}\n"
    kernel = KernelName(sources()["run_pass"], "run_pass", (method.dtype,), text)
    return Compiled(kernel, launches, slots, stored, max(len(each.dots) for each in [Pass([]), *passes]))


def _used_once(section: list[Pass | Statement]) -> set[int]:
    """Gives the vectors that only one pass of an iteration touches, and which should leave the cache to the others."""
    uses = Counter(
        at for step in section for at in (step.arrays if isinstance(step, Pass) else (step.vector, *step.vectors))
    )
    return {vector for vector, count in uses.items() if count == 1}


def _inputs(step: Pass) -> list[str]:
    """Gives the scalars that the pass reads before it sets them."""
    known, needed = {*step.totals}, []
    for statement in step.statements:
        needed += [name for name in statement.scalars if name not in known]
        known.update((statement.scalar, *statement.scalars))
    return needed


class _Writer:
    """A stop lets the element-wise statements before it run. `reached` counts those."""

    def __init__(
        self, step: Pass, method: _Method, slots: dict[str, int], stored: set[int], used_once: Collection[int]
    ) -> None:
        self._step, self._method, self._slots, self._stored = step, method, slots, stored
        self._dtypes = dict(method.dtypes)
        self._local = {vector: f"v{place}" for place, vector in enumerate(step.arrays)}
        self._factors: list[str] = []
        self._streamed = {name for vector, name in self._local.items() if vector in used_once}
        self._loads = [
            f"e.{name} = load_streamed({name} + i);" if name in self._streamed else f"e.{name} = {name}[i];"
            for name in map(self._local.get, step.loaded)
        ]
        self._fields: list[str] = []
        self._scalar_lines: list[str] = []
        self._element_lines: list[str] = []
        self._first_writes: dict[int, int] = {}
        for statement in step.statements:
            getattr(self, f"_{statement.kind}")(statement)

    def _scalar_type(self, name: str) -> str:
        return "Number" if self._method.scalars[int(name[1:])] else "double"

    def _array_type(self, vector: int) -> str:
        return c_type(self._dtypes.get(vector, self._method.dtype))

    def _of(self, vector: int) -> str:
        return f"e.{self._local[vector]}"

    def _let(self, statement: Statement) -> None:
        self._scalar_lines.append(f"{statement.scalar} = {statement.text};")

    def _stop(self, statement: Statement) -> None:
        self._scalar_lines.append(f"if (!{statement.scalars[0]}) {{ control.status = {statement.number}; break; }}")

    def _count(self, statement: Statement) -> None:
        arguments = ", ".join(statement.scalars)
        self._scalar_lines.append(f"control.count_iteration(pass.residuals, {arguments}, pass.writes_state());")

    def _combine(self, statement: Statement) -> None:
        value = "T{}"
        for factor, scalar, vector in statement.terms:
            name = f"Real<T>({factor!r})"
            if scalar:
                name, kind = f"c{len(self._factors)}", "T" if self._scalar_type(scalar) == "Number" else "Real<T>"
                self._factors.append(f"{kind} {name}{{}};")
                self._scalar_lines.append(f"{name} = convert<{kind}>({factor!r} * {scalar});")
            value = f"multiply_add({name}, {self._of(vector)}, {value})"
        self._assign(statement.vector, value)

    def _scale(self, statement: Statement) -> None:
        diagonal, x = map(self._of, statement.vectors)
        self._assign(statement.vector, f"multiply_add(conjugate_if({statement.number:d}, {diagonal}), {x}, T{{}})")

    def _gather(self, statement: Statement) -> None:
        (x, *csr), name = (self._local[each] for each in statement.vectors), f"g{len(self._fields)}"
        self._fields.append(f"T {name};")
        self._loads.append(f"e.{name} = row_times({', '.join(csr)}, {x}, i);")
        self._assign(statement.vector, f"e.{name}")

    def _dot(self, statement: Statement) -> None:
        (x, y), own = map(self._of, statement.vectors), f"sums[{self._step.dots.index(statement.scalar)}]"
        self._element(f"{own} = multiply_add(conjugate({x}), {y}, {own});")

    def _assign(self, vector: int, value: str) -> None:
        self._first_writes.setdefault(vector, len(self._element_lines))
        self._element(f"{self._of(vector)} = {value};")

    def _element(self, line: str) -> None:
        self._element_lines.append(f"if (reached > {len(self._element_lines)}) {line}")
        self._scalar_lines.append(f"reached = {len(self._element_lines)};")

    def lines(self) -> Iterator[str]:
        if self._step.arrays:
            yield from self._first_loads()
        yield from self._scalars()
        if self._step.arrays:
            yield from self._elements()

    def _first_loads(self) -> Iterator[str]:
        step = self._step
        for place, (vector, name) in enumerate(self._local.items()):
            yield f"const auto {name} = static_cast<{self._array_type(vector)}*>(pass.arrays[{place}]);"
        own = [vector for vector in step.arrays if vector in step.loaded or vector in step.written]
        fields = [*(f"{self._array_type(vector)} {self._local[vector]};" for vector in own), *self._fields]
        loaded_bytes = max(len(step.loaded), 1) * self._method.dtype.itemsize
        items = 1 if step.gathered else min(max(_BYTES_IN_FLIGHT // loaded_bytes, 1), 4)
        yield f"struct Element {{ {' '.join(fields)} }};"
        yield f"const auto load = [&](int64 i, Element& e) {{ {' '.join(self._loads)} }};"
        yield f"Elements<Element, {items}, decltype(load)> elements(pass, load);"

    def _scalars(self) -> Iterator[str]:
        step, slots = self._step, self._slots
        assigned = [*step.totals, *(each.scalar for each in step.statements if each.kind == "let")]
        yield "Control control = *pass.before;"
        for name in dict.fromkeys([*_inputs(step), *assigned]):
            kind = self._scalar_type(name)
            yield f"{kind} {name} = pass.kept<{kind}>({slots[name]});" if name in slots else f"{kind} {name}{{}};"
        if step.totals:
            yield f"Wide<T> totals[{len(step.totals)}]{{}};\npass.add_up(totals);"
        yield from self._factors
        yield "[[maybe_unused]] int reached = 0;\nwhile (control.status == RUNNING) {"
        yield from (f"{name} = totals[{place}];" for place, name in enumerate(step.totals))
        yield from self._scalar_lines
        yield "break;\n}\npass.copy_scalars();\nif (pass.writes_state()) *pass.after = control;"
        yield from (f"pass.keep({slots[name]}, {name});" for name in dict.fromkeys(assigned) if name in slots)

    def _elements(self) -> Iterator[str]:
        dots = len(self._step.dots)
        yield "if (!reached || blockIdx.x == 0) return;"
        yield f"Wide<T> sums[{dots}]{{}};" * bool(dots)
        yield "elements.for_each([&](int64 i, Element& e) {"
        yield from self._element_lines
        for vector, first in self._first_writes.items():
            if vector in self._stored:
                name = self._local[vector]
                store = f"store_streamed({name} + i, e.{name})" if name in self._streamed else f"{name}[i] = e.{name}"
                yield f"if (reached > {first}) {store};"
        yield "});"
        yield "pass.post(sums);" * bool(dots)

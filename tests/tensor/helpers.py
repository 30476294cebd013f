import json
from dataclasses import dataclass
from string import ascii_letters

import numpy as np
import opt_einsum

import plait
from plait._core.cache import BoundedCache
from plait._einsum.dense.single import call, preparation
from tests.helpers import host, random_values


@dataclass(frozen=True)
class Contractor:
    """A back end of einsum, and its device. "auto" is on a GPU."""

    backend: str

    @property
    def on_gpu(self):
        return self.backend != "numpy"

    @property
    def device(self):
        return "cuda:0" if self.on_gpu else "cpu"

    @property
    def xp(self):
        if not self.on_gpu:
            return np
        import cupy

        return cupy

    def array(self, values, dtype=None):
        return self.xp.array(values, dtype)

    def arrays(self, *values):
        return [*map(self.array, values)]

    def einsum(self, *arguments, **options):
        return plait.einsum(*arguments, backend=self.backend, **options)

    def plan(self, *arguments, **options):
        return plait.plan(plait.einsum, *arguments, backend=self.backend, **options)

    def run(self, planned, subscripts, *operands, **options):
        if not planned:
            return self.einsum(subscripts, *operands, **options)
        with self.plan(subscripts, *operands, **options) as plan:
            return plan(*operands, out=options.get("out"))


def forget_contractions(monkeypatch, capacity=1024):
    """Gives single calls empty caches, until the test ends."""
    for name in ("_prepared", "_outlined", "_seen_once", "_expressions", "contractions"):
        monkeypatch.setattr(call, name, BoundedCache(capacity))
    monkeypatch.setattr(preparation, "contractions", call.contractions)


def operands_for(rng, subscripts, extents, dtype="float64"):
    """`extents` is a number, or gives one for each label."""
    extent_of = extents.get if isinstance(extents, dict) else lambda label: extents
    terms = subscripts.partition("->")[0].split(",")
    return [np.asarray(random_values(rng, [*map(extent_of, term)], dtype)) for term in terms]


def reference(subscripts, *operands):
    """In double precision, with the sum of each element's terms' sizes."""
    exact = [host(each).astype(np.complex128 if host(each).dtype.kind == "c" else np.float64) for each in operands]
    contract = np.einsum if len(operands) <= 2 and subscripts.isascii() else opt_einsum.contract
    optimize = len(operands) > 2 or max(each.size for each in exact) > 5000
    return contract(subscripts, *exact, optimize=optimize), contract(subscripts, *map(abs, exact), optimize=optimize)


def assert_einsum(found, subscripts, *operands, alpha=1, beta=0, old=0):
    found = host(found)
    expected, magnitude = reference(subscripts, *operands)
    expected, magnitude = alpha * expected + beta * old, abs(alpha) * magnitude + abs(beta * old)
    assert found.shape == np.shape(expected)
    bound = (16 + 2 * len(operands)) * np.finfo(found.dtype).eps * magnitude
    wrong = ~(abs(found - expected) <= bound)
    assert not wrong.any(), (
        f"{subscripts}: {wrong.sum()} of {wrong.size} are wrong, from {np.argwhere(wrong)[:4].tolist()}"
    )


def random_expression(rng, most_operands=5, extents=(1, 2, 2, 3, 4, 5, 7)):
    """With diagonals, scalars, and labels that one, two or many operands have."""
    labels = [*ascii_letters[: rng.integers(1, 8)]]
    sizes = {label: int(rng.choice(extents)) for label in labels}
    count = rng.integers(1, most_operands + 1)
    terms = [
        "".join(rng.choice(labels, size := rng.integers(0, 5), size > len(labels) or rng.random() < 0.2))
        for _ in range(count)
    ]
    used = rng.permutation(sorted({*"".join(terms)}))
    return f"{','.join(terms)}->{''.join(label for label in used if rng.random() < 0.5)}", sizes


def scrambled(rng, xp, array, writable=False):
    """The same values, as a view with other strides and an offset. NaN lies between them."""
    if not array.ndim:
        return xp.array(array)
    order, steps = rng.permutation(array.ndim), rng.choice([1, 1, 1, 1, 2, -1], array.ndim)
    pads = rng.choice([0, 0, 1, 3], array.ndim)
    wide = xp.full([abs(steps[axis]) * array.shape[axis] + pads[axis] for axis in order], np.nan, array.dtype)
    view = wide.transpose(np.argsort(order).tolist())[tuple(slice(int(pad), None) for pad in pads)]
    view = view[tuple(slice(None, None, int(step)) for step in steps)]
    view[...] = xp.asarray(array)
    if not writable and rng.random() < 0.15:
        view = xp.broadcast_to(view[:1], view.shape)
    return view


def published(workloads, *groups):
    cases = json.loads((workloads / "contractions.json").read_text(encoding="utf-8"))["cases"]
    return [case for case in cases if case["group"].startswith(groups)]


def chain(count):
    labels = [*map(opt_einsum.get_symbol, range(count + 1))]
    return f"{','.join(map(str.__add__, labels, labels[1:]))}->{labels[0]}{labels[-1]}"


def grid(side):
    """A closed square lattice."""
    bonds = {}

    def term(row, column):
        neighbours = [(row + down, column + across) for down, across in ((0, 1), (1, 0), (0, -1), (-1, 0))]
        edges = [frozenset([(row, column), other]) for other in neighbours if 0 <= min(other) <= max(other) < side]
        return "".join(bonds.setdefault(edge, opt_einsum.get_symbol(len(bonds))) for edge in edges)

    return ",".join(term(row, column) for row in range(side) for column in range(side)) + "->"

"""The ways to join sparse and dense values, and a model of their time that counts stored entries."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import permutations
from operator import or_
from typing import Literal, NamedTuple, TypeAlias

from plait._core.cost_model import Machine
from plait._einsum.order.tree import Path
from plait._problems.network import Network, Term

# "join" takes any two values. The others are quicker where they fit.
Kind: TypeAlias = Literal["operand", "dense", "multiply", "product", "sample", "mask", "join"]
Labels: TypeAlias = frozenset[int]

# In elements moved: an entry of a matrix, a term of a sparse product, and an entry that is sorted or searched for.
_ENTRY, _TERM, _SORTED = 1.5, 10, 40
_STEPS = {"product": 4, "sample": 8, "mask": 8, "join": 8}  # the least time of each, in that of a dense step
_SHORT = 2**24  # a label that may become dense however few of its places have entries


class Entries(NamedTuple):
    """This record describes the stored entries of a sparse operand."""

    nnz: int
    # Of the rows and the columns: the root mean square of their lengths, over the mean. A join multiplies both sides'.
    skews: tuple[float, float] = (1.0, 1.0)


@dataclass(frozen=True, eq=False)
class Node:
    """A node is a value with `entries` coordinates in its `sparse` labels, each with an array over its `dense` ones."""

    kind: Kind
    inputs: tuple[Node, ...]
    operands: int  # a bit for each that is under it
    sparse: Labels | None  # None for a dense value
    dense: Labels
    entries: float  # an estimate
    seconds: float  # with all that is under it
    is_constant: bool
    skews: Mapping[int, float]  # of its sparse labels, as in `Entries`

    @property
    def place(self) -> int:
        """Gives an operand's position among the operands."""
        return self.operands.bit_length() - 1

    @property
    def labels(self) -> Labels:
        return self.dense | (self.sparse or frozenset())

    @property
    def is_matrix(self) -> bool:
        return len(self.sparse or ()) == 2 and not self.dense

    def with_sparse_labels_first(self, labels: Iterable[int]) -> Term:
        """Orders the axes of a dense input of this node as its kernels read them fastest."""
        leading = {label for each in self.inputs for label in each.sparse or ()}
        return tuple(sorted(labels, key=lambda label: label not in leading))

    def walk(self) -> Iterator[tuple[Node, Node | None]]:
        """Gives each node of this tree with its parent, after its inputs."""
        reverse, waiting = [], list[tuple[Node, Node | None]]([(self, None)])
        while waiting:
            reverse.append(pair := waiting.pop())
            waiting += [(child, pair[0]) for child in pair[0].inputs]
        return reversed(reverse)


class Moves:
    def __init__(
        self,
        network: Network,
        entries: Sequence[Entries | None],
        machine: Machine,
        constants: Collection[int],
        stays_sparse: bool,
    ) -> None:
        """`entries` has None for a dense operand. Unless it `stays_sparse`, a lone sparse label becomes dense."""
        self.network, self.machine, self.constants, self._stays_sparse = network, machine, constants, stays_sparse
        self._users = [0] * len(network.extents)
        for place, term in enumerate((*network.terms, network.output)):
            for label in term:
                self._users[label] |= 1 << place
        self.leaves = [self._leaf(place, own) for place, own in enumerate(entries)]

    def _kept(self, labels: Labels, operands: int) -> Labels:
        return frozenset(label for label in labels if self._users[label] & ~operands)

    def _size(self, labels: Collection[int]) -> float:
        return float(self.network.size(labels))

    def elements(self, node: Node) -> float:
        return node.entries * self._size(node.dense)

    def _layouts(self, sparse: Labels | None, kept: Labels, entries: float) -> tuple[Labels | None, Labels, float]:
        """Gives a value's sparse labels, dense labels and entries, once all but the `kept` labels are summed."""
        if sparse is None:
            return None, kept, 1.0
        if len(sparse & kept) < 2 and not self._stays_sparse and self._size(sparse & kept) < _SHORT + 8 * entries:
            return None, kept, 1.0
        return sparse & kept, kept - sparse, min(entries, self._size(sparse & kept))

    def _leaf(self, place: int, entries: Entries | None) -> Node:
        labels, is_constant = frozenset(self.network.terms[place]), place in self.constants
        kept = self._kept(labels, 1 << place)
        if not entries:
            return Node("operand", (), 1 << place, None, kept, 1.0, 0.0, is_constant, {})
        layouts = self._layouts(labels, kept, entries.nnz)
        if kept and len(self.network.terms) > 1:  # the zeros for its empty rows must not touch another operand
            layouts = kept, frozenset(), min(entries.nnz, self._size(kept))
        skews = dict(zip(self.network.axes[place], entries.skews if len(kept) == 2 else (1.0, 1.0), strict=True))
        return Node("operand", (), 1 << place, *layouts, 0.0, is_constant, skews)

    def follow(self, path: Path) -> Node:
        nodes = [*self.leaves]
        for left, right in path:
            nodes.append(self.join(nodes[left], nodes[right]))
        return nodes[-1]

    def join(self, left: Node, right: Node) -> Node:
        """Joins two nodes the quickest way. It may undo one side's last pair, to sample a product, not form it."""
        kept = self._kept(left.labels | right.labels, left.operands | right.operands)
        ways = [self._pair(left, right, kept)]
        for pair, third in ((left, right), (right, left)):
            if len(pair.inputs) == 2:
                triples = (self._triple(mask, u, w, kept) for mask, u, w in permutations((*pair.inputs, third)))
                ways += filter(None, triples)
                if pair.kind == "dense" and ways[-1].kind == "sample":  # the pair would be the matrix, made dense
                    return ways[-1]
        return min(ways, key=lambda node: node.seconds)

    def _node(
        self, kind: Kind, inputs: tuple[Node, ...], layouts: tuple[Labels | None, Labels, float], seconds: float
    ) -> Node:
        written = layouts[2] * self._size(layouts[1])
        seconds += written / self.machine.elements + _STEPS.get(kind, 1) * self.machine.step_seconds
        is_constant = all(each.is_constant for each in inputs)
        seconds = sum(each.seconds for each in inputs) + seconds * (1e-3 if is_constant else 1)
        skews = {label: max(each.skews.get(label, 1) for each in inputs) for label in layouts[0] or ()}
        return Node(
            kind, inputs, reduce(or_, (each.operands for each in inputs)), *layouts, seconds, is_constant, skews
        )

    def _seconds(self, moved: float, products: float = 0) -> float:
        return moved / self.machine.elements + products / self.machine.products

    def _pair(self, a: Node, b: Node, kept: Labels) -> Node:
        a, b = (b, a) if a.sparse is None else (a, b)
        read, shared = self.elements(a) + self.elements(b), a.labels & b.labels
        if a.sparse is None:
            return self._node("dense", (a, b), (None, kept, 1.0), self._seconds(read, self._size(a.labels | b.labels)))
        is_product = a.is_matrix and len(shared) == 1 and not shared & kept
        if is_product and b.sparse is None and not self._stays_sparse:
            gathered = a.entries * (_ENTRY + self._size(b.labels - shared) / 2)
            return self._node("multiply", (a, b), (None, kept, 1.0), self._seconds(read + gathered))

        sparse, terms, sorted_entries = a.sparse | (b.sparse or frozenset()), a.entries, 0.0
        if b.sparse is not None:
            skew = math.prod(a.skews[label] * b.skews[label] for label in a.sparse & b.sparse)
            terms = a.entries * b.entries / max(self._size(a.sparse & b.sparse) / skew, 1)
            # Related matrices share far more entries than chance would give them.
            terms = min(a.entries, b.entries) if a.sparse == b.sparse else terms
            sorted_entries = a.entries + b.entries + terms
        layouts = self._layouts(sparse, kept, terms)
        if is_product and b.is_matrix:
            return self._node("product", (a, b), layouts, self._seconds(_ENTRY * read + _TERM * terms))
        sorted_entries += terms * (not sparse <= kept)
        moved = 3 * terms * sum(self._size(labels - sparse) for labels in (a.labels, b.labels, kept))
        products = terms * self._size((a.labels | b.labels) - sparse)
        return self._node("join", (a, b), layouts, self._seconds(moved + _SORTED * sorted_entries, products))

    def _triple(self, mask: Node, u: Node, w: Node, kept: Labels) -> Node | None:
        if not mask.is_matrix:
            return None
        row, column = u.labels & mask.labels, w.labels & mask.labels
        inner = u.labels - row
        if len(row) != 1 or len(column) != 1 or row == column or inner != w.labels - column or inner & kept:
            return None
        layouts = self._layouts(mask.sparse, kept, mask.entries)
        if u.sparse is None and w.sparse is None:
            moved = mask.entries * (6 + self._size(inner) / 2) + self.elements(u) + self.elements(w)
            return self._node("sample", (mask, u, w), layouts, self._seconds(moved))
        if u.is_matrix and w.is_matrix and not self._stays_sparse:
            short, long = sorted((u.entries / max(self._size(row), 1), w.entries / max(self._size(column), 1)))
            return self._node(
                "mask", (mask, u, w), layouts, self._seconds(mask.entries * (6 + short * math.log2(2 + long)))
            )
        return None

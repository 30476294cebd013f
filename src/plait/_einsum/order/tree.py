"""An order of pairwise contractions, its intermediates' labels, and a model of its time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from plait._core.cost_model import Machine
from plait._problems.network import Network

# Nodes are numbered as they come: first the operands, then the result of each pair.
Path: TypeAlias = tuple[tuple[int, int], ...]


class Order(NamedTuple):
    path: Path
    source: str
    machine: Machine  # by whose rates it is sliced further
    is_given: bool = False
    sliced: frozenset[int] = frozenset()  # labels that are taken one value at a time, whatever the memory


class Tree:
    """A tree grows pair by pair. A node keeps the labels that the output or an operand outside it has."""

    def __init__(self, network: Network, path: Iterable[tuple[int, int]] = ()) -> None:
        self.network = network
        self._uses = Counter(label for term in (*network.terms, network.output) for label in term)
        # For each label of a node, how many of its operands have it.
        self.nodes = [{label: 1 for label in term if self._uses[label] > 1} for term in network.terms]
        self.pairs: list[tuple[int, int]] = []
        for left, right in path:
            self.join(left, right)

    @property
    def path(self) -> Path:
        return tuple(self.pairs)

    def labels_kept(self, nodes: Iterable[int]) -> dict[int, int]:
        counts: dict[int, int] = {}
        for node in nodes:
            for label, count in self.nodes[node].items():
                counts[label] = counts.get(label, 0) + count
        return {label: count for label, count in counts.items() if count < self._uses[label]}

    def join(self, left: int, right: int) -> int:
        self.nodes.append(self.labels_kept((left, right)))
        self.pairs.append((left, right))
        return len(self.nodes) - 1

    def children(self, node: int) -> Sequence[int]:
        operands = len(self.network.terms)
        return () if node < operands else self.pairs[node - operands]

    def depth_first(self, root: int) -> list[int]:
        """Lists the nodes under `root`, each after its children, so that few intermediates exist at once."""
        reverse, waiting = [], [root]
        while waiting:
            reverse.append(node := waiting.pop())
            waiting += sorted(self.children(node), reverse=True)
        return reverse[::-1]

    def constant_nodes(self, constants: Collection[int]) -> list[bool]:
        is_constant = [operand in constants for operand in range(len(self.network.terms))]
        for left, right in self.pairs:
            is_constant.append(is_constant[left] and is_constant[right])
        return is_constant

    def seconds(self, machine: Machine, constants: Collection[int] = ()) -> float:
        """Estimates a call's time. Work on `constants` alone is done once, and branches may run side by side."""
        size, is_constant = self.network.size, self.constant_nodes(constants)
        total, finished = 0.0, [0.0] * len(self.network.terms)
        for node, (left, right) in enumerate(self.pairs, len(finished)):
            a, b, c = self.nodes[left].keys(), self.nodes[right].keys(), self.nodes[node].keys()
            narrow, wide = sorted((size(a - b), size(b - a)))
            efficiency = max(min(narrow / 8, 1) * min(wide / 32, 1) if narrow > 1 else 1, 1 / 32)
            busy = size(a | b) / machine.products / efficiency + (size(a) + size(b) + size(c)) / machine.elements
            share = 1e-3 if is_constant[node] else 1
            total += share * (busy + machine.issue_seconds)
            finished.append(max(finished[left], finished[right]) + share * (busy + machine.step_seconds))
        return max(total, finished[-1])

"""Searches for an order, for as long as the contraction deserves. No finder wins everywhere, so each gets a turn."""

from __future__ import annotations

import math
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import cotengrust
from opt_einsum import get_symbol, paths

from plait._backends.cutensornet.library import open_library
from plait._backends.cutensornet.network import Network as LibraryNetwork
from plait._core.cost_model import Machine
from plait._core.progress import Progress, reporting
from plait._einsum.order.given import follow, join_by
from plait._einsum.order.tree import Order, Path, Tree
from plait._errors import PlaitError
from plait._problems.network import Network
from plait._runtime.numbers.contraction_types import LIBRARY_CODES

MOST_SECONDS = 10
_LIKELY_CALLS, _MOMENT_SECONDS = 2000, 1.0
_MOST_SMALL = 9  # operands; an exhaustive search of more can take seconds
_MOST_FOR_SLOW_FINDERS = 600
_HOPELESS_SECONDS = 1e30  # a search gains up to about fifteen digits on a greedy order
_TRIALS = 32
_OPERANDS_A_BATCH = 3000  # of trials; neither the clock nor Ctrl-C can stop one
_ROUNDS = 4
_REPAIRS = 150


class Turn(NamedTuple):
    source: str
    nominal_seconds: float  # what it is charged, so that the result does not depend on the clock
    find: Callable[[], Tree | None]


def _patience(seconds: float, calls: int) -> float:
    """Gives the seconds that a search may take. Even one call gets a moment, as compiling does: it often recurs."""
    return min(max(calls * seconds, min(_LIKELY_CALLS * seconds, _MOMENT_SECONDS)), MOST_SECONDS)


class Search:
    def __init__(self, network: Network, machine: Machine, constants: Collection[int] = ()) -> None:
        self._network, self._machine, self._constants = network, machine, constants
        self._operands = range(len(network.terms))
        self._found: dict[Order, float] = {}
        self._deadline = math.inf
        self._repaired_paths: set[Path] = set()
        self._objective = f"combo-{max(round(machine.products / machine.elements * 2), 1)}"  # a write and a read

    def run(self, calls: int, progress: Progress, repeatable: bool) -> list[tuple[Order, float]]:
        """Gives orders and their estimated seconds, fastest first, in about the time of `calls` contractions."""
        if len(self._operands) <= 2:
            self._note("with no choice", self._by(paths.greedy))
            return [*self._found.items()]
        turns, charged = [*self._turns()], 0.0
        self._deadline = math.inf if repeatable else time.monotonic() + MOST_SECONDS
        with reporting(progress, "searching for an order") as report:
            for done, turn in enumerate(turns):
                report(done, len(turns))
                if self._found and turn.nominal_seconds:
                    best = min(self._found.values())
                    is_over = time.monotonic() > self._deadline or best > _HOPELESS_SECONDS
                    if is_over or charged + turn.nominal_seconds > _patience(best, calls):
                        continue
                charged += turn.nominal_seconds
                if tree := turn.find():
                    self._note(turn.source, tree)
            report(len(turns), len(turns))
        return sorted(self._found.items(), key=lambda found: found[1])

    def _note(self, source: str, tree: Tree) -> None:
        self._found[Order(tree.path, source, self._machine)] = tree.seconds(self._machine, self._constants)

    def _turns(self) -> Iterator[Turn]:
        count = len(self._operands)
        if count <= _MOST_FOR_SLOW_FINDERS:
            yield Turn("by opt_einsum", 0, partial(self._by, paths.auto))
            if len(self._constants) > 1:
                yield Turn("by opt_einsum, constants first", 0, self._constants_first)
        if count <= _MOST_SMALL:
            exhaustive = paths.DynamicProgramming(minimize=self._objective, search_outer=True)
            yield Turn("by opt_einsum", 3e-6 * 3**count, partial(self._by, exhaustive))
            return
        yield Turn("by cotengra", 0, partial(self._random_greedy, 0, 1))
        repair = Turn("by cotengra", 1e-3 * min(count, _REPAIRS) + 3e-4 * count, self._repaired)
        uses = Counter(label for term in self._network.terms for label in term if label not in self._network.output)
        neighbours = sum(math.comb(each, 2) for each in uses.values())
        for seed in range(1, _ROUNDS + 1):
            yield Turn("by cotengra", 4e-6 * count * _TRIALS * seed, partial(self._random_greedy, seed, _TRIALS * seed))
            if seed == 1 and count <= _MOST_FOR_SLOW_FINDERS:
                yield Turn("by cuTensorNet", 0.1 + 2.5e-3 * max(count, neighbours), self._by_cutensornet)
                yield repair
            yield repair

    def _by(self, finder: Callable[..., object]) -> Tree:
        tree = Tree(self._network)
        join_by(tree, self._operands, finder)
        return tree

    def _constants_first(self) -> Tree:
        tree, groups = Tree(self._network), list[list[int]]()
        for constant in sorted(self._constants):
            touched = [group for group in groups if any(tree.nodes[constant].keys() & tree.nodes[n] for n in group)]
            groups = [group for group in groups if group not in touched]
            groups.append([*(node for group in touched for node in group), constant])
        variables = [operand for operand in self._operands if operand not in self._constants]
        join_by(tree, [*variables, *(join_by(tree, group, paths.auto) for group in groups)], paths.auto)
        return tree

    def _in_symbols(self) -> tuple[list[tuple[str, ...]], tuple[str, ...], dict[str, int]]:
        network = self._network
        *inputs, output = (tuple(map(get_symbol, term)) for term in (*Tree(network).nodes, network.output))
        return inputs, output, {get_symbol(label): extent for label, extent in enumerate(network.extents)}

    def _from_numbered(self, path: Sequence[Sequence[int]]) -> Tree:
        """Builds the tree of a path that numbers its nodes as ours do, but may have steps with only one node."""
        tree, nodes = Tree(self._network), [*self._operands]
        for step in path:
            nodes.append(join_by(tree, [nodes[place] for place in step], paths.greedy))
        return tree

    def _random_greedy(self, seed: int, trials: int) -> Tree:
        find = partial(cotengrust.optimize_random_greedy_track_flops, *self._in_symbols(), use_ssa=True)
        batch, found = min(max(_OPERANDS_A_BATCH // len(self._operands), 1), trials), []
        for first in range(0, trials, batch):
            found.append(find(ntrials=batch, seed=1000 * seed + first))
            if time.monotonic() > self._deadline:
                break
        return self._from_numbered(min(found, key=lambda path_and_flops: path_and_flops[1])[0])

    def _repaired(self) -> Tree | None:
        """Gives the best order that is not yet repaired, with its costliest subtrees made optimal."""
        from cotengra import ContractionTree  # which takes 0.2 s

        waiting = [order for order in self._found if order.path not in self._repaired_paths]
        if not waiting:
            return None
        path = min(waiting, key=self._found.__getitem__).path
        tree = ContractionTree.from_path(*self._in_symbols(), ssa_path=path)
        tree.subtree_reconfigure_(minimize=self._objective, maxiter=_REPAIRS, seed=0)
        repaired = self._from_numbered(tree.get_ssa_path())
        self._repaired_paths |= {path, repaired.path}
        return repaired

    def _by_cutensornet(self) -> Tree | None:
        if isinstance(library := open_library(None), str):
            return None
        tree, extents = Tree(self._network), [*self._network.extents, 1]
        terms = [[*labels] or [len(extents) - 1] for labels in tree.nodes]
        try:
            network = LibraryNetwork(
                library, terms, self._network.output, extents, LIBRARY_CODES["float64"], weakref.finalize
            )
            follow(tree, self._operands, network.find_path(most_bytes=None))
        except PlaitError:
            return None
        return tree

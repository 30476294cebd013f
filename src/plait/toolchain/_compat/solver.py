"""A small constraint solver. A variable's possible values are the bits of an integer; a higher bit is preferred."""

from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import NamedTuple, TypeVar

Domains = dict[str, int]
_Key = TypeVar("_Key")


class Rule(NamedTuple):
    """If `subject` has one of the values `covered`, `target` has one of `allowed`. The two may be one variable."""

    subject: str
    covered: int
    target: str
    allowed: int


def mask_of(flags: Iterable[object]) -> int:
    return sum(1 << index for index, flag in enumerate(flags) if flag)


def bits(mask: int) -> Iterator[int]:
    """Gives each set bit by itself, highest first."""
    while mask:
        yield (bit := 1 << mask.bit_length() - 1)
        mask ^= bit


class Solver:
    def __init__(self, rules: Iterable[Rule]) -> None:
        # For each pair of variables, the subject's values in classes, by what they leave to the target.
        self._classes: dict[tuple[str, str], dict[int, int]] = {}
        for rule in rules:
            split: dict[int, int] = {}
            for left, values in self._classes.get((rule.subject, rule.target), {-1: -1}).items():
                for key, part in ((left & rule.allowed, values & rule.covered), (left, values & ~rule.covered)):
                    if part:
                        split[key] = split.get(key, 0) | part
            self._classes[rule.subject, rule.target] = split

    def narrowed(self, domains: Domains) -> Domains | None:
        """Drops the values that have no partner under some rule, or gives None if that empties a variable."""
        domains, before = dict(domains), None
        while domains != before:
            before = dict(domains)
            for (subject, target), classes in self._classes.items():
                kept, partners, ours, theirs = 0, 0, domains[subject], domains[target]
                for left, values in classes.items():
                    if values & ours and (found := left & theirs & (values if subject == target else -1)):
                        kept, partners = kept | values, partners | found
                if not kept:
                    return None
                domains[subject] &= kept
                domains[target] &= partners
        return domains if all(domains.values()) else None

    def best(self, domains: Domains) -> Domains | None:
        """Gives the solution with the highest values, earlier variables first."""
        if not (narrowed := self.narrowed(domains)):
            return None
        name = next((name for name, mask in narrowed.items() if mask.bit_count() > 1), None)
        if name is None:
            return narrowed
        return next(filter(None, (self.best(narrowed | {name: bit}) for bit in bits(narrowed[name]))), None)

    def usable(self, domains: Domains, hubs: list[str]) -> Domains:
        """Gives the values that are in some solution. Every cycle among the rules must pass through one of `hubs`."""
        found, narrowed = dict.fromkeys(domains, 0), self.narrowed(domains)
        if not narrowed or not hubs:
            return narrowed or found
        for bit in bits(narrowed[hubs[0]]):
            for name, mask in self.usable(narrowed | {hubs[0]: bit}, hubs[1:]).items():
                found[name] |= mask
        return found


def smallest_conflict(groups: dict[_Key, list[Rule]], domains: Domains) -> list[_Key]:
    """Gives the fewest groups of rules that have no solution. All of them together must have none."""
    # A conflict has a member that each solution breaks. So try the smallest set that has one for every solution
    # seen so far: it is either a conflict, or gives one more solution.
    broken_by_solutions: list[set[_Key]] = []
    while True:
        suspects = [key for key in groups if any(key in broken for broken in broken_by_solutions)]
        trials = (keys for size in range(len(suspects) + 1) for keys in combinations(suspects, size))
        trial = next(keys for keys in trials if not any(broken.isdisjoint(keys) for broken in broken_by_solutions))
        solution = _solve(groups, trial, domains)
        if not solution:
            return list(trial)
        kept = list(trial)
        for key in groups:  # the fewer a solution breaks, the more it tells
            if key not in kept and (
                found := solution if _keeps(solution, groups[key]) else _solve(groups, [*kept, key], domains)
            ):
                kept, solution = [*kept, key], found
        broken_by_solutions.append(groups.keys() - kept)


def _solve(groups: dict[_Key, list[Rule]], keys: Iterable[_Key], domains: Domains) -> Domains | None:
    return Solver(rule for key in keys for rule in groups[key]).best(domains)


def _keeps(solution: Domains, rules: Iterable[Rule]) -> bool:
    return all(solution[rule.target] & rule.allowed for rule in rules if solution[rule.subject] & rule.covered)

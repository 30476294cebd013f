"""Releases, facts and a machine, as the solver's variables and rules."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache
from itertools import groupby
from typing import NamedTuple

from packaging.version import Version

from plait.toolchain._compat.facts import COMPONENTS, SHIPS, TITLES, Fact, facts, with_dependencies
from plait.toolchain._compat.releases import releases, shipping_facts
from plait.toolchain._compat.solver import Domains, Rule, Solver, mask_of, smallest_conflict
from plait.toolchain._errors import InvalidRequestError
from plait.toolchain._versions import (
    OLDEST_DRIVER,
    capability,
    dotted,
    driver_release,
    parse_architecture,
    parse_version,
)

_Values = tuple[Version | None, ...]


class Machine(NamedTuple):
    sm: Version | None = None
    driver: Version | None = None
    gcc: Version | None = None

    @staticmethod
    def parse(sm: object, driver: object, gcc: object) -> "Machine":
        machine = Machine(
            None if sm is None else capability(parse_architecture(sm)),
            None if driver is None else parse_version(driver, "driver", "580.65.06"),
            None if gcc is None else parse_version(gcc, "gcc", "13.2"),
        )
        if machine.driver and machine.driver.major < OLDEST_DRIVER:  # nvidia-smi prints a CUDA version beside it
            raise InvalidRequestError(f"driver={driver!r} is not a driver's release; write one like 580.65.06")
        return machine

    def given(self) -> dict[str, Version]:
        return {name: version for name, version in self._asdict().items() if version}


class Model:
    """A library's last value is None, for not installed, so that a solution has it only where it must."""

    def __init__(self, machine: Machine, unknown: Mapping[str, Version], wanted: Iterable[str]) -> None:
        """The model has the facts about the toolkit, the `wanted` components, and what those need."""
        subjects = with_dependencies(dict.fromkeys(["cuda", *wanted], ""))
        self._machine = machine
        self.values: dict[str, _Values] = {}
        for name in COMPONENTS:
            absent = [] if name == "cuda" else [None]
            self.values[name] = (*filter(None, [unknown.get(name)]), *releases()[name], *absent)
        for name, version in machine.given().items():
            # "Driver 525" means that branch, whose first release is 525.60.13.
            self.values[name] = (dotted((*version.release, 999, 999)[:3]) if name == "driver" else version,)
        self.domains: Domains = {name: (1 << len(values)) - 1 for name, values in self.values.items()}
        self.rules: dict[Fact, Rule] = {}
        for subject, target in _all_tables():
            if subject in subjects and target in self.values:
                self.rules |= _rules(subject, self.values[subject], target, self.values[target])
        for fact, rule in self.rules.items():
            if fact.relation == SHIPS and fact.on in unknown:  # which toolkits it goes with is unknown too
                self.rules[fact] = rule._replace(allowed=rule.allowed | 1)

    def mask(self, name: str, wanted: Callable[[Version], object]) -> int:
        return mask_of(value and wanted(value) for value in self.values[name])

    def only(self, name: str, wanted: Callable[[Version], object], *, or_absent: bool = False) -> Rule:
        absent = self.absent(name) if or_absent and name != "cuda" else 0
        return Rule(name, self.domains[name], name, self.mask(name, wanted) | absent)

    def absent(self, name: str) -> int:
        return 1 << self.values[name].index(None)

    def versions(self, name: str, mask: int) -> list[Version]:
        return [value for index, value in enumerate(self.values[name]) if value and mask >> index & 1]

    def installed(self, solution: Domains) -> dict[str, Version]:
        return {name: found[0] for name in COMPONENTS if (found := self.versions(name, solution[name]))}

    def conflict(
        self, demands: Mapping[str, Rule], rules: Mapping[Fact, Rule], within: Domains | None = None
    ) -> list[str]:
        """Gives the fewest statements that conflict: demands, by their text, then the machine's parts, then facts."""
        # All that one component needs of another counts as one statement.
        tables, domains = _tables(rules), self.domains | (within or {})
        groups: dict[str | tuple[str, str], list[Rule]] = {text: [rule] for text, rule in demands.items()}
        groups |= {pair: [rules[fact] for fact in table] for pair, table in tables.items()}
        keys = smallest_conflict(groups, domains)

        texts = [key for key in keys if isinstance(key, str)]
        rows = [fact for key in keys if not isinstance(key, str) for fact in tables[key]]
        demanded = [demands[text] for text in texts]
        for row in sorted(rows, key=lambda fact: rules[fact].covered.bit_count()):  # so that broad rows stay
            if not Solver([*demanded, *(rules[fact] for fact in rows if fact is not row)]).best(domains):
                rows.remove(row)
        return [*texts, *self.statements(rows)]

    def statements(self, rows: Iterable[Fact]) -> list[str]:
        tables = _tables(rows)
        parts = {"sm": "the GPU is SM", "driver": "the driver is", "gcc": "the compiler is gcc"}
        used = {on for _, on in tables}
        found = [
            f"{parts[name]} {driver_release(version) if name == 'driver' else version}"
            for name, version in self._machine.given().items()
            if name in used
        ]
        for (component, _), table in tables.items():
            evidence = "; ".join(dict.fromkeys(fact.evidence for fact in table))
            found.append(f"{TITLES[component]} {_claims(table)} [{evidence}]")
        return found


@cache
def _all_tables() -> dict[tuple[str, str], list[Fact]]:
    return _tables((*facts(), *shipping_facts()))


@lru_cache
def _rules(subject: str, its_values: _Values, target: str, their_values: _Values) -> dict[Fact, Rule]:
    return {
        fact: Rule(subject, mask_of(fact.covered(its_values)), target, mask_of(fact.allowed(their_values)))
        for fact in _all_tables()[subject, target]
    }


def _claims(table: list[Fact]) -> str:
    """Joins the facts' claims. A run of releases that each pin another is told by its ends."""
    whole = _all_tables().get((table[0].component, table[0].on), [])
    if not all(fact.range.startswith("==") and fact.first == fact.last and fact in whole for fact in table):
        return "; ".join(fact.claim for fact in table)
    runs = [list(run) for is_in, run in groupby(whole, table.__contains__) if is_in]
    return "; ".join(
        run[0]._replace(last=run[-1].last).claim + (f" to {run[-1].range[2:]}" if run[0].range != run[-1].range else "")
        for run in runs
    )


def _tables(rows: Iterable[Fact]) -> dict[tuple[str, str], list[Fact]]:
    tables: dict[tuple[str, str], list[Fact]] = {}
    for fact in rows:
        tables.setdefault((fact.component, fact.on), []).append(fact)
    return tables

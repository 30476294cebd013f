"""The sets that an installer can make of a list of declarations, beside those that work."""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import product

from packaging.version import Version

from plait.toolchain._compat.commands import package_name
from plait.toolchain._compat.declared import Declaration
from plait.toolchain._compat.facts import (
    COMPONENTS,
    MACHINE,
    MISSES_WHEEL,
    NEEDS,
    SHIPS,
    TAKES,
    TOOLKIT,
    Fact,
    broken_fact,
    line_of,
    with_dependencies,
)
from plait.toolchain._compat.model import Machine, Model
from plait.toolchain._compat.releases import beyond_the_data, releases, toolkits
from plait.toolchain._compat.resolution import Demand
from plait.toolchain._compat.solver import Domains, Rule, Solver, bits
from plait.toolchain._versions import admits, witnesses

Failure = tuple[Fact, Domains]  # a set, and a fact that it goes against
_WITH_CUSPARSE = {"cusparse", "cusolver", "all"}  # cuda-toolkit's extras
_ALL_ON_CONDA = (*TOOLKIT, "cupy")  # conda-forge ties these alike in every release, seen or not


class Installs:
    def __init__(self, declared: list[Declaration], major: int | None, machine: Machine, cuda: Demand | None) -> None:
        self.major, self._cuda = major, cuda
        beyond = {each: version for each in declared if each.component and (version := each.unknown_release())}
        # Of a toolkit beyond the data, its major is still known. Of a library, nothing is.
        self.unknown = [each.component for each in beyond if each.component != "cuda"]
        toolkit = next((version for each, version in beyond.items() if each.component == "cuda"), None)
        if cuda and not any(admits(cuda.range, version) for version in releases()["cuda"]):
            toolkit = beyond_the_data("cuda", cuda.range)

        self._overridden = {each.component for each in declared if each.overrides}
        ignored = {*self.unknown, *(each.component for each in declared if each.overrides and not each.ranges)}
        known = [each for each in declared if each.component and each.component not in ignored]
        self._extras = {extra for each in known if each.component == "cuda" for extra in each.extras}
        self._roots = {each.component: each.installer for each in known if each.installs}
        is_whole_toolkit = any((each.name, each.installer) == ("cuda-toolkit", "conda") for each in known)
        if (is_whole_toolkit or self._extras & _WITH_CUSPARSE) and "cuda" in self._roots and not toolkit:
            self._roots.setdefault("cusparse", self._roots["cuda"])
        self.installers = {name: by for name, by in with_dependencies(self._roots).items() if name not in ignored}
        self.model = model = Model(machine, {"cuda": toolkit} if toolkit else {}, self.installers)
        self._rules = {
            fact: rule
            for fact, rule in model.rules.items()
            # A library that another brings is loaded by that other, which finds it.
            if fact.on not in ignored and (fact.relation != MISSES_WHEEL or self._roots.get(fact.on) == "pip")
        }
        self._rules |= _against_unknown(model, [each for each in beyond if each.component != "cuda"])
        self.declared = [each for each in known if each.installs or self._is_limited_by(each)]

        self._demands = dict(self._all_demands())
        self._required = {fact: rule for fact, rule in self._rules.items() if fact.relation != SHIPS}
        if major:
            wheels = Fact("cuda", "", "", NEEDS, "cuda", str(major), "", "verified: the wheels' names")
            self._required[wheels] = model.only("cuda", lambda version: version.major == major)
        self.enforced = dict(self._enforced_rules())
        self.installer = Solver(self.enforced.values())
        self.working = Solver((self._required | self.enforced).values())
        self._scope = {name: model.absent(name) for name in COMPONENTS if name not in (*self.installers, "cuda")}
        self._scope |= {name: model.mask(name, bool) for name in self._roots}
        self.domains = Solver(self._demands.values()).narrowed(model.domains | self._scope) or {}

    def _is_limited_by(self, constraint: Declaration) -> bool:
        if (constraint.component, constraint.installer) == ("cuda", "conda"):  # which every library of conda's brings
            return "conda" in self.installers.values()
        return self.installers.get(constraint.component) == constraint.installer

    def _all_demands(self) -> Iterator[tuple[str, Rule]]:
        model, major = self.model, self.major
        for name in dict.fromkeys(each.component for each in self.declared):
            own = [each for each in self.declared if each.component == name]
            # The search for the smallest conflict is exponential in its statements, so many count as one.
            for some in [own] if len(own) > 2 else [[each] for each in own]:
                text = f"{' and '.join(each.text for each in some)} {'are' if some[1:] else 'is'} declared"
                yield text, model.only(name, partial(_all_admit, some), or_absent=True)
        for name in (name for name in self.installers if name != "cuda"):
            yield self._offer(name), model.only(name, partial(self._is_offered, name), or_absent=True)
        if self._cuda:
            asked = model.only("cuda", partial(admits, self._cuda.range))
            # It describes the machine, which has one of these toolkits that serves it, if any does.
            on_machine = (rule for rule in model.rules.values() if rule.subject == "cuda" and rule.target in MACHINE)
            serving = Solver([asked, *on_machine]).narrowed(model.domains)
            yield self._cuda.text, asked._replace(allowed=serving["cuda"]) if serving else asked
        elif major and "cuda" not in self.installers:
            # The wheels' cuSPARSE tells their toolkit. Without one the newest stands in, since it serves the most.
            line = [each for each in releases()["cuda"] if each.major == major]
            standing = line if "cusparse" in self.installers else line[-1:]
            yield f"the wheels are for CUDA {major}", model.only("cuda", standing.__contains__)

    def _is_offered(self, name: str, version: Version) -> bool:
        release = releases()[name][version]
        if self.installers.get(name) == "pip":
            return bool(release.wheels) and not (self.major and broken_fact(name, version, "cuda", line_of(self.major)))
        # What conda enforces for releases that it was not seen to have is not known, so they count only if asked for.
        return release.on_conda or name in _ALL_ON_CONDA or self._asks_beyond_conda

    @cached_property
    def _asks_beyond_conda(self) -> bool:
        return any(
            not any(each.admits(known) for known, other in releases()[each.component].items() if other.on_conda)
            for each in self.declared
            if each.installer == "conda" and each.component not in _ALL_ON_CONDA
        )

    def _offer(self, name: str) -> str:
        installer = self.installers[name]
        offered = [(version, each) for version, each in releases()[name].items() if self._is_offered(name, version)]
        listed = ", ".join(" ".join(each.wheels) if installer == "pip" else str(version) for version, each in offered)
        package = package_name(name, installer, self.major) if self.major else name
        source = "PyPI" if installer == "pip" else "conda-forge"
        return f"{source} has {package} {listed}" if listed else f"{source} has no {package}"

    def _enforced_rules(self) -> Iterator[tuple[Fact, Rule]]:
        for fact, rule in self._rules.items():
            if fact.relation == SHIPS:
                yield from self._shipping(fact, rule)
            elif installer := self.installers.get(fact.component):
                # A wheel's name tells its CUDA major, but nothing ties a declared toolkit to that.
                is_loose = fact.on == "cuda" and installer == "pip" and self.major
                if (
                    installer in fact.enforced_by
                    and self.installers.get(fact.on, installer) == installer
                    and not is_loose
                    and fact.on not in self._overridden
                ):
                    yield fact, rule
                elif fact.relation == NEEDS and fact.on in self.installers and fact.on != "cuda":
                    # It is installed all the same, in some version.
                    yield fact._replace(range=""), rule._replace(allowed=self.model.mask(fact.on, bool))

    def _shipping(self, fact: Fact, rule: Rule) -> Iterator[tuple[Fact, Rule]]:
        toolkit, installer = self.installers.get("cuda"), self.installers.get(fact.on)
        row = toolkits()[Version(fact.first)]
        if installer == "conda":
            is_tied = toolkit != "pip"
        elif toolkit == "pip":
            is_pinned = fact.on == "nvjitlink" and row["pins_nvjitlink"] == "yes"
            is_tied = bool(self._extras & {fact.on, "all"} or (is_pinned and self._extras & _WITH_CUSPARSE))
            if repeated := row["wheel_repeats"]:
                fact = fact._replace(range=fact.range[:2] + toolkits()[Version(repeated)][fact.on])
                rule = rule._replace(allowed=self.model.mask(fact.on, fact.allows) | self.model.absent(fact.on))
        else:
            is_tied = fact.on == "cusparse" and not toolkit and not self._cuda
        if installer and is_tied and not (toolkit and fact.on in self._overridden):
            yield fact, rule

    def conflict(self) -> list[str]:
        """Says why nothing can be installed, or why nothing that can be installed works."""
        can_install = self.domains and self.installer.best(self.domains)
        rules = self.enforced | self._required if can_install else self.enforced
        reasons = self.model.conflict(self._demands, rules, self._scope)
        if len(reasons) == 1:  # a range that holds no release at all
            empty = (each.component for each in self.declared if reasons[0].startswith(each.text))
            reasons += (self._offer(name) for name in empty if name != "cuda")
        return reasons if can_install else ["nothing that it declares can be installed together", *reasons]

    def failure(self, domains: Domains, installer: Solver | None = None) -> Failure | None:
        """Finds a set within `domains` that the installer can give, and that cannot work."""
        for fact, rule in reversed(self._required.items()):
            if (against := _against(rule, domains)) and (solution := (installer or self.installer).best(against)):
                return fact, solution
        return None

    def may_go_against(self, fact: Fact) -> bool:
        covered, allowed = self.model.mask(fact.component, fact.covers), self.model.mask(fact.on, fact.allows)
        against = _against(Rule(fact.component, covered, fact.on, allowed | self.model.absent(fact.on)), self.domains)
        return bool(against and self.working.best(against))

    def useless_release(self) -> Failure | None:
        """Finds a declared release that works with nothing else declared: leaving it out costs users nothing."""
        libraries = COMPONENTS.keys() - {"cuda", *self.unknown}
        rules = {fact: rule for fact, rule in self._required.items() if fact.on in libraries}
        usable = Solver(rules.values()).narrowed(self.domains) or self.domains
        for each in self.declared:
            name = each.component
            # Without a ceiling elsewhere, the newest release only waits for the others to catch up.
            has_ceiling = any(other.has_ceiling for other in self.declared if other.component not in (name, "cuda"))
            unusable = self.domains[name] & ~usable[name] & self.model.mask(name, bool)
            useless = [bit for bit in bits(unusable) if has_ceiling or bit < usable[name]]
            if not useless:
                continue
            its_own = {fact: rule for fact, rule in rules.items() if name in (rule.subject, rule.target)}
            others = Solver(rule for fact, rule in rules.items() if fact not in its_own)
            for bit, (fact, rule) in product(useless, its_own.items()):
                if (against := _against(rule, usable | {name: bit})) and (solution := others.best(against)):
                    return fact, solution
        return None

    def is_safe(self) -> bool:
        can_work = self.domains and self.working.best(self.domains)
        return bool(can_work) and not self.failure(self.domains) and not self.useless_release()


def _against(rule: Rule, domains: Domains) -> Domains | None:
    found = domains | {rule.subject: domains[rule.subject] & rule.covered}
    found[rule.target] &= ~rule.allowed
    return found if all(found.values()) else None


def _against_unknown(model: Model, unknown: list[Declaration]) -> dict[Fact, Rule]:
    """Gives rules for releases that plait does not know: one outside a range such as <3 rules out what needs that."""
    return {
        fact: rule._replace(target=rule.subject, allowed=model.domains[rule.subject] & ~rule.covered)
        for each in unknown
        for fact, rule in model.rules.items()
        if fact.on == each.component
        and fact.relation in (NEEDS, TAKES)
        and not any(any(witnesses(allowed & fact.range)) for allowed in each.ranges)
    }


def _all_admit(declared: list[Declaration], version: Version) -> bool:
    return all(each.admits(version) for each in declared)

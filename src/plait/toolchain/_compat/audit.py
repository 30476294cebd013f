"""Whether declared ranges let a user install a set that cannot work, and ranges that would not."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from plait.toolchain._compat.commands import package_name
from plait.toolchain._compat.declared import Declaration, read_declarations
from plait.toolchain._compat.facts import (
    COMPONENTS,
    NEEDS,
    SHIPS,
    TITLES,
    Fact,
    broken_fact,
    facts,
    facts_about,
    line_of,
)
from plait.toolchain._compat.model import Machine, Model
from plait.toolchain._compat.releases import beyond_the_data, range_of, releases, toolkits
from plait.toolchain._compat.resolution import Demand, Resolution, cuda_demand, describe
from plait.toolchain._compat.solver import Domains, Rule, Solver, bits
from plait.toolchain._versions import admits, dotted, shown

_WITH_CUBLAS = {"nvidia-cublas", "nvidia-cusolver", "cublas", "cusolver", "all"}  # wheels, and cuda-toolkit's extras
_TOOLKIT_EXTRAS = {"cusparse": {"cusparse", "all"}, "nvjitlink": {"nvjitlink", "all"}}


@dataclass(frozen=True)
class Audit(Resolution):
    """`best` and `allowed` are those of the working sets within the declared ranges."""

    example: dict[str, Version] = field(default_factory=dict)  # a set that the ranges allow, and that cannot work
    tighter: list[str] = field(default_factory=list)


def audit_file(path: Path, *, sm: object, driver: object, cuda: object, gcc: object) -> dict[str, Audit]:
    machine, toolkit = Machine.parse(sm, driver, gcc), None if cuda is None else cuda_demand(cuda)
    return {name: _audit(declared, machine, toolkit) for name, declared in read_declarations(path).items()}


def _audit(declared: list[Declaration], machine: Machine, cuda: Demand | None) -> Audit:
    by_major = {each.package.cuda: each.name for each in declared if each.package.cuda and each.installs}
    if len(by_major) > 1:
        parts = " and ".join(f"{name} is for CUDA {major}" for major, name in sorted(by_major.items()))
        return Audit(False, reasons=[f"{parts}; an environment can hold one CUDA major, so keep those of one"])
    return _Auditor(declared, next(iter(by_major), None), machine, cuda).run()


class _Auditor:
    """Tells what an installer can give from what works. The difference is the problem."""

    def __init__(self, declared: list[Declaration], major: int | None, machine: Machine, cuda: Demand | None) -> None:
        self._major, self._machine, self._cuda = major, machine, cuda
        self._installers = _installed_by(declared)
        self._declared = [each for each in declared if _of(each) in self._installers]
        self._has_cublas = any(each.package.family in _WITH_CUBLAS or each.extras & _WITH_CUBLAS for each in declared)
        self._model = model = Model(machine, self._unknown_versions())
        self._demands = dict(self._all_demands())

        self._required = {fact: rule for fact, rule in model.rules.items() if fact.relation != SHIPS}
        if major and major <= max(releases()["cuda"]).major:
            wheels = Fact("cuda", "", "", NEEDS, "cuda", str(major), "", "verified: the wheels' names")
            self._required[wheels] = model.only("cuda", lambda version: version.major == major)
        self._enforced = {fact: rule for fact, rule in model.rules.items() if self._is_enforced(fact)}
        self._installer = Solver(self._enforced.values())
        self._working = Solver([*self._required.values(), *self._enforced.values()])

    def _unknown_versions(self) -> dict[str, Version]:
        unlisted = {
            _of(each): each.ranges[0]
            for each in self._declared
            if not any(_admits(each, version) for version in releases()[_of(each)])
        }
        if self._cuda and not any(admits(self._cuda.range, version) for version in releases()["cuda"]):
            unlisted["cuda"] = self._cuda.range
        return {name: version for name, asked in unlisted.items() if (version := beyond_the_data(name, asked))}

    def _all_demands(self) -> Iterator[tuple[str, Rule]]:
        model, major = self._model, self._major
        for each in self._declared:
            yield f"{each.text} is declared", model.only(_of(each), partial(_admits, each))
        for name, installer in self._installers.items():
            if name != "cuda" and installer == "pip":
                offered = ", ".join(str(version) for version in releases()[name] if _has_wheel(name, major, version))
                wheel = package_name(name, "pip", major) if major else name
                text = f"PyPI has {wheel} {offered}" if offered else f"PyPI has no {wheel}"
                yield text, model.only(name, partial(_has_wheel, name, major))
        if self._cuda:
            yield self._cuda.text, model.only("cuda", partial(admits, self._cuda.range))
        elif "cuda" not in self._installers and (line := [each for each in releases()["cuda"] if each.major == major]):
            # Wheels fix the major alone. Its newest toolkit stands for it, since that serves the most.
            yield f"the wheels are for CUDA {major}", model.only("cuda", lambda version: version == line[-1])

    def _is_enforced(self, fact: Fact) -> bool:
        installer = self._installers.get(fact.component)
        if not installer or self._installers.get(fact.on, installer) != installer:
            return False
        if fact.relation == SHIPS:
            extras = {extra for each in self._declared if _of(each) == "cuda" for extra in each.extras}
            comes_along = "cusparse" in extras and toolkits()[Version(fact.first)]["pins_nvjitlink"] == "yes"
            return installer == "conda" or bool(extras & _TOOLKIT_EXTRAS[fact.on]) or comes_along
        # A wheel's name tells its CUDA major, but nothing ties the toolkit to that.
        return installer in fact.enforced_by and not (fact.on == "cuda" and installer == "pip" and self._major)

    def run(self) -> Audit:
        model = self._model
        unused = {name: model.absent(name) for name in COMPONENTS if name != "cuda" and name not in self._installers}
        present = {name: model.mask(name, bool) for name in self._installers}
        domains = Solver(self._demands.values()).narrowed(model.domains | unused | present)
        if not domains or not self._installer.best(domains):
            reasons = model.conflict(self._demands, self._enforced, unused | present)
            return Audit(False, reasons=["nothing that it declares can be installed together", *reasons])
        if not self._working.best(domains):
            reasons = model.conflict(self._demands, self._enforced | self._required, unused | present)
            return Audit(False, reasons=reasons, example=self._shown(self._installer.best(domains) or {}))

        asked = {_of(each): each.ranges[0] for each in self._declared}
        found = describe(model, self._working, domains, asked, self._machine)
        result = Audit(**{**vars(found), "notes": [*found.notes, *self._notes(domains)]})
        if not (failure := self._failure(domains, self._installer) or self._useless_release(domains)):
            return result
        fact, solution = failure
        reasons = model.statements([fact])
        if fact in self._enforced:
            reasons.append("no release that the ranges allow goes with it; installed one by one, the pair gets through")
        tighter = list(self._tighter(domains))
        if fact.on == "nvjitlink" and self._installers[fact.on] == "pip":
            result.notes.append("cuda-toolkit[cusparse,nvjitlink] would tie the two together, at any version.")
        return replace(result, ok=False, reasons=reasons, example=self._shown(solution), tighter=tighter)

    def _shown(self, solution: Domains) -> dict[str, Version]:
        installed = self._model.installed(solution)
        is_free = not self._major  # otherwise an undeclared toolkit only stands for the major
        return {name: v for name, v in installed.items() if name in self._installers or (name == "cuda" and is_free)}

    def _failure(self, domains: Domains, installer: Solver) -> tuple[Fact, Domains] | None:
        """A fact that some set which `installer` gives goes against, and that set."""
        for fact, rule in reversed(self._required.items()):
            against = domains | {rule.subject: domains[rule.subject] & rule.covered}
            against[rule.target] &= ~rule.allowed
            if all(against.values()) and (solution := installer.best(against)):
                return fact, solution
        return None

    def _useless_release(self, domains: Domains) -> tuple[Fact, Domains] | None:
        """A declared range that starts too low, or ends too high, for the others: tightening it costs users nothing."""
        among_libraries = {
            fact: rule for fact, rule in self._required.items() if fact.on in COMPONENTS and fact.on != "cuda"
        }
        usable = Solver(among_libraries.values()).narrowed(domains) or domains
        for name in dict.fromkeys(map(_of, self._declared)):
            for bit in bits(domains[name] & ~usable[name]):
                for fact, rule in among_libraries.items():
                    against = usable | {name: bit}
                    against |= {rule.subject: against[rule.subject] & rule.covered}
                    against |= {rule.target: against[rule.target] & ~rule.allowed}
                    if name in (rule.subject, rule.target) and (solution := Solver(()).best(against)):
                        return fact, solution
        return None

    def _notes(self, domains: Domains) -> Iterator[str]:
        if not self._failure(domains, self._installer) and (guarded := self._failure(domains, Solver(()))):
            fact = guarded[0]
            if fact.on != "cuda" and "cuda" not in self._installers:
                yield f"{TITLES[fact.component]} {fact.claim}. The ranges do not say so, but its own metadata does."
        needing = [name for name in ("cutensor", "custatevec") if self._installers.get(name) == "pip"]
        if needing and not self._has_cublas:
            yield f"{TITLES[needing[0]]} cannot load without cuBLAS, which neither its wheel nor this list brings."

    def _tighter(self, domains: Domains) -> Iterator[str]:
        """Grows the newest working set, release by release, for as long as nothing broken can be installed."""
        safe = self._working.best(domains) or {}
        for name in COMPONENTS:
            anchor = safe[name]
            older = [bit for bit in bits(domains[name]) if bit < anchor]
            newer = [bit for bit in bits(domains[name]) if bit > anchor][::-1]
            for direction in (older, newer):
                for bit in direction:
                    if self._failure(safe | {name: bit}, self._installer):
                        break
                    safe[name] |= bit
        safe = self._working.usable(safe, hub="cuda")
        for name in COMPONENTS:
            own = next((each for each in self._declared if _of(each) == name), None)
            anyway = domains if own else self._installer.usable(safe | {name: domains[name]}, hub="cuda")
            if safe[name] != anyway[name] and (line := self._line(name, own, safe[name])):
                yield line

    def _line(self, name: str, own: Declaration | None, mask: int) -> str | None:
        kept = [version for version in self._model.versions(name, mask) if version in releases()[name]]
        if not kept:
            return None
        installer = own.installer if own else self._installers.get(name) or next(iter(self._installers.values()), "pip")
        if installer == "pip" and name != "cuda":  # a release without a wheel need not be left out
            kept += (v for v in releases()[name] if kept[0] < v < max(kept) and not _has_wheel(name, self._major, v))
        allowed = range_of(name, kept, own.ranges[-1] if own else SpecifierSet())
        return (own.name if own else package_name(name, installer, self._major or 13)) + shown(allowed)


def _has_wheel(name: str, major: int | None, version: Version) -> bool:
    if not (release := releases()[name].get(version)):
        return True
    if name == "cuquantum":  # it is built for what its cuTensorNet is built for
        pin = next(fact for fact in facts_about(name, "cutensornet") if fact.covers(version))
        return bool(release.wheel) and _has_wheel(pin.on, major, Version(pin.range.removeprefix("==")))
    return bool(release.wheel) and not (major and broken_fact(name, version, "cuda", line_of(major)))


def _of(declared: Declaration) -> str:
    return declared.package.component or ""


def _admits(declared: Declaration, version: Version) -> bool:
    if declared.package.family == "cuda-version":  # whose versions have two numbers
        version = dotted(version.release[:2])
    if declared.installer == "conda":
        return any(admits(allowed, version) for allowed in declared.ranges)
    release = releases()[_of(declared)].get(version)
    return any(allowed.contains((release and release.wheel) or version) for allowed in declared.ranges)


def _installed_by(declared: list[Declaration]) -> dict[str, str]:
    """Each component that ends up installed, declared or pulled in, and its installer."""
    found = {_of(each): each.installer for each in declared if each.installs and _of(each)}
    for each in declared:
        if _of(each) == "cuda" and (
            each.extras & {"cusparse", "cusolver", "all"} or (each.name == "cuda-toolkit" and each.installer == "conda")
        ):
            found.setdefault("cusparse", each.installer)
    for name in COMPONENTS:
        needed = (fact.on for fact in facts() if fact.component == name and fact.relation == NEEDS)
        for other in needed if name in found else ():
            if other in COMPONENTS and other != "cuda":
                found.setdefault(other, found[name])
    return found

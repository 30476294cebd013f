"""Follows what a file asks pip for to NVIDIA's packages, through extras, groups and projects in local folders."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion

from plait.toolchain._compat.declared import Declaration, unchecked
from plait.toolchain._compat.names import framework_named, package_named
from plait.toolchain._compat.reading.files import MOST_FILES, read_toml
from plait.toolchain._compat.reading.project import BASE, Include, Project, extra
from plait.toolchain._compat.reading.pyproject import read_project, refuse_setup_files
from plait.toolchain._compat.reading.requirements import Wanted
from plait.toolchain._compat.reading.systems import ALL_SYSTEMS, Conditional, with_marker
from plait.toolchain._compat.reading.uv import Workspaces
from plait.toolchain._errors import InvalidRequestError
from plait.toolchain._versions import shown

_List = tuple[Project, str, str]  # a project, the name of one of its lists, and the extra that markers see


class Expander:
    def __init__(self) -> None:
        self.workspaces = Workspaces()
        self._projects: dict[Path, Project] = {}

    def expand(self, entries: Iterable[Wanted | Include], project: Project) -> Conditional:
        """Gives the declarations that the entries lead to. They belong to `project`, and may refer to it."""
        found: Conditional = []
        reached: dict[_List, int] = {}
        waiting = deque([((project, "", ""), entries, ALL_SYSTEMS)])
        while waiting:
            current, entries, systems = waiting.popleft()
            for target, its_systems in (pair for entry in entries for pair in self._targets(entry, current)):
                if isinstance(target, Declaration):
                    found.append((target, its_systems & systems))
                elif new := its_systems & systems & ~reached.get(target, 0):
                    reached[target] = reached.get(target, 0) | new
                    waiting.append((target, target[0].lists.get(target[1], []), new))
        return found

    def _targets(self, entry: Wanted | Include, current: _List) -> Iterator[tuple[Declaration | _List, int]]:
        project, list_name, active_extra = current
        if isinstance(entry, Include):
            kind, _, name = entry.name.partition(" ")
            targets = _lists(project, [name]) if kind == "extra" else [(project, entry.name, "")]
            yield from ((target, ALL_SYSTEMS) for target in targets)
            return
        for wanted in map(_with_wheels_version, _by_source(entry, project, list_name)):
            is_own = bool(project.name) and canonicalize_name(wanted.name) == project.name
            local = None if not wanted.installs else project if is_own else self._local_project(wanted)
            declared = _declaration(wanted) if wanted.name or not local else None
            if not (local or declared):
                continue
            marked = with_marker(wanted.marker, wanted.where, active_extra)
            for target in _lists(local, wanted.extras) if local else ():
                yield target, marked & wanted.systems
            if declared and not is_own:
                yield declared, marked & wanted.systems
                if declared.installs and not marked and "extra" not in wanted.marker:
                    yield unchecked("pip", f"{declared.name} where {wanted.marker}"), ALL_SYSTEMS

    def _local_project(self, wanted: Wanted) -> Project | None:
        # Hatch and PDM each have a name for the project's own folder.
        text = re.sub(r"^(\{root:uri\}|file:///\$\{PROJECT_ROOT\})", ".", wanted.location)
        text = unquote(re.sub(r"^file:(//)?|#.*", "", text)).replace("\\", "/")
        if not text or "://" in text or not text.isprintable():
            return None
        for folder in (start / text for start in wanted.folders):
            if (file := folder / "pyproject.toml").is_file():
                return self._project(file)
            refuse_setup_files(folder)
        # `pip freeze` writes absolute paths of other machines, where conda's packages were built.
        if not re.match(r"/|[A-Za-z]:|git\+|.*\.(whl|zip|tar\.\w+|tgz)$", text):
            raise InvalidRequestError(
                f"{wanted.where}: there is no pyproject.toml in {text[:80]!r}, so plait cannot tell what it needs. "
                "Run the check where the installer runs, with that project in place"
            )
        return None

    def _project(self, file: Path) -> Project:
        if file.resolve() not in self._projects:
            if len(self._projects) == MOST_FILES:
                raise InvalidRequestError(f"{file}: more than {MOST_FILES} local projects need each other")
            self._projects[file.resolve()] = read_project(read_toml(file), self.workspaces.of(file))[0]
        return self._projects[file.resolve()]

    def overridden(self, declared: Conditional, overrides: list[Wanted], project: Project) -> Conditional:
        """Applies overrides. Each replaces every requirement on its package, and drops it where it does not hold."""
        by_name: dict[str, list[Wanted]] = {}
        for wanted in overrides:
            by_name.setdefault(canonicalize_name(wanted.name), []).append(wanted)
        replaced = {each for each, _ in declared if each.installer == "pip" and each.installs and _key(each) in by_name}
        found = [(each, systems) for each, systems in declared if each not in replaced]
        asked_for = set(map(_key, replaced))
        for name, same in by_name.items():
            package, left_out = package_named(name), ALL_SYSTEMS
            for each, systems in self.expand(same, project):
                if _key(each) == name:
                    found.append((each._replace(installs=each.installs and name in asked_for, overrides=True), systems))
                    left_out &= ~systems if each.component else ALL_SYSTEMS
                elif each.is_checked:  # what a local project needs
                    found.append((each, systems))
            if package and package.component:
                absent = Declaration("pip", name, package, (), name, installs=False, overrides=True, is_checked=False)
                found.append((absent, left_out))
        return found


def _key(declared: Declaration) -> str:
    return canonicalize_name(declared.name.partition("[")[0])


def _lists(project: Project, extras: Iterable[str]) -> Iterator[_List]:
    """Gives the lists that installing the project with these extras brings."""
    for name in sorted(extras) or [""]:
        yield project, BASE, name
        if name:
            yield project, extra(name), name


def _by_source(wanted: Wanted, project: Project, list_name: str) -> Iterator[Wanted]:
    left = wanted.systems
    for source in project.sources.get(canonicalize_name(wanted.name), ()) if wanted.installs else ():
        if source.only_in in ("", list_name):
            yield wanted._replace(location=source.location, folders=(source.folder,), systems=left & source.systems)
            left &= ~source.systems
    if left:
        yield wanted._replace(systems=left)


def _with_wheels_version(wanted: Wanted) -> Wanted:
    """Fills in the package and version that a wheel's file name tells."""
    if ".whl" not in wanted.location:
        return wanted
    file = re.split(r"[/\\]", unquote(re.split("[?#]", wanted.location)[0]))[-1]
    try:
        name, version, _, _ = parse_wheel_filename(file)
    except (InvalidWheelFilename, InvalidVersion):
        return wanted
    return wanted._replace(name=wanted.name or name, ranges=(SpecifierSet(f"=={version}"),), location="")


def _declaration(wanted: Wanted) -> Declaration | None:
    if not wanted.name:  # less any password or token, since the report may go to a public log
        return unchecked("pip", re.sub(r"(?<=://)[^/]*@|\?.*", "", wanted.location)) if wanted.installs else None
    name = wanted.name + (f"[{','.join(sorted(wanted.extras))}]" if wanted.extras else "")
    if package := package_named(wanted.name):
        if wanted.location or not (package.component or package.cuda) or package.family.startswith("cupy-"):
            return unchecked("pip", name, package.cuda) if wanted.installs else None
        text = name + " or ".join(map(shown, wanted.ranges))
        return Declaration("pip", name, package, wanted.ranges, text, wanted.extras, wanted.marker, wanted.installs)
    if wanted.installs and framework_named(wanted.name):
        # Such as jax[cuda12] and torch==2.5.1+cu124. With no such sign, it is worth a note only beside other packages.
        sign = re.search(r"(?:\bcuda|\+cu)(1[0-9])", f"{name} {wanted.ranges[0]}")
        return unchecked("pip", name, int(sign[1]) if sign else None)._replace(installs=bool(sign))
    return None

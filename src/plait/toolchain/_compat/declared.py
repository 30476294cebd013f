"""Reads the NVIDIA packages that a pyproject.toml, a requirements file or a conda environment declares."""

import itertools
import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from packaging.markers import Marker, UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from plait.toolchain._compat.names import PackageName, package_named
from plait.toolchain._compat.releases import releases
from plait.toolchain._errors import InvalidRequestError
from plait.toolchain._versions import admits, dotted, parse_range

_LARGEST_FILE = 1 << 22
_MOST_INCLUDES = 100
_NAME = r"[A-Za-z0-9][\w.-]*"
_PLATFORMS = [
    {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix", "platform_machine": "x86_64"},
    {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix", "platform_machine": "aarch64"},
    {"sys_platform": "win32", "platform_system": "Windows", "os_name": "nt", "platform_machine": "AMD64"},
]
_PYTHONS = [f"3.{minor}" for minor in range(15, 7, -1)]


class Declaration(NamedTuple):
    installer: str  # "pip" or "conda"
    name: str
    package: PackageName
    ranges: tuple[SpecifierSet, ...]  # any of them will do
    text: str
    extras: frozenset[str] = frozenset()
    marker: Marker | None = None
    installs: bool = True  # a constraint only limits what something else installs

    @property
    def component(self) -> str:
        return self.package.component

    def admits(self, version: Version) -> bool:
        if self.package.family == "cuda-version":  # whose versions have two numbers
            version = dotted(version.release[:2])
        if self.installer == "conda":
            return any(admits(allowed, version) for allowed in self.ranges)
        release = releases()[self.component].get(version)
        return any(self.ranges[0].filter(release.wheels if release and release.wheels else [str(version)]))

    @property
    def has_ceiling(self) -> bool:
        return not self.admits(max(version for version, each in releases()[self.component].items() if each.wheels))


Groups = dict[str, list[Declaration]]


def read_declarations(path: Path) -> Groups:
    """Each set of packages that a user can install together, by name."""
    suffix = path.suffix.lower()
    if suffix == ".toml":
        groups = _Project(path).groups()
    elif suffix in (".yml", ".yaml"):
        groups = {path.name: list(_environment(path))}
    elif suffix in (".py", ".cfg", ".lock", ".json") or path.name == "Pipfile":
        raise InvalidRequestError(f"{path}: plait reads pyproject.toml, requirements.txt and environment.yml")
    else:
        groups = {path.name: list(_requirements_file(path, set()))}
    return {name: found for group, declared in groups.items() for name, found in _by_platform(group, declared)}


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise InvalidRequestError(f"{path}: {error.strerror}") from None
    if len(data) > _LARGEST_FILE:
        raise InvalidRequestError(f"{path} is larger than {_LARGEST_FILE >> 20} MiB, which no list of packages is")
    return data.decode(json.detect_encoding(data), errors="replace")  # PowerShell writes UTF-16


def _by_platform(group: str, declared: list[Declaration]) -> Iterator[tuple[str, list[Declaration]]]:
    """Markers make several sets of one group."""
    extra = group.removeprefix("extra ")
    distinct: dict[tuple[Declaration, ...], str] = {}
    for platform, python in itertools.product(_PLATFORMS, _PYTHONS):
        environment = platform | {"python_version": python, "python_full_version": f"{python}.0", "extra": extra}
        try:
            kept = tuple(each for each in declared if not each.marker or each.marker.evaluate(environment))
        except (UndefinedComparison, UndefinedEnvironmentName) as error:
            raise InvalidRequestError(f"{group}: a marker cannot be evaluated: {error}") from None
        if any(each.installs for each in kept):
            distinct.setdefault(kept, f"{platform['sys_platform']} {platform['platform_machine']}, Python {python}")
    for kept, where in distinct.items():
        yield f"{group} ({where})" if len(distinct) > 1 else group, list(kept)


def _parse_pip(text: str, where: str) -> Requirement | None:
    """None for an address or a path."""
    try:
        return Requirement(text.replace("===", "=="))
    except InvalidRequirement as error:
        if re.search(r"[/\\]|^\.|\.(whl|zip|tar\.gz)$", text.partition(";")[0].strip()):
            return None
        raise InvalidRequestError(
            f"{where}: {text[:80]!r} is not a requirement: {str(error).splitlines()[0]}"
        ) from None


def _from_pip(requirement: Requirement | None, *, installs: bool = True) -> Iterator[Declaration]:
    if requirement and (package := package_named(requirement.name)):
        if requirement.url:  # its version is not declared
            package = package._replace(component="")
        extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
        name, specifier = requirement.name + extras, requirement.specifier
        yield Declaration(
            "pip",
            name,
            package,
            (specifier,),
            f"{name}{specifier}",
            frozenset(map(canonicalize_name, requirement.extras)),
            requirement.marker,
            installs,
        )


def _requirements_file(path: Path, seen: set[Path], *, installs: bool = True) -> Iterator[Declaration]:
    if path.resolve() in seen:
        return
    seen.add(path.resolve())
    if len(seen) > _MOST_INCLUDES:
        raise InvalidRequestError(f"{path}: more than {_MOST_INCLUDES} files include each other")
    started = ""
    for number, line in enumerate([*_read(path).splitlines(), ""], start=1):
        line = started + re.sub(r"(^|\s)#.*", "", line).strip()
        started = line[:-1] if line.endswith("\\") else ""
        if not started:
            yield from _requirements_line(line, path, f"{path}, line {number}", seen, installs=installs)


def _requirements_line(line: str, path: Path, where: str, seen: set[Path], *, installs: bool) -> Iterator[Declaration]:
    if included := re.fullmatch(r"(?:--(r)equirement|--constraint|-(r)|-c)[\s=]*(.+)", line):
        if "://" in included[3] or not included[3].isprintable():
            raise InvalidRequestError(f"{where}: plait reads only local files, so it cannot include {included[3]!r}")
        other = path.parent / included[3].strip("'\"")
        yield from _requirements_file(other, seen, installs=bool(included[1] or included[2]))
    elif line and not line.startswith("-"):
        yield from _from_pip(_parse_pip(re.split(r"\s--", line)[0].strip(), where), installs=installs)


class _Project:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            document = tomllib.loads(_read(path))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InvalidRequestError(f"{path} is not valid TOML: {error}") from None
        project = self._table(document, "project")
        self._refuse_other_forms(document, project)
        self._name = canonicalize_name(str(project.get("name", "")))
        self._lists = {
            "dependencies": project.get("dependencies", []),
            **{f"extra {canonicalize_name(k)}": v for k, v in self._table(project, "optional-dependencies").items()},
            **{f"group {canonicalize_name(k)}": v for k, v in self._table(document, "dependency-groups").items()},
            "build": self._table(document, "build-system").get("requires", []),
        }

    def _table(self, parent: dict[str, Any], key: str) -> dict[str, Any]:
        if not isinstance(table := parent.get(key, {}), dict):
            raise InvalidRequestError(f"{self._path}: {key} must be a table")
        return table

    def _refuse_other_forms(self, document: dict[str, Any], project: dict[str, Any]) -> None:
        """Saying nothing of them would pass for a clean result."""
        if "dependencies" in str(project.get("dynamic")):
            raise InvalidRequestError(f"{self._path}: its dependencies are dynamic; check the file that they come from")
        tools = self._table(document, "tool")
        for name, table in (
            ("Poetry", tools.get("poetry")),
            ("Pixi", tools.get("pixi") or document.get("dependencies")),
        ):
            if any(map(package_named, re.findall(rf"'({_NAME})':", str(table)))):
                raise InvalidRequestError(
                    f"{self._path}: plait does not read {name}'s own tables. Declare the packages under [project], "
                    "or check an exported requirements.txt or environment.yml"
                )

    def groups(self) -> Groups:
        base = list(self._expanded("dependencies", None, set()))
        found = {"dependencies": base}
        for name in self._lists:
            own = [each for each in self._expanded(name, None, set()) if name == "build" or each not in base]
            if own:
                found[name] = own if name == "build" else base + own
        return found

    def _expanded(
        self, name: str, marker: Marker | None, seen: set[tuple[str, Marker | None]]
    ) -> Iterator[Declaration]:
        """`marker` is the condition under which another list includes this one."""
        if {(name, marker), (name, None)} & seen:
            return
        seen.add((name, marker))
        where = f"{self._path}, {name}"
        if len(seen) > _MOST_INCLUDES:
            raise InvalidRequestError(f"{where}: more than {_MOST_INCLUDES} lists include each other")
        if not isinstance(entries := self._lists.get(name, []), list):
            raise InvalidRequestError(f"{where} must be a list of requirements")
        for entry in entries:
            if isinstance(entry, dict) and "include-group" in entry:
                yield from self._expanded(f"group {canonicalize_name(str(entry['include-group']))}", marker, seen)
            elif (requirement := _parse_pip(str(entry), where)) and canonicalize_name(requirement.name) == self._name:
                for extra in sorted(requirement.extras):
                    yield from self._expanded(
                        f"extra {canonicalize_name(extra)}", _both(marker, requirement.marker), seen
                    )
            else:
                yield from (each._replace(marker=_both(marker, each.marker)) for each in _from_pip(requirement))


def _both(first: Marker | None, second: Marker | None) -> Marker | None:
    return Marker(f"({first}) and ({second})") if first and second and first != second else first or second


def _environment(path: Path) -> Iterator[Declaration]:
    import yaml  # slow to import, and only this form needs it

    try:
        document = yaml.safe_load(_read(path))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    entries = document.get("dependencies") if isinstance(document, dict) else None
    if not isinstance(entries, list):
        raise InvalidRequestError(f"{path} has no list of `dependencies`, so it is not a conda environment")
    for entry in entries:
        pip = (entry.get("pip") or []) if isinstance(entry, dict) and "pip" in entry else None
        if isinstance(entry, str):
            yield from _from_conda(entry, str(path))
        elif isinstance(pip, list) and all(isinstance(line, str) for line in pip):
            for line in pip:
                yield from _requirements_line(line.strip(), path, f"{path}, under pip", set(), installs=True)
        elif entry is not None:
            raise InvalidRequestError(f"{path}: each dependency must be a package, or `pip:` with a list of them")


def _from_conda(text: str, where: str) -> Iterator[Declaration]:
    match = re.fullmatch(rf"({_NAME})\s*(.*)", text.rpartition("::")[2].strip())
    if not match or not (package := package_named(match[1])):
        return
    if not package.component:
        yield Declaration("conda", match[1], package, (), text.strip())
        return
    bracketed = re.search(r"\[.*version\s*=\s*(?:'([^']*)'|\"([^\"]*)\"|([^,\]]*))", match[2])
    version = "".join(filter(None, bracketed.groups())) if bracketed else match[2].partition("[")[0]
    version = re.sub(r"\s*([,|])\s*|([<>=!~])\s+", r"\1\2", version.strip())
    version = re.split(r"(?<=[\w*])[=\s]", version)[0]  # what follows is a build's name
    ranges = (_conda_range(alternative, f"{where}: {match[1]}") for alternative in version.split("|"))
    yield Declaration("conda", match[1], package, tuple(ranges), text.strip())


def _conda_range(text: str, what: str) -> SpecifierSet:
    found = SpecifierSet()
    for clause in text.split(","):
        if clause.strip("=*"):
            found &= parse_range(re.sub(r"^([<>]=?[0-9.]*[0-9])\.?\*$", r"\1", clause), what)
    return found

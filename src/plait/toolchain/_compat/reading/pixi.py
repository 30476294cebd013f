"""Pixi's tables: each environment is made of features, and each feature may differ by platform."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from packaging.utils import canonicalize_name

from plait.toolchain._compat.declared import Declaration, unchecked
from plait.toolchain._compat.names import package_named
from plait.toolchain._compat.reading.conda import conda_declaration, name_and_version
from plait.toolchain._compat.reading.expansion import Expander
from plait.toolchain._compat.reading.files import MOST_LISTS, Table
from plait.toolchain._compat.reading.project import BASE, Include, Project, extra, group
from plait.toolchain._compat.reading.requirements import Wanted, extras_named, parse_requirement
from plait.toolchain._compat.reading.systems import ALL_SYSTEMS, Conditional, on_platforms, within
from plait.toolchain._errors import InvalidRequestError
from plait.toolchain._versions import parse_cuda_major

_CONDA_TABLES = ("dependencies", "host-dependencies", "build-dependencies")  # a later one replaces an earlier one
_IN_TARGETS = ("activation", "tasks")
_IN_FEATURES = (*_IN_TARGETS, "target", "channels", "channel-priority", "solve-strategy", "pypi-options")
_AT_THE_TOP = (*_IN_FEATURES, "workspace", "project", "package", "feature", "tool", "$schema")
_IN_CONDA_PACKAGES = ("build", "build-number", "channel", "subdir", "license", "md5", "sha256")
_IN_SOURCES = ("branch", "rev", "tag", "subdirectory")
_PLATFORM = r"(linux|unix|win|osx|macos|freebsd|emscripten|wasi|zos|noarch)(-\w+)?"
_Entry = TypeVar("_Entry")


class _Feature(NamedTuple):
    conda: Conditional
    pypi: list[Wanted | Include]
    overrides: list[Wanted]
    systems: int = ALL_SYSTEMS
    cuda: int = 0  # the major that its system requirements tell the solver the driver has


def pixi_lists(manifest: Table, project: Project, expander: Expander) -> Iterator[tuple[str, Conditional]]:
    """Gives each list of packages in a Pixi manifest. `project` has the same file's standard tables, if any."""
    workspace = manifest.table("workspace" if "workspace" in manifest else "project")
    package = dict(_package_lists(manifest.table("package")))
    environments = dict(_environments(manifest.take_table("environments")))
    for key in ("exclude-newer", "pypi-exclude-newer"):  # these only hide some releases
        manifest.values.pop(key, None)
    features = _features(manifest, project, package.get("package run-dependencies", []))
    default = features[""]
    default.overrides.extend(_overrides(workspace))
    platforms = _platforms(workspace)
    manifest.refuse_all_but(_AT_THE_TOP)

    environments.setdefault("environment default", ([""], ""))
    used = {name for names, _ in environments.values() for name in names}
    unused = (name for name, each in features.items() if name not in used and _is_pixis_own(each))
    environments |= {f"feature {name or 'default'}": ([name, ""], "") for name in unused}
    if len(environments) > MOST_LISTS:
        raise InvalidRequestError(f"{manifest.path} has more than {MOST_LISTS} environments and features")
    lists: dict[str, Conditional] = {}
    solved_together: dict[str, dict[tuple[Declaration, int], None]] = {}
    for title, (names, solve_group) in environments.items():
        if missing := [name for name in names if name not in features]:
            raise InvalidRequestError(
                f"{manifest.path}: the {title} has a feature {missing[0]!r}, which is not defined"
            )
        lists[title] = _combined([features[name] for name in names], platforms, project, expander)
        if solve_group:
            limits = ((each._replace(installs=False), systems) for each, systems in lists[title] if each.component)
            solved_together.setdefault(solve_group, {}).update(dict.fromkeys(limits))
    for title, (_, solve_group) in environments.items():
        own = {(each._replace(installs=False), systems) for each, systems in lists[title]}
        yield title, [*lists[title], *(pair for pair in solved_together.get(solve_group, {}) if pair not in own)]
    yield from package.items()


def _is_pixis_own(feature: _Feature) -> bool:
    """Says whether Pixi adds to the feature. If it does not, an extra or a group is checked under its own name."""
    return bool(feature.conda or feature.overrides) or any(isinstance(each, Wanted) for each in feature.pypi)


def _combined(features: list[_Feature], platforms: int, project: Project, expander: Expander) -> Conditional:
    declared = [pair for each in features for pair in each.conda]
    declared += expander.expand([entry for each in features for entry in each.pypi], project)
    if cuda := max((each.cuda for each in features), default=0):
        limit = conda_declaration("cuda-version", f"<{cuda + 1}", f"a system with CUDA {cuda}", "")
        declared += ((each._replace(installs=False), ALL_SYSTEMS) for each in limit)
    overrides: dict[str, Wanted] = {}
    for wanted in (wanted for each in features for wanted in each.overrides):  # an earlier feature's wins
        overrides.setdefault(canonicalize_name(wanted.name), wanted)
    if any(each.systems != ALL_SYSTEMS for each in features):  # a feature may name platforms beyond the workspace's
        platforms = ALL_SYSTEMS
    for each in features:
        platforms &= each.systems
    found = within(expander.overridden(declared, list(overrides.values()), project), platforms)
    return found if platforms else _untried(declared)


def _untried(declared: Conditional) -> Conditional:
    names = (each.name for each, _ in declared if each.installs)
    return [(unchecked("conda", f"{name} on a platform that is not tried"), ALL_SYSTEMS) for name in names]


def _environments(table: Table) -> Iterator[tuple[str, tuple[list[str], str]]]:
    """Gives each environment's features, of which the default one has no name, and its solve group."""
    for name in table.names():
        if isinstance(table.values[name], list):
            table.values[name] = {"features": table.values[name]}
        entry = table.take_table(name)
        features: list[str] = [*map(canonicalize_name, entry.take_strings("features"))]
        features += [] if entry.take("no-default-feature", False) else [""]
        yield f"environment {name}", (features, entry.take("solve-group", ""))
        entry.refuse_all_but(())


def _features(manifest: Table, project: Project, own_package: Conditional) -> dict[str, _Feature]:
    features = {"": _feature(manifest, own_package)}
    features[""].pypi.append(Include(BASE))
    tables = manifest.table("feature")
    for name in tables.names():
        if canonicalize_name(name) in features:
            raise InvalidRequestError(f"{tables.where(name)} differs from another feature only in case or punctuation")
        features[canonicalize_name(name)] = _feature(tables.table(name), own_package)
        tables.table(name).refuse_all_but(_IN_FEATURES)
    for list_name in project.lists:  # each extra and each group is a feature too
        name = list_name.partition(" ")[2]
        if list_name in (extra(name), group(name)):
            features.setdefault(name, _Feature([], [], [])).pypi.append(Include(list_name))
    return features


def _feature(table: Table, own_package: Conditional) -> _Feature:
    declared = _conda_packages(table, _CONDA_TABLES, own_package)
    limits = _conda_packages(table, ["constraints"], own_package)
    declared += ((each._replace(installs=False), systems) for each, systems in limits if each.component)
    pypi = _by_target(table, ["pypi-dependencies"], _pypi_package)
    for name in table.table("target").names():
        table.table("target", name).refuse_all_but(_IN_TARGETS)
    cuda = table.take_table("system-requirements").values.get("cuda")
    return _Feature(
        declared,
        [wanted._replace(systems=systems) for wanted, systems in pypi],
        _overrides(table),
        _platforms(table),
        0 if cuda is None else parse_cuda_major(cuda),
    )


def _conda_packages(table: Table, keys: Sequence[str], own_package: Conditional) -> Conditional:
    packages = _by_target(table, keys, partial(_conda_package, own_package=own_package))
    return [pair for declared, systems in packages for pair in within(declared, systems)]


def _by_target(table: Table, keys: Sequence[str], read: Callable[[Table, str], _Entry]) -> list[tuple[_Entry, int]]:
    """Reads each package with its systems. A target's entry replaces the table's own, and those of earlier targets."""
    targets = table.table("target")
    layers = [(table, ALL_SYSTEMS)]
    layers += ((targets.table(name), _systems([name], targets.where())) for name in targets.names())
    found: list[tuple[_Entry, int]] = []
    taken: dict[str, int] = {}
    for entries, systems in reversed([(layer.take_table(key), systems) for layer, systems in layers for key in keys]):
        for name in reversed(entries.names()):
            before = taken.get(canonicalize_name(name), 0)
            found.append((read(entries, name), systems & ~before))
            taken[canonicalize_name(name)] = before | systems
            if not systems and package_named(name) and entries.keys[-2].startswith(("linux", "win")):
                raise InvalidRequestError(f"{entries.where(name)} is for a platform that plait has no data on")
    return found[::-1]


def _systems(platforms: list[str], where: str) -> int:
    if unknown := [name for name in platforms if not re.fullmatch(_PLATFORM, name)]:
        raise InvalidRequestError(f"{where}: {unknown[0]!r} is not a platform that plait knows, such as linux-64")
    return on_platforms(platforms)


def _platforms(table: Table) -> int:
    names = table.take_strings("platforms")
    return _systems(names, table.where("platforms")) if names else ALL_SYSTEMS


def _overrides(table: Table) -> list[Wanted]:
    entries = table.table("pypi-options").take_table("dependency-overrides")
    return [_pypi_package(entries, name) for name in entries.names()]


def _only_table(entries: Table, name: str) -> Table:
    if isinstance(entries.values[name], list):
        raise InvalidRequestError(f"{entries.where(name)} must be a string or a table")
    return entries.take_tables(name, short_for="version")[0]


def _pypi_package(entries: Table, name: str) -> Wanted:
    entry = _only_table(entries, name)
    version = entry.take("version", "*").strip()
    location = entry.take_location()
    wanted = parse_requirement(name if version == "*" else f"{name} {version}", entry.where(), entries.path.parent)
    extras, marker = extras_named(entry.take_strings("extras")), entry.take("env-markers", wanted.marker)
    entry.refuse_all_but((*_IN_SOURCES, "index", "editable"))
    return wanted._replace(extras=wanted.extras | extras, marker=marker, location=location or wanted.location)


def _conda_package(entries: Table, name: str, own_package: Conditional) -> Conditional:
    entry = _only_table(entries, name)
    path = entry.take("path", "")
    address = entry.take("url", "") or entry.take("file-name", "") or entry.take("git", "")
    version = entry.take("version", "*")
    if file := name_and_version(path or address):
        version = file.partition("==")[2]
    elif path and (entries.path.parent / path).resolve() in (entries.path.resolve(), entries.path.resolve().parent):
        return own_package
    elif path:
        raise InvalidRequestError(f"{entry.where()} is built from {path}, and plait does not read recipes")
    elif address:
        return [(unchecked("conda", name), ALL_SYSTEMS)]
    if package_named(name):
        entry.refuse_all_but(_IN_CONDA_PACKAGES)
    exact = re.sub(r"(^|\|)\s*(?=[\d.]+\s*($|\|))", r"\1==", version)  # to Pixi, a bare "12.4" is not 12.4.*
    return [(each, ALL_SYSTEMS) for each in conda_declaration(name, exact, f"{name} {version}", entry.where())]


def _package_lists(package: Table) -> Iterator[tuple[str, Conditional]]:
    """Gives the dependency lists of the conda package that the manifest builds."""
    for key in ("run-dependencies", "host-dependencies", "build-dependencies"):
        yield f"package {key}", _conda_packages(package, [key], [])

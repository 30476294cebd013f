"""uv's table, and the workspace that a project belongs to."""

import glob
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from plait.toolchain._compat.reading.files import MOST_FILES, Table, read_toml
from plait.toolchain._compat.reading.project import Installer, Project, Source, extra, group
from plait.toolchain._compat.reading.requirements import requirements_under
from plait.toolchain._compat.reading.systems import with_marker
from plait.toolchain._errors import InvalidRequestError

_HARMLESS_IN_SOURCES = ("index", "editable", "package", "branch", "rev", "tag", "subdirectory", "lfs")


class Workspace(NamedTuple):
    root: Path  # its pyproject.toml
    members: dict[str, Path]  # each one's pyproject.toml, by the project's name


class Workspaces:
    """This class reads each workspace once, however many of its members are asked about."""

    def __init__(self) -> None:
        self._with_root = cache(_workspace)

    def of(self, path: Path) -> Workspace | None:
        """Gives the workspace that this pyproject.toml is the root or a member of."""
        path = path.resolve()
        above = (file for folder in path.parents[1:] if (file := folder / "pyproject.toml").is_file())
        for root in filter(None, (path, next(above, None))):
            if (found := self._with_root(root)) and path in (root, *found.members.values()):
                return found
        return None


def _workspace(root: Path) -> Workspace | None:
    uv = read_toml(root).table("tool", "uv")
    if "workspace" not in uv:
        return None

    def folders(key: str) -> set[Path]:
        patterns = uv.table("workspace").take_strings(key)
        return {(root.parent / each).resolve() for text in patterns for each in glob.glob(text, root_dir=root.parent)}

    files = [folder / "pyproject.toml" for folder in sorted(folders("members") - folders("exclude"))]
    if len(files) > MOST_FILES:
        raise InvalidRequestError(f"{uv.where('workspace')} has more than {MOST_FILES} members")
    names = {file: read_toml(file).table("project").take("name", "") for file in (root, *files) if file.is_file()}
    return Workspace(root, {canonicalize_name(name) or file.parent.name: file for file, name in names.items()})


def read_uv(uv: Table, project: Project, installer: Installer, workspace: Workspace | None) -> None:
    if "dev-dependencies" in uv:
        project.list_named(group("dev")).extend(requirements_under(uv, "dev-dependencies"))
    if uv.values.get("default-groups") == "all":
        installer.default_groups += (name for name in project.lists if name.startswith("group "))
    elif "default-groups" in uv:
        installer.default_groups += map(group, uv.take_strings("default-groups"))
    elif uv.values or workspace or uv.path.with_name("uv.lock").exists():
        installer.default_groups.append(group("dev"))
    installer.conflicts += _conflicts(uv, project.name)

    root = uv
    if workspace and workspace.root != uv.path.resolve():  # only the root's settings count, and its sources too
        root = read_toml(workspace.root).table("tool", "uv")
        project.sources |= _sources(root.take_table("sources"), workspace)
    project.sources |= _sources(uv.take_table("sources"), workspace)
    installer.constraints += requirements_under(root, "constraint-dependencies", installs=False)
    installer.build_constraints += requirements_under(root, "build-constraint-dependencies", installs=False)
    installer.overrides += requirements_under(root, "override-dependencies")
    installer.overrides += (each._replace(systems=0) for each in requirements_under(root, "exclude-dependencies"))
    if markers := root.take_strings("environments", or_one=True):
        installer.systems = with_marker(" or ".join(f"({each})" for each in markers), root.where("environments"))


def _list_name(entry: Table) -> str:
    if "extra" in entry:
        return extra(entry.take("extra", ""))
    return group(entry.take("group", "")) if "group" in entry else ""


def _conflicts(uv: Table, own: str) -> Iterator[set[str]]:
    for members in uv.take("conflicts", list[object]()):
        entries = Table({"conflicts": members}, uv.path, uv.keys).take_tables("conflicts")
        yield {_list_name(each) for each in entries if canonicalize_name(each.take("package", own)) == own}


def _sources(table: Table, workspace: Workspace | None) -> dict[str, list[Source]]:
    found: dict[str, list[Source]] = {}
    for name in table.names():
        sources = found[canonicalize_name(name)] = []
        for entry in table.take_tables(name):
            location = entry.take_location()
            if entry.take("workspace", False):
                if not workspace or canonicalize_name(name) not in workspace.members:
                    raise InvalidRequestError(f"{entry.where()}: no member of a workspace has that name")
                location = str(workspace.members[canonicalize_name(name)].parent)
            marker, only_in = entry.take("marker", ""), _list_name(entry)
            entry.refuse_all_but(_HARMLESS_IN_SOURCES)
            if location:  # on another index, a release is the same release
                sources.append(Source(location, table.path.parent, with_marker(marker, entry.where()), only_in))
    return found

"""The tables of a pyproject.toml that say what a Python project needs: the standard ones, Poetry's and uv's."""

from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from plait.toolchain._compat.reading.files import MOST_LISTS, Table
from plait.toolchain._compat.reading.poetry import poetry_ranges, read_poetry
from plait.toolchain._compat.reading.project import BASE, Include, Installer, Project, extra, group
from plait.toolchain._compat.reading.requirements import RequirementFiles, Wanted, parse_requirement, requirements_under
from plait.toolchain._compat.reading.systems import with_python
from plait.toolchain._compat.reading.uv import Workspace, read_uv
from plait.toolchain._errors import InvalidRequestError


def read_project(document: Table, workspace: Workspace | None) -> tuple[Project, Installer]:
    standard, tools = document.table("project"), document.table("tool")
    has_poetry = "dependencies" in tools.table("poetry")
    if "project" not in document and not has_poetry:
        refuse_setup_files(document.path.parent)
    project, installer = Project(document.path, canonicalize_name(standard.take("name", ""))), Installer()
    project.systems = with_python(poetry_ranges(standard.take("requires-python", ""), standard.where()))

    project.lists[BASE] += requirements_under(standard, "dependencies")
    extras = standard.take_table("optional-dependencies")
    for name in extras.names():
        project.list_named(extra(name)).extend(requirements_under(extras, name))
    for key in standard.take_strings("dynamic"):
        if key in ("dependencies", "optional-dependencies") and not (_read_dynamic(tools, key, project) or has_poetry):
            raise InvalidRequestError(
                f"{document.path}: its {key} are dynamic, and come from no file that setuptools' table or Hatch's "
                "requirements_txt hook names; check the file that they come from"
            )
    groups = document.take_table("dependency-groups")
    for name in groups.names():
        project.list_named(group(name)).extend(_group(groups, name))
    if "poetry" in tools:
        read_poetry(tools.table("poetry"), project, installer)
    read_uv(tools.table("uv"), project, installer, workspace)

    if len(project.lists) > MOST_LISTS:
        raise InvalidRequestError(f"{document.path} has more than {MOST_LISTS} extras and groups")
    for each in (each for entries in project.lists.values() for each in entries):
        if isinstance(each, Include) and each.name not in project.lists:
            raise InvalidRequestError(f"{each.where} includes the {each.name}, which does not exist")
    if not project.systems & installer.systems:
        raise InvalidRequestError(
            f"{document.path} is for none of the systems that plait tries: Python 3.8 to 3.15 on Linux and Windows"
        )
    return project, installer


def refuse_setup_files(folder: Path) -> None:
    for file in (folder / "setup.py", folder / "setup.cfg"):
        if file.exists():
            raise InvalidRequestError(
                f"{file} declares that project's packages, and plait does not read it. Declare them under [project] "
                "in a pyproject.toml, or check the output of `pip freeze`"
            )


def _group(groups: Table, name: str) -> Iterator[Wanted | Include]:
    for entry in groups.take(name, list[object]()):
        if isinstance(entry, str):
            yield parse_requirement(entry, groups.where(name), groups.path.parent)
        elif isinstance(entry, dict) and list(entry) == ["include-group"]:
            yield Include(group(str(entry["include-group"])), groups.where(name))
        else:
            raise InvalidRequestError(f"{groups.where(name)}: each entry must be a requirement or an include-group")


def _read_dynamic(tools: Table, key: str, project: Project) -> bool:
    """Reads dynamic requirements into `project`, and says whether a table names the files that they come from."""
    setuptools, hooks = tools.table("setuptools", "dynamic"), tools.table("hatch", "metadata", "hooks")
    hatch = hooks.table("requirements_txt")
    if key == "dependencies" and key in setuptools:
        files = {BASE: setuptools.table(key).take_strings("file", or_one=True)}
    elif key == "dependencies":
        files = {BASE: hatch.take_strings("files") + hatch.take_strings("filename", or_one=True)}
    elif key in setuptools:
        extras = setuptools.take_table(key)
        files = {extra(name): extras.table(name).take_strings("file", or_one=True) for name in extras.names()}
    else:
        extras = hatch.take_table(key)
        files = {extra(name): extras.take_strings(name) for name in extras.names()}
    for name, paths in files.items():
        reader = RequirementFiles()
        for path in paths:
            project.list_named(name).extend(reader.read(project.path.parent / path))
    return bool(files) and all(files.values())

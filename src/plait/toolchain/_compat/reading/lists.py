"""Tells a file's format, and gives each list of packages that a user can install together from it."""

from collections.abc import Iterator
from pathlib import Path

from plait.toolchain._compat.declared import Declaration
from plait.toolchain._compat.reading.conda import read_environment
from plait.toolchain._compat.reading.expansion import Expander
from plait.toolchain._compat.reading.files import Table, read_toml
from plait.toolchain._compat.reading.pixi import pixi_lists
from plait.toolchain._compat.reading.project import BASE, Include, Installer, Project
from plait.toolchain._compat.reading.pyproject import read_project
from plait.toolchain._compat.reading.requirements import RequirementFiles, requirements_under
from plait.toolchain._compat.reading.systems import ALL_SYSTEMS, Conditional, by_system, within
from plait.toolchain._compat.reading.unread import refuse_unread_packages
from plait.toolchain._errors import InvalidRequestError

_MOST_SETS = 500
_FORMATS = "plait reads pyproject.toml, pixi.toml, requirements.txt and environment.yml"
_PYPROJECT_TABLES = ("project", "build-system", "dependency-groups", "tool")
_Lists = Iterator[tuple[str, Conditional]]


def read_declarations(path: Path) -> dict[str, list[Declaration]]:
    found: dict[str, list[Declaration]] = {}
    try:
        for name, declared in _lists(path):
            found.update(by_system(name, declared))
            if len(found) > _MOST_SETS:
                raise InvalidRequestError(f"{path} gives more than {_MOST_SETS} lists of NVIDIA's packages")
    except OSError as error:  # from looking for a project that the file points to
        raise InvalidRequestError(f"{path}: {str(error.filename)[:200]}: {error.strerror}") from None
    return found


def _lists(path: Path) -> _Lists:
    name, suffix, expander = path.name.lower(), path.suffix.lower(), Expander()
    if suffix == ".lock" or name.startswith("pylock.") or path.stem.endswith("conda-lock"):
        raise InvalidRequestError(f"{path} is a lock file; {_FORMATS}. Export it as one of these, and check that")
    if suffix in (".py", ".cfg", ".ini", ".json", ".ipynb") or name == "pipfile":
        raise InvalidRequestError(f"{path} is not read; {_FORMATS}. Check the output of `pip freeze` instead")
    if suffix == ".toml":
        yield from _toml_lists(read_toml(path), expander)
    elif suffix in (".yml", ".yaml"):
        declared, wanted = read_environment(path)
        yield path.name, [(each, ALL_SYSTEMS) for each in declared] + expander.expand(wanted, Project(path))
    else:
        yield path.name, expander.expand(RequirementFiles().read(path), Project(path))


def _toml_lists(document: Table, expander: Expander) -> _Lists:
    path = document.path
    if path.name.lower() == "pixi.toml" or any("channels" in document.table(key) for key in ("workspace", "project")):
        yield from pixi_lists(document, Project(path), expander)
        refuse_unread_packages(document)
        return
    if document.values and not any(key in document for key in _PYPROJECT_TABLES):
        raise InvalidRequestError(f"{path} has none of the tables of a pyproject.toml; {_FORMATS}")
    workspace = expander.workspaces.of(path)
    yield from _pyproject_lists(document, expander)
    if workspace and workspace.root == path.resolve():
        for member, file in workspace.members.items():
            if file != workspace.root:
                yield from ((f"{member}: {name}", each) for name, each in _pyproject_lists(read_toml(file), expander))


def _pyproject_lists(document: Table, expander: Expander) -> _Lists:
    project, installer = read_project(document, expander.workspaces.of(document.path))
    constraints = expander.expand(installer.constraints, project)
    for title, declared in _installable(project, installer, expander):
        declared = expander.overridden(declared + constraints, installer.overrides, project)
        yield title, within(declared, project.systems & installer.systems)
    build = requirements_under(document.table("build-system"), "requires")
    yield "build", within(expander.expand(build + installer.build_constraints, project), project.systems)
    if "pixi" in document.table("tool"):
        yield from pixi_lists(document.table("tool", "pixi"), project, expander)
    refuse_unread_packages(document)


def _installable(project: Project, installer: Installer, expander: Expander) -> _Lists:
    """Gives the dependencies alone and with each list that adds to them, and then those with the default groups."""

    def with_base(*names: str) -> Conditional:
        # An extra brings the dependencies itself, as its markers see them.
        base = [] if names[0].startswith("extra ") else [BASE]
        return expander.expand(map(Include, [*base, *names]), project)

    lists = {name: with_base(name) for name in project.lists}
    base = set(lists[BASE])
    lists = {name: declared for name, declared in lists.items() if name == BASE or set(declared) != base}
    yield from lists.items()
    defaults = [name for name in lists if name in installer.default_groups]
    for name in (name for name in lists if name not in defaults):
        names = [name]
        for other in defaults:
            if not any(other in conflict and conflict.intersection(names) for conflict in installer.conflicts):
                names.append(other)
        if len(names) > (2 if name == BASE else 1):
            yield f"{name} with {', '.join(names[1:])}", with_base(*names)

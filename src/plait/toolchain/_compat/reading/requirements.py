"""Requirements in pip's form: one by one, and in files that include each other."""

import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from plait.toolchain._compat.declared import Ranges
from plait.toolchain._compat.reading.files import MOST_FILES, Table, read_text
from plait.toolchain._compat.reading.systems import ALL_SYSTEMS
from plait.toolchain._errors import InvalidRequestError

_SHORT_OPTIONS = {"-r": "--requirement", "-c": "--constraint", "-e": "--editable", "-i": "--index-url"}
_SHORT_OPTIONS |= {"-f": "--find-links", "-C": "--config-settings", "-Z": "--always-unzip"}
_FLAGS = ["--no-index", "--pre", "--prefer-binary", "--require-hashes", "--always-unzip"]
_OPTIONS_WITH_VALUES = [
    *("--requirement", "--constraint", "--editable", "--index-url", "--pypi-url", "--extra-index-url", "--find-links"),
    *("--no-binary", "--only-binary", "--trusted-host", "--use-feature", "--hash", "--config-settings"),
    *("--global-option", "--install-option", "--all-releases", "--only-final"),
]
_ADDRESS = r"(?:[A-Za-z][\w+.-]*://|file:|git\+)\S+"
_FILE_NAME = r"[^\s<>=!;:,\[\]]"
_PATH = rf"(?:[.~/\\]|[A-Za-z]:[/\\]|{_FILE_NAME}+[/\\])[^<>=;:\[\]]*|{_FILE_NAME}+\.(?:whl|zip|tar\.gz)"
_LOCATION = re.compile(rf"({_ADDRESS}?|{_PATH})(?:\[([\w, .-]*)\])?(?:\s*;\s*(.+))?")


class Wanted(NamedTuple):
    """This record is a Python package that a file asks for, in whichever tool's form."""

    name: str  # empty if it has only a location
    where: str  # for messages
    ranges: Ranges = (SpecifierSet(),)
    extras: frozenset[str] = frozenset()
    marker: str = ""
    location: str = ""  # an address or a path, in place of an index
    folders: tuple[Path, ...] = ()  # where a relative path may start
    systems: int = ALL_SYSTEMS  # its conditions other than the marker
    installs: bool = True


def extras_named(names: Iterable[str]) -> frozenset[str]:
    return frozenset(canonicalize_name(name.strip()) for name in names if name.strip())


def parse_requirement(text: str, where: str, *folders: Path) -> Wanted:
    text = text.strip()
    if (found := _LOCATION.fullmatch(text)) and not re.search(r"\.(conda|tar\.bz2)\b", text):
        egg = re.search(r"[#&]egg=([\w.-]+)", found[1])
        extras = extras_named((found[2] or "").split(","))
        wanted = Wanted(egg[1] if egg else "", where, extras=extras, marker=found[3] or "")
        return wanted._replace(location=found[1].strip(), folders=folders)
    try:
        parsed = Requirement(text.replace("===", "=="))
    except InvalidRequirement as error:
        reason = str(error).splitlines()[0]
        if re.search(r"^[\w.-]+\s*=\s*\d|::|^@EXPLICIT|\.(conda|tar\.bz2)\b", text):
            reason = "pip pins with ==, and plait reads conda's forms only in an environment.yml"
        raise InvalidRequestError(f"{where}: {text[:80]!r} is not a requirement: {reason}") from None
    extras, marker = extras_named(parsed.extras), str(parsed.marker or "")
    return Wanted(parsed.name, where, (parsed.specifier,), extras, marker, parsed.url or "", folders)


def requirements_under(table: Table, key: str, *, installs: bool = True) -> list[Wanted]:
    found = (parse_requirement(text, table.where(key), table.path.parent) for text in table.take_strings(key))
    return [each._replace(installs=installs) for each in found]


class RequirementFiles:
    """This class reads files that include each other. One may serve both as requirements and as constraints."""

    def __init__(self) -> None:
        self._seen: set[tuple[Path, bool]] = set()

    def read(self, path: Path, *, installs: bool = True) -> Iterator[Wanted]:
        text = read_text(path)
        if (path.resolve(), installs) in self._seen:
            return
        self._seen.add((path.resolve(), installs))
        if len(self._seen) > MOST_FILES:
            raise InvalidRequestError(f"{path}: more than {MOST_FILES} files include each other")
        yield from self.read_lines(text.splitlines(), path, f"{path}, line", installs=installs)

    def read_lines(self, lines: list[str], path: Path, label: str, *, installs: bool = True) -> Iterator[Wanted]:
        folders = (path.parent, Path())  # pip starts a project's path from the working directory
        for where, line in _joined(lines, label):
            requirement, *options = re.split(r"(?:^|\s)(?=--?[A-Za-z])", line, maxsplit=1)
            if requirement.strip():
                yield parse_requirement(requirement, where, *folders)._replace(installs=installs)
            for option, value in _options("".join(options), where):
                if option in ("--requirement", "--constraint", "--editable") and requirement.strip():
                    raise InvalidRequestError(f"{where}: {option} must be on a line of its own")
                if option == "--editable":
                    yield parse_requirement(value, where, *folders)._replace(installs=installs)
                elif option in ("--requirement", "--constraint"):
                    if "://" in value or not value.isprintable():
                        raise InvalidRequestError(f"{where}: plait reads only local files, so not {value[:80]!r}")
                    # As in pip, a file's role comes from the option alone, not from the file that has it.
                    yield from self.read(path.parent / value.replace("\\", "/"), installs=option == "--requirement")


def _joined(lines: list[str], label: str) -> Iterator[tuple[str, str]]:
    """Gives where each line starts, and its text joined with the lines that continue it, without comments."""
    parts: list[str] = []
    is_in_comment = False
    for number, line in enumerate([*lines, ""], start=1):
        code, *comment = re.split(r"(?:^|\s)#", line, maxsplit=1)
        if is_in_comment and code.strip():
            raise InvalidRequestError(
                f"{label} {number - 1}: its comment ends with a backslash, so pip takes the next line as a comment too "
                "and uv does not; remove the backslash"
            )
        is_in_comment = bool(code.strip() and comment and line.endswith("\\"))
        parts.append(code.rstrip().removesuffix("\\"))
        if not code.rstrip().endswith("\\"):
            yield f"{label} {number - len(parts) + 1}", "".join(parts).strip()
            parts = []


def _options(text: str, where: str) -> Iterator[tuple[str, str]]:
    """Gives each option by its long name, with its value."""
    # An editable project's marker is part of its value.
    if editable := re.fullmatch(r"(?:-e|--editable)[\s=]+([^'\"]+;.+)", text):
        yield "--editable", editable[1]
        return
    try:
        words = iter(shlex.split(text.replace("\\", "\\\\")) if re.search("['\"]", text) else text.split())
    except ValueError as error:
        raise InvalidRequestError(f"{where}: {text[:80]!r} cannot be read: {error}") from None
    known = [*_FLAGS, *_OPTIONS_WITH_VALUES]
    for word in words:
        if word[:2] in _SHORT_OPTIONS:
            start, value = _SHORT_OPTIONS[word[:2]], word[2:].removeprefix("=")
        else:
            start, _, value = word.partition("=")
        options = [start] if start in known else [each for each in known if each.startswith(start)]  # as pip does
        if len(options) != 1:
            raise InvalidRequestError(
                f"{where}: {word[:80]!r} is not an option of a requirements file; a path with spaces needs quotes"
            )
        if options[0] not in _FLAGS and not (value := value or next(words, "")):
            raise InvalidRequestError(f"{where}: {options[0]} needs a value")
        yield options[0], value

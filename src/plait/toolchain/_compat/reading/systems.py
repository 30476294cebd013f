"""The platforms and Pythons that a file is tried on. A set of such systems is the bits of an integer."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import product

from packaging.markers import InvalidMarker, Marker, UndefinedComparison, UndefinedEnvironmentName

from plait.toolchain._compat.declared import Declaration, Ranges
from plait.toolchain._compat.solver import mask_of
from plait.toolchain._errors import InvalidRequestError
from plait.toolchain._versions import witnesses

_LINUX = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
_PLATFORMS = {  # under conda's names
    "linux-64": _LINUX | {"platform_machine": "x86_64"},
    "linux-aarch64": _LINUX | {"platform_machine": "aarch64"},
    "win-64": {"sys_platform": "win32", "platform_system": "Windows", "os_name": "nt", "platform_machine": "AMD64"},
}
_LAST_PATCH = ".99"
_PYTHONS = [f"3.{minor}{patch}" for minor in range(15, 7, -1) for patch in (_LAST_PATCH, ".0")]
_SYSTEMS = list(product(_PLATFORMS, _PYTHONS))
ALL_SYSTEMS = (1 << len(_SYSTEMS)) - 1
_BUILD, _OPERATOR = "platform_(release|version)", "([<>=!~]+|in|not in)"
_ON_THE_BUILD = re.compile(f'{_BUILD} {_OPERATOR} "[^"]*"|"[^"]*" {_OPERATOR} {_BUILD}')

Conditional = list[tuple[Declaration, int]]  # each with the systems on which it holds


def with_marker(marker: str, where: str, extra: str = "") -> int:
    try:
        return _with_marker(marker, extra if "extra" in marker else "") if marker else ALL_SYSTEMS
    except (InvalidMarker, UndefinedComparison, UndefinedEnvironmentName) as error:
        reason = str(error).splitlines()[0]
        raise InvalidRequestError(f"{where}: the marker {marker[:80]!r} cannot be evaluated: {reason}") from None


@lru_cache(maxsize=1 << 12)
def _with_marker(text: str, extra: str) -> int:
    marker = Marker(text)
    if _ON_THE_BUILD.search(str(marker)):  # harmless where it decides nothing, as beside sys_platform == "darwin"
        always, never = (_ON_THE_BUILD.sub(f'os_name {sign} ""', str(marker)) for sign in ("!=", "=="))
        if _with_marker(always, extra) != _with_marker(never, extra):
            raise UndefinedComparison("it depends on the build of the operating system")
        return _with_marker(always, extra)
    if "version" in text:
        return mask_of(marker.evaluate(_environment(platform, python, extra)) for platform, python in _SYSTEMS)
    return on_platforms([name for name in _PLATFORMS if marker.evaluate(_environment(name, _PYTHONS[0], extra))])


def _environment(platform: str, python: str, extra: str) -> dict[str, str]:
    return _PLATFORMS[platform] | {
        "python_version": python.rpartition(".")[0],
        "python_full_version": python,
        "implementation_version": python,
        "implementation_name": "cpython",
        "platform_python_implementation": "CPython",
        "extra": extra,
    }


def on_platforms(names: Collection[str]) -> int:
    """Gives the systems on these platforms. The names are conda's, such as linux-64, or linux, unix or win."""
    return mask_of(
        platform in names or (family := platform.partition("-")[0]) in names or (family == "linux" and "unix" in names)
        for platform, _ in _SYSTEMS
    )


def with_python(ranges: Ranges) -> int:
    admitted = {python for python in _PYTHONS if any(python in allowed for allowed in ranges)}
    # Of a range that lies between the patches that are tried, the last patch stands in.
    inside = {f"{each.major}.{each.minor}" for allowed in ranges for each in witnesses(allowed)}
    admitted |= {minor + _LAST_PATCH for minor in inside if f"{minor}.0" not in admitted}
    return mask_of(python in admitted for _, python in _SYSTEMS)


def within(declared: Conditional, systems: int) -> Conditional:
    return [(each, its_systems & systems) for each, its_systems in declared]


def by_system(name: str, declared: Conditional) -> Iterator[tuple[str, list[Declaration]]]:
    """Splits a list by its conditions into several. Each is named for the first system that gets it."""
    conditions = list({systems for _, systems in declared})
    firsts: dict[int, int] = {}
    for index in range(len(_SYSTEMS)):
        firsts.setdefault(mask_of(systems >> index & 1 for systems in conditions), index)
    distinct: dict[tuple[Declaration, ...], int] = {}
    for index in firsts.values():
        kept = tuple(dict.fromkeys(each for each, systems in declared if systems >> index & 1))
        if any(each.installs for each in kept):
            distinct.setdefault(kept, index)
    for kept, index in distinct.items():
        yield f"{name} ({_title(*_SYSTEMS[index])})" if len(distinct) > 1 else name, list(kept)


def _title(platform: str, python: str) -> str:
    names = _PLATFORMS[platform]
    return f"{names['sys_platform']} {names['platform_machine']}, Python {python.removesuffix(_LAST_PATCH)}"

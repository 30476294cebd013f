"""What pip and conda have recorded about the files that they installed."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from packaging.version import Version

from plait.toolchain._binaries.base import UnreadableError, reading
from plait.toolchain._catalogue import FIRST_WITHOUT_SUFFIX, Library, libraries
from plait.toolchain._search.places import Disk, conda_prefixes, site_folders
from plait.toolchain._versions import leading_version

_CUDA_SUFFIX = re.compile(r"-(?:cu|cuda)(1[0-9])x?$")


class Package(NamedTuple):
    installer: str  # "pip" or "conda"
    name: str
    version: Version
    cuda_major: int | None
    record: str  # the installer's list of its files
    pin: str  # the requirement that installs it again

    @property
    def family(self) -> str:
        """Gives the package's name without the CUDA major."""
        return _CUDA_SUFFIX.sub("", self.name)

    def recorded_sizes(self) -> dict[str, int | None]:
        rows = (line.rsplit(",", 2) for line in read_text(self.record).splitlines())
        return {row[0]: int(row[2]) if re.fullmatch("[0-9]{1,18}", row[2]) else None for row in rows if len(row) == 3}


def read_text(path: str) -> str:
    """Gives a file's text, or an empty string if it cannot be read."""
    with suppress(UnreadableError), reading(path) as file:
        return file.read(0, file.size).decode(errors="replace")
    return ""


def wheels_in(disk: Disk, site: str, prefix: str | tuple[str, ...] = "") -> Iterator[Package]:
    """Lists the wheels whose names start with `prefix`. importlib.metadata would take longer than a whole search."""
    for entry in sorted(name for name in disk.names(site) if name.endswith(".dist-info")):
        name, _, rest = entry.removesuffix(".dist-info").rpartition("-")
        name = name.lower().replace("_", "-")
        if name.startswith(prefix) and (version := leading_version(rest)):
            suffix, record = _CUDA_SUFFIX.search(name), os.path.join(site, entry, "RECORD")
            yield Package("pip", name, version, int(suffix[1]) if suffix else None, record, f"{name}=={rest}")


def twins_of(wheel: Package) -> list[Package]:
    """Lists the wheel, and the same wheel for other CUDA majors beside it."""
    site = os.path.dirname(os.path.dirname(wheel.record))
    return [each for each in wheels_in(Disk(), site, wheel.family) if each.family == wheel.family]


def claimants(disk: Disk, library: Library, path: str) -> dict[Package, bool]:
    """Gives each package that lists this file, and whether the size shows that no other wheel has overwritten it."""
    parts = path.split(os.sep)
    found: dict[Package, bool] = {}
    for depth in range(len(parts) - 1, max(len(parts) - 7, 0), -1):
        root, relative = os.sep.join(parts[:depth]) or os.sep, "/".join(parts[depth:])
        if relative.startswith(tuple(f"{folder}/" for folder in library.folders)):
            for wheel in wheels_in(disk, root, library.wheels):
                # Distributions remove the record, to keep pip away.
                sizes = (wheel.recorded_sizes() or {relative: None}) if wheel.family in library.wheels else {}
                if relative in sizes:
                    found[wheel] = sizes[relative] in (None, size_of(path))
        elif library.conda and parts[depth] in ("lib", "targets", "Library", "nvvm"):
            found |= dict.fromkeys(_conda_owners(disk, library, root, relative), True)
    return found


def size_of(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return -1


def _conda_owners(disk: Disk, library: Library, prefix: str, relative: str) -> Iterator[Package]:
    for record in disk.matching(os.path.join(prefix, "conda-meta"), f"{library.conda}-[0-9]*.json"):
        text = read_text(record)
        version = leading_version(os.path.basename(record)[len(library.conda) + 1 :])
        if version and (f'"{relative}"' in text or '"files"' not in text):
            cuda = re.search(r'"(?:cuda-version|cudatoolkit) [>=]*(1[0-9])', text)
            major = int(cuda[1]) if cuda else None
            yield Package("conda", library.conda, version, major, record, f"{library.conda}={version}")


def installed_packages(disk: Disk) -> list[Package]:
    """Lists NVIDIA's wheels, each with its CUDA major, and conda's record of that major."""
    kinds = {wheel: library.kind for library in libraries().values() for wheel in library.wheels}
    found = []
    for site in site_folders():
        for wheel in wheels_in(disk, site, ("nvidia-", "cu")):
            if wheel.family in kinds and (wheel.cuda_major or kinds[wheel.family] == "toolkit"):
                found.append(wheel._replace(cuda_major=wheel.cuda_major or FIRST_WITHOUT_SUFFIX))
    for prefix in conda_prefixes():
        for record in disk.matching(os.path.join(prefix, "conda-meta"), "cuda-version-1[0-9].*.json"):
            if version := leading_version(os.path.basename(record).removeprefix("cuda-version-")):
                pin = f"cuda-version={version}"
                found.append(Package("conda", "cuda-version", version, version.major, record, pin))
    return found


def installed_frameworks(disk: Disk) -> dict[str, int]:
    """Gives the CUDA major of each installed package that will load libraries of its own choice."""
    found: dict[str, int] = {}
    for site in site_folders():
        for wheel in wheels_in(disk, site, "cu"):
            if wheel.family == "cupy" and wheel.cuda_major:
                found.setdefault("CuPy", wheel.cuda_major)
            elif wheel.name == "cuda-bindings":
                found.setdefault("cuda-bindings", wheel.version.major)
        built_for = read_text(os.path.join(site, "torch", "version.py")) if "torch" in disk.names(site) else ""
        if match := re.search(r"^cuda\b.*= *['\"](1[0-9])\.", built_for, re.MULTILINE):
            found.setdefault("PyTorch", int(match[1]))
    return found

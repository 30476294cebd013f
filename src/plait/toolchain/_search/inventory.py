"""Every copy of each library on this machine, and in this process, at one moment."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from functools import cache, cached_property

from plait.toolchain import _process as process
from plait.toolchain._binaries import read_binary
from plait.toolchain._binaries.base import Binary, ForeignMachineError, UnreadableError
from plait.toolchain._catalogue import Library, libraries, library_of_file
from plait.toolchain._compat.facts import cuda_of_driver
from plait.toolchain._search import places
from plait.toolchain._search.copies import Copy
from plait.toolchain._search.layouts import library_folders
from plait.toolchain._search.packages import Package, installed_frameworks, installed_packages
from plait.toolchain._search.places import Disk, Place


class Inventory:
    def __init__(self) -> None:
        self.disk = Disk()
        self._mapped = process.mapped_files()
        self._installed: dict[str, list[Copy]] = {}
        self._by_file: dict[tuple[str, str, bool], Copy] = {}
        self._read = cache(_binary_or_error)

    @cached_property
    def loaded(self) -> list[Copy]:
        named = ((path, library_of_file(os.path.basename(path))) for path in self._mapped)
        # What plait loaded comes first, by the path that it was given and under any name.
        ours = {os.path.realpath(path): (path, library) for path, library in process.opened.items()}
        files = ours | {path: (path, library) for path, library in named if library and path not in ours}
        return [Copy(self.disk, library, path, places.LOADED) for path, library in files.values()]

    @cached_property
    def majors_in_process(self) -> dict[int, str]:
        """Gives each CUDA major that this process is committed to, and what committed it. A framework's is first."""
        files = {copy.cuda_major: copy.path for copy in reversed(self.loaded) if copy.cuda_major}
        frameworks = {major: name for name, major in process.imported_frameworks().items()}
        return frameworks | {major: path for major, path in files.items() if major not in frameworks}

    @cached_property
    def frameworks(self) -> dict[str, int]:
        return installed_frameworks(self.disk)

    @cached_property
    def packages(self) -> list[Package]:
        return installed_packages(self.disk)

    @cached_property
    def environment_cuda(self) -> int | None:
        """Gives the CUDA major of this process, or else of its frameworks, or else of most of NVIDIA's packages."""
        settled = [*self.majors_in_process, self.frameworks.get("cuda-bindings"), *self.frameworks.values()]
        votes = Counter(package.cuda_major for package in self.packages)
        return next(filter(None, [*settled, *(major for major, _ in votes.most_common())]), None)

    @cached_property
    def driver_cuda(self) -> int | None:
        """Gives the newest CUDA major that the driver serves, where its file's name tells its release."""
        releases = (copy.version for copy in self.copies(libraries()["cuda"]) if not copy.damage)
        return cuda_of_driver(release) if (release := next(releases, None)) else None

    def copies(self, library: Library, user: Copy | None = None) -> list[Copy]:
        """Lists the copies in the order of their places. A `user` that needs the library adds its own folders."""
        if library.name not in self._installed:
            found = (self._in(place, library) for place in places.places(self.disk, library.folders, library))
            self._installed[library.name] = [copy for copies in found for copy in copies]
        own_folders = (user.folder, *user.binary.rpath, *user.binary.runpath) if user else ()
        beside = (Place(places.BESIDE_USER, folder, is_install=False) for folder in own_folders)
        distinct: dict[str, Copy] = {}
        for copy in (
            *(copy for copy in self.loaded if copy.library is library),
            *self.overrides(library),
            *self._installed[library.name],
            *(copy for place in beside for copy in self._in(place, library)),
        ):
            distinct.setdefault(copy.real_path, copy)
        return list(distinct.values())

    def overrides(self, library: Library) -> list[Copy]:
        """Gives the copies that the user's variable names, by a file, its folder or its install."""
        if not (value := os.environ.get(library.override_variable)):
            return []
        path = os.path.abspath(os.path.expanduser(value))
        return list(self._in(Place(places.OVERRIDE, path), library)) or [self._copy(library, path, places.OVERRIDE)]

    def _in(self, place: Place, library: Library) -> Iterator[Copy]:
        for folder in library_folders(self.disk, place, library):
            # The name with one number first: it is the one that stays when the install is upgraded.
            for name in sorted(library.files_among(self.disk.names(folder)), key=lambda n: (n.count(".") != 2, n)):
                yield self._copy(library, os.path.join(folder, name), place.source)

    def _copy(self, library: Library, path: str, source: str) -> Copy:
        if (key := (library.name, path, source == places.OVERRIDE)) not in self._by_file:
            self._by_file[key] = Copy(self.disk, library, path, source)
        return self._by_file[key]

    def left_to_loader(self, user: Copy, file: str) -> Iterator[tuple[str, str]]:
        """Gives the paths that the system's loader would try for a file that `user` links to, each with its source."""
        searched = [
            *((folder, "RPATH") for folder in user.binary.rpath),
            *((folder, places.loader_variable()) for folder in places.loader_folders()),
            *((folder, "RUNPATH") for folder in user.binary.runpath),
        ]
        yield from ((os.path.join(folder, file), source) for folder, source in searched)
        yield from ((path, places.LDCONFIG) for path in self.disk.ldconfig if path.endswith(f"/{file}"))
        for folder in (*places.default_folders(), os.path.join(sys.base_prefix, "lib")):
            yield os.path.join(folder, file), places.SYSTEM

    def system_library(self, user: Copy, file: str) -> Binary | None:
        """Finds a library that is not NVIDIA's, as the loader would. It raises if that file would crash the loader."""
        mapped = (path for path in self._mapped if f"{os.path.basename(path)}.".startswith(f"{file}."))
        if path := next(mapped, None):
            binary = self._read(path)
            return binary if isinstance(binary, Binary) else Binary(path)
        for path, _ in self.left_to_loader(user, file):
            if os.path.exists(path):
                if isinstance(binary := self._read(path), Binary):
                    return binary
                if not isinstance(binary, ForeignMachineError):  # the loader passes over those
                    raise UnreadableError(f"it needs {path}, but {binary}")
        return None


def _binary_or_error(path: str) -> Binary | UnreadableError:
    try:
        return read_binary(path)
    except UnreadableError as error:
        return error

"""One copy of a library, and what can be told about it from the disk."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from packaging.version import Version

from plait.toolchain import _host as host
from plait.toolchain._binaries import read_binary
from plait.toolchain._binaries.base import Binary, ForeignMachineError, UnreadableError, reading
from plait.toolchain._binaries.elf import Symbols, read_symbols
from plait.toolchain._binaries.fatbin import Target, read_targets
from plait.toolchain._catalogue import Library, headers, libraries, library_of_file
from plait.toolchain._search.layouts import cuda_of_folder, header_folder_beside, header_version
from plait.toolchain._search.packages import Package, claimants
from plait.toolchain._search.places import LOADED, Disk
from plait.toolchain._versions import OLDEST_DRIVER, dotted, leading_version


class Need(NamedTuple):
    """A need is another of NVIDIA's libraries, which a copy uses."""

    library: Library
    file: str | None  # the name that it links to; None if it loads without


class Copy:
    """A copy reads each fact when it is first asked for, since most copies lose on the first."""

    def __init__(self, disk: Disk, library: Library, path: str, source: str) -> None:
        self._disk = disk
        self.library, self.path, self.source = library, path, source
        self.real_path = os.path.realpath(path)
        self.folder = os.path.dirname(self.real_path)
        self.is_loaded = source == LOADED
        self.is_stub = os.path.basename(self.folder) == "stubs"

    def __str__(self) -> str:
        return f"{self.path} ({self.source})"

    @cached_property
    def _inspection(self) -> tuple[Binary, UnreadableError | None]:
        try:
            binary = read_binary(self.path)
            if binary.soname and library_of_file(binary.soname) is not self.library:
                raise UnreadableError(f"it is {binary.soname} under another name, not {self.library.title}")
        except UnreadableError as error:
            return Binary(self.path), error
        return binary, None

    @property
    def binary(self) -> Binary:
        return self._inspection[0]

    @property
    def is_foreign(self) -> bool:
        return isinstance(self._inspection[1], ForeignMachineError)

    @cached_property
    def damage(self) -> str | None:
        """Says why the loader would refuse the file, or crash on it."""
        if fault := self._inspection[1]:
            return str(fault)
        for path in self.companions:
            try:
                read_binary(path)
            except UnreadableError as error:
                return f"it opens {path}, but {error}"
        return "it is a stub, made only for linking" if self.is_stub else None

    @cached_property
    def file(self) -> str:
        """Gives the name by which others link to this copy."""
        return self.binary.soname or re.sub(r"(\.so\.[0-9]+)[.0-9]*$", r"\1", os.path.basename(self.path))

    def is_called(self, file: str) -> bool:
        return self.file.lower() == file.lower()

    @cached_property
    def companions(self) -> list[str]:
        if not self.library.companion:
            return []
        stem, abi = self.library.companion, self.library.abi_of(self.file) or ""
        pattern = f"{stem}64_{abi}*.dll" if host.SYSTEM == "win32" else f"lib{stem}.so.{abi}*"
        return [path for path in self._disk.matching(self.folder, pattern) if os.path.exists(path)]

    @cached_property
    def needs(self) -> list[Need]:
        linked = [Need(library, file) for file in self.binary.needed if (library := library_of_file(file))]
        names = {need.library.name for need in linked}
        return [*linked, *(Need(libraries()[name], None) for name in self.library.uses if name not in names)]

    @cached_property
    def symbols(self) -> Symbols:
        with suppress(UnreadableError):
            return read_symbols(self.binary)
        return Symbols(set(), {})

    @cached_property
    def targets(self) -> list[Target]:
        with suppress(UnreadableError):
            return read_targets(self.binary)
        return []

    @cached_property
    def include_dir(self) -> str | None:
        if not (header := headers().get(self.library.header)):
            return None
        folders = dict.fromkeys([self.folder, os.path.dirname(self.path)])
        found = (header_folder_beside(folder, header) for folder in folders)
        return next((os.path.realpath(folder) for folder in found if folder), None)

    @cached_property
    def _claims(self) -> dict[Package, bool]:
        claims = claimants(self._disk, self.library, self.real_path) or claimants(self._disk, self.library, self.path)
        # The file outranks any wheel's record of it.
        return {
            package: is_whole
            and (package.installer == "conda" or len({package.cuda_major, self._linked_cuda} - {None}) < 2)
            for package, is_whole in claims.items()
        }

    @property
    def package(self) -> Package | None:
        """Gives the package that wrote this file."""
        return self.claimant if self.claimant and self._claims[self.claimant] else None

    @cached_property
    def claimant(self) -> Package | None:
        """Gives the package that wrote this file, or else one that lists it."""
        return max(self._claims, key=lambda package: (self._claims[package], package.version), default=None)

    @cached_property
    def version(self) -> Version | None:
        for version in filter(None, self._version_clues()):
            if self.library.kind == "driver" and version.major < OLDEST_DRIVER:  # WSL's file is libcuda.so.1.1
                return None
            # Outside the toolkit, a fourth number is a build's and belongs to no release's name.
            return dotted(version.release[:3]) if self.library.kind == "separate" else version
        return None

    def _version_clues(self) -> Iterator[Version | None]:
        yield self.package.version if self.package else None
        name = os.path.basename(self.real_path)
        if name != self.file and "." in (numbers := name.partition(".so.")[2]):
            yield leading_version(numbers)
        yield self._declared_version()
        if self.library.name == "nvJitLink":  # it has an entry point for each toolkit up to its own
            entries = (re.fullmatch(r"__nvJitLinkCreate_(\d{1,3})_(\d{1,3})", name) for name in self.symbols.exported)
            yield max((Version(f"{entry[1]}.{entry[2]}") for entry in entries if entry), default=None)
        # NVRTC's companion is named for its toolkit: .so.12.4, or 64_124.dll
        toolkits = (re.search(r"(?:\.so\.|64_)(\d\d)\.?(\d{1,3})", os.path.basename(path)) for path in self.companions)
        if len(versions := {Version(f"{each[1]}.{each[2]}") for each in toolkits if each}) == 1:
            yield versions.pop()

    def _declared_version(self) -> Version | None:
        declared = header_version(self.include_dir, headers()[self.library.header]) if self.include_dir else None
        # A shared folder of headers may belong to another copy.
        if declared and self.library.abi_of(self.file) in (None, declared.major) and declared >= self.floor:
            return declared
        return None

    @cached_property
    def floor(self) -> Version:
        """Gives the lowest version that this copy can be, by its newest symbol version."""
        prefix = f"lib{self.library.stem}."
        named = (leading_version(name.removeprefix(prefix)) for name in self.binary.versions)
        return max(filter(None, named), default=Version("0"))

    @cached_property
    def _linked_cuda(self) -> int | None:
        links = (need.library.cuda_of(need.file) for need in self.needs if need.file)
        return self.library.cuda_of(self.file) or next(filter(None, links), None)

    @cached_property
    def cuda_major(self) -> int | None:
        if self.library.kind == "driver" or not self.library.suffixed:
            return None
        return next(filter(None, self._cuda_clues()), None)

    def _cuda_clues(self) -> Iterator[int | None]:
        yield self._linked_cuda
        if self.library.cuda_from and (version := self.version):
            majors = (int(major) for major, first in self.library.cuda_from.items() if version >= Version(first))
            yield max(majors, default=None)
        yield self.package.cuda_major if self.package else None
        yield self._named_cuda()
        for library, file in self.needs:  # cuTENSORMg names only the cuTENSOR that it came with
            if file and library.wheel == self.library.wheel and library.name in self.library.uses:
                yield Copy(self._disk, library, os.path.join(self.folder, file), self.source).cuda_major
        yield cuda_of_folder(self._disk, self.folder, toolkit=self.library.kind == "toolkit")

    def _named_cuda(self) -> int | None:
        """Gives the CUDA major of a library that this copy opens by name, as new cuSPARSE does nvJitLink."""
        section = self.binary.sections.get(".rodata")
        if not section or not self.library.cuda_from:
            return None
        with suppress(UnreadableError), reading(self.path) as file:
            text = file.read(*section)
            for name in self.library.uses:
                if match := re.search(rb"lib%b\.so\.([0-9]{2})\0" % name.encode(), text):
                    return int(match[1])
        return None

    @property
    def label(self) -> str:
        return f"{self.library.title} {self.version}" if self.version else self.library.title

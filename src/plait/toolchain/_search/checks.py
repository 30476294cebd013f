"""The reasons to reject a copy: by itself, and as the provider of what another needs."""

from enum import Enum, auto
from itertools import permutations
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from plait.toolchain import _host as host
from plait.toolchain._binaries.base import Binary, UnreadableError
from plait.toolchain._catalogue import CUDA_MAJORS, Library, library_of_file
from plait.toolchain._compat.facts import broken_fact, line_of
from plait.toolchain._search.copies import Copy
from plait.toolchain._search.inventory import Inventory
from plait.toolchain._versions import admits, capability, shown, witnesses


class Cause(Enum):
    DAMAGED = auto()  # by its file, or by the loader's word
    SHADOWED = auto()  # by a loaded copy, or by an override
    VERSION = auto()
    CUDA = auto()
    GPU = auto()
    MISSING = auto()  # something that it links to
    MISMATCHED = auto()  # something that it links to is there, in a version that does not fit
    SYSTEM = auto()  # a library that is not NVIDIA's


class Rejection(NamedTuple):
    cause: Cause
    text: str
    # The copy that is at fault, which may be one that the rejected copy needs, and what that copy needs.
    culprit: Copy
    needed: Library | None = None
    unseen_file: str | None = None  # nothing of this name was found


def wrong_cuda(copy: Copy, asked: int | None, in_process: dict[int, str]) -> Rejection | None:
    major = copy.cuda_major
    if major and asked and major != asked:
        return Rejection(Cause.CUDA, f"it is built for CUDA {major}, and CUDA {asked} was asked for", copy)
    if major and in_process and major not in in_process:
        other, by = next(iter(in_process.items()))
        return Rejection(Cause.CUDA, f"it is built for CUDA {major}, and this process has CUDA {other} ({by})", copy)
    return None


def wrong_version(copy: Copy, version: Version | None, asked: SpecifierSet | None) -> Rejection | None:
    if asked is None or (version and admits(asked, version)):
        return None
    if version:
        return Rejection(Cause.VERSION, f"it is version {version}, and {shown(asked)} was asked for", copy)
    # Its version is asked for once it is loaded, unless what its file tells already rules it out.
    abi = copy.library.abi_of(copy.file) if copy.library.asked_by else None
    possible = SpecifierSet(f">={copy.floor}" + (f",=={abi}.*" if abi is not None else ""))
    if any(witnesses(asked & possible)):
        return None
    at_least = max(copy.floor, Version(str(abi or 0)))
    text = f"it is version {at_least} or a later {at_least.major}.x, and {shown(asked)} was asked for"
    return Rejection(Cause.VERSION, text, copy)


def unasked_interface(copy: Copy) -> Rejection | None:
    """Rejects an unusual ABI, which has other functions than a program that names no version expects."""
    library, abi = copy.library, copy.library.abi_of(copy.file)
    major = copy.cuda_major if library.kind == "toolkit" else None
    if major and major not in CUDA_MAJORS:
        what, how = f"it is part of CUDA {major}", f"cuda={major}"
    elif abi is not None and library.abis and abi not in library.abis:
        what, how = f"it has interface {abi}, not {' or '.join(map(str, library.abis))}", f"version='=={abi}.*'"
    else:
        return None
    return Rejection(Cause.VERSION, f"{what}, and is taken only when asked for with {how}", copy)


def wrong_gpu(copy: Copy, architecture: int | None, version: Version | None = None) -> Rejection | None:
    """Rejects a copy that cannot serve the GPU. `version` is the loaded library's answer, which outranks its files."""
    if architecture is None or copy.library.kind == "driver":
        return None
    sm = capability(architecture)
    if fact := broken_fact(copy.library.name, version or copy.version, "sm", sm):
        return Rejection(Cause.GPU, f"the GPU is SM {sm}, and {fact}", copy)
    fact = broken_fact("cuda", line_of(copy.cuda_major), "sm", sm) if copy.cuda_major in CUDA_MAJORS else None
    if fact and fact.range.startswith(">="):  # a GPU newer than the toolkit can still run its PTX
        return Rejection(Cause.GPU, f"it is built for CUDA {copy.cuda_major}, the GPU is SM {sm}, and {fact}", copy)
    if copy.library.gpu_code and copy.targets and not any(target.runs_on(architecture) for target in copy.targets):
        code = ", ".join(map(str, copy.targets))
        return Rejection(Cause.GPU, f"it has no code for this GPU, which is SM {sm}; only for {code}", copy)
    return None


def unmet_system_need(copy: Copy, inventory: Inventory, known_to_loader: set[str]) -> Rejection | None:
    if host.SYSTEM != "linux":
        return None
    for file in copy.binary.needed:
        if library_of_file(file) or file in known_to_loader:
            continue
        try:
            provider = inventory.system_library(copy, file)
        except UnreadableError as error:
            return Rejection(Cause.SYSTEM, str(error), copy)
        if not provider:
            return Rejection(Cause.SYSTEM, f"it needs {file}, which was not found", copy, unseen_file=file)
        if version := _missing_version(copy.binary, file, provider):
            return Rejection(Cause.SYSTEM, f"it needs version {version}, which {provider.path} is too old for", copy)
    return None


def _missing_version(user: Binary, file: str, provider: Binary) -> str | None:
    wanted = (version for source, version in user.needed_versions.values() if source == file)
    # The loader only warns of a provider that has no versions at all.
    return next((version for version in wanted if provider.versions and version not in provider.versions), None)


def mismatch(user: Copy, provider: Copy) -> str | None:
    """Says why `user` cannot work on `provider`, or gives None if it can."""
    if provider.library.kind == "driver":
        return None
    if user.cuda_major and provider.cuda_major and user.cuda_major != provider.cuda_major:
        return f"it is built for CUDA {provider.cuda_major}, not {user.cuda_major}"
    fact = broken_fact(user.library.name, user.version, provider.library.name, provider.version)
    symptoms = [_link_error(user, provider), f"it is version {provider.version}, and {fact}" if fact else None]
    return "; ".join(filter(None, symptoms)) or None


def wrong_answer(versions: dict[Copy, Version | None], architecture: int | None) -> Rejection | None:
    """Gives what the release data has against a loaded set, by the versions that its libraries gave when asked."""
    for copy, version in versions.items():
        if version != copy.version and (rejection := wrong_gpu(copy, architecture, version)):
            return rejection
    for (user, its_version), (provider, version) in permutations(versions.items(), 2):
        fact = broken_fact(user.library.name, its_version, provider.library.name, version)
        if fact and version != provider.version:
            return Rejection(Cause.MISMATCHED, f"it is version {version}, and {fact}", provider)
        if fact and its_version != user.version:
            return Rejection(Cause.MISMATCHED, f"{provider} is version {version}, and {fact}", user)
    return None


def _link_error(user: Copy, provider: Copy) -> str | None:
    if user.is_loaded or provider.file not in user.binary.needed:
        return None
    if version := _missing_version(user.binary, provider.file, provider.binary):
        return f"version {version} not found in it"
    # Without symbol versions, only its name says where a symbol comes from.
    prefix = provider.library.name
    longer = tuple(need.library.name for need in user.needs if need.library.name[:-1].startswith(prefix))
    for symbol, file in user.symbols.imported.items():
        name = symbol.lstrip("_")
        by_name = name.startswith(prefix) and not name.startswith(longer)
        is_owed = file == provider.file if file else by_name
        if is_owed and provider.symbols.exported and symbol not in provider.symbols.exported:
            return f"it leaves an undefined symbol: {symbol}"
    return None

"""The command that mends a rejected copy, and the error that lists them all."""

import os
import shlex
from collections.abc import Iterator

from packaging.specifiers import SpecifierSet

from plait.toolchain import _host as host
from plait.toolchain._catalogue import CUDA_MAJORS, OLDEST_CUDA_MAJOR, Library, libraries
from plait.toolchain._compat.facts import COMPONENTS
from plait.toolchain._compat.resolution import resolve
from plait.toolchain._search import places
from plait.toolchain._search.checks import Cause, Rejection
from plait.toolchain._search.choice import Request, Verdict
from plait.toolchain._search.copies import Copy
from plait.toolchain._search.inventory import Inventory
from plait.toolchain._search.packages import Package, twins_of
from plait.toolchain._versions import shown


def failure_message(
    library: Library, request: Request, verdicts: list[Verdict], inventory: Inventory, loader_said: list[str]
) -> str:
    wanted = library.name + (f" {shown(request.version)}" if request.version else "")
    wanted += f" for CUDA {request.cuda}" if request.cuda else ""
    if verdicts:
        lines = [f"no usable {wanted} was found. Rejected:"]
        lines += (f"  {each.copy}: {each.rejection.text}" for each in verdicts if each.rejection)
    else:
        lines = [f"{wanted} was not found in {_searched(library)}."]
    lines += (f"The loader says: {message}" for message in loader_said)
    return "\n".join([*lines, f"Try: {Adviser(inventory, request).mend(library, verdicts)}"])


def _searched(library: Library) -> str:
    own = [] if library.kind == "driver" else ["wheels on sys.path", "conda", *library.roots, *places.TOOLKIT_VARIABLES]
    return f"{', '.join([library.override_variable, *own, places.loader_variable()])} or the system's folders"


def reinstall(package: Package) -> str:
    """Gives the command that reinstalls the same release, since the newest may not fit what is around it."""
    if package.installer == "conda":
        return f"conda install -c conda-forge --force-reinstall {package.pin}"
    return f"pip install --force-reinstall --no-deps {package.pin}"


def install_plait(cuda: int) -> str:
    return f'pip install ".[cu{cuda}]"'


def new_environment(cuda: int) -> str:
    """Gives the commands that make a new environment, since wheels of two CUDA majors cannot share one."""
    programs = os.path.join(f".venv-cu{cuda}", "Scripts" if host.SYSTEM == "win32" else "bin", "")
    return f"python -m venv .venv-cu{cuda} && {programs}{install_plait(cuda)}"


def drop_from_loader_path(folder: str) -> str:
    variable = places.loader_variable()
    kept = [entry for entry in os.environ[variable].split(os.pathsep) if entry and os.path.abspath(entry) != folder]
    if not kept:
        return _unset(variable)
    value = os.pathsep.join(kept)
    return f'set "{variable}={value}"' if host.SYSTEM == "win32" else f"export {variable}={shlex.quote(value)}"


def _unset(variable: str) -> str:
    return f"set {variable}=" if host.SYSTEM == "win32" else f"unset {variable}"


class Adviser:
    """An adviser names only releases that exist, and that fit the request, the environment and the GPU."""

    def __init__(self, inventory: Inventory, request: Request) -> None:
        self._inventory, self._request = inventory, request

    def mend(self, library: Library, verdicts: list[Verdict]) -> str:
        """Says what to do about a library that has no usable copy."""
        for copy, rejection, _ in verdicts:
            if rejection and rejection.cause is not Cause.SHADOWED:
                return self.fix(rejection, self._request.version if rejection.culprit is copy else None)
        return self._install(library, self._request.version)

    def fix(self, rejection: Rejection, version: SpecifierSet | None = None) -> str:
        copy, cause, needed = rejection.culprit, rejection.cause, rejection.needed
        if needed and self._cuda(copy) == (copy.cuda_major or self._cuda(copy)):
            # pip would take a wheel that has lost the file for whole.
            if cause is Cause.MISSING and needed.wheel == copy.library.wheel and copy.claimant:
                return reinstall(copy.claimant)
            return self._install(needed, None, copy, upgrade=cause is Cause.MISMATCHED)
        if copy.source == places.OVERRIDE:
            return _unset(copy.library.override_variable)
        if copy.is_loaded:
            return f"load {copy.library.name} through plait before importing what loaded {copy.path}"
        if cause is Cause.SYSTEM:
            return "install or upgrade the system's library that is named above"
        if cause is Cause.DAMAGED and copy.claimant:
            return reinstall(copy.claimant)
        if cause is Cause.DAMAGED and copy.source != places.WHEEL:
            return f"install or unpack {copy.path} again, or delete it"
        command = self._install(copy.library, version, copy, upgrade=cause is Cause.VERSION)
        # Wheels for two majors share their files, so all must go first.
        wheel = copy.claimant if copy.library.kind == "separate" and command.startswith("pip") else None
        twins = [each.name for each in twins_of(wheel)] if wheel and wheel.installer == "pip" else []
        return f"pip uninstall -y {' '.join(twins)} && {command}" if any(n not in command for n in twins) else command

    def _cuda(self, like: Copy | None) -> int:
        asked, inventory, newest = self._request.cuda, self._inventory, CUDA_MAJORS[-1]
        major = asked or inventory.environment_cuda or (like and like.cuda_major) or newest
        if not asked and not inventory.majors_in_process:
            major = max(min(major, inventory.driver_cuda or major), OLDEST_CUDA_MAJOR)
        is_dropped = major == newest and not resolve(["cuda"], cuda=major, sm=self._request.architecture).ok
        return newest - 1 if is_dropped else major

    def _install(
        self, library: Library, version: SpecifierSet | None, like: Copy | None = None, *, upgrade: bool = False
    ) -> str:
        """Gives an install command for the installer that `like`, or else the other libraries, came from."""
        if library.kind == "driver":
            return "install NVIDIA's driver"
        cuda, installers = self._cuda(like), {package.installer for package in self._inventory.packages}
        uses_conda = library.conda and (like.source == places.CONDA if like else installers == {"conda"})
        allowed = shown(version) if version else ""
        if library.kind == "separate" and library.wheel in COMPONENTS:
            for requirements in _requirements(library.wheel + allowed, library, like):
                found = resolve(requirements, cuda=cuda, sm=self._request.architecture)
                if found.pip or (uses_conda and found.conda):
                    return found.conda if uses_conda and found.conda else _without_toolkit_pins(found.pip)
            if cuda > OLDEST_CUDA_MAJOR and not self._request.cuda and not self._inventory.environment_cuda:
                return Adviser(self._inventory, self._request._replace(cuda=cuda - 1))._install(library, version, like)
            return f'plait compat "{library.wheel}{allowed}" --cuda {cuda}  # no release that plait knows fits'
        if uses_conda:
            return f'conda install -c conda-forge "{library.conda}{allowed}" "cuda-version={cuda}.*"'
        wheels = [f'"{library.wheel_for(cuda)}{allowed}"' if allowed else library.wheel_for(cuda)]
        if upgrade and "nvJitLink" in library.uses and cuda >= OLDEST_CUDA_MAJOR:  # it must keep up
            wheels.append(libraries()["nvJitLink"].wheel_for(cuda))
        return f"pip install {'--upgrade ' if upgrade else ''}{' '.join(wheels)}"


def _requirements(wanted: str, library: Library, user: Copy | None) -> Iterator[list[str]]:
    """Gives lists of requirements to try, from the smallest change to the largest."""
    if not user or user.library.wheel == library.wheel or user.library.name not in COMPONENTS:
        yield [wanted]
        return
    if user.version:
        yield [wanted, f"{user.library.name}=={user.version}"]
    yield [wanted, user.library.name]


def _without_toolkit_pins(line: str) -> str:
    """Unpins the toolkit's wheels: any cuBLAS of the major will do, and pinning one would displace PyTorch's."""
    return " ".join(word.partition("==")[0] if word.startswith("nvidia-") else word for word in line.split())

"""The command that mends a rejected copy, and the error that lists them all."""

from packaging.specifiers import SpecifierSet

from plait.toolchain import _host as host
from plait.toolchain._catalogue import CUDA_MAJORS, Library
from plait.toolchain._compat.facts import COMPONENTS
from plait.toolchain._compat.resolution import resolve
from plait.toolchain._search import places
from plait.toolchain._search.checks import Cause, Rejection
from plait.toolchain._search.choice import Request, Verdict
from plait.toolchain._search.copies import Copy
from plait.toolchain._search.inventory import Inventory
from plait.toolchain._search.packages import twins_of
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
        lines = [f"{wanted} was not found in {searched(library)}."]
    lines += (f"The loader says: {message}" for message in loader_said)
    return "\n".join([*lines, f"Try: {mend(library, request, verdicts, inventory)}"])


def searched(library: Library) -> str:
    own = [] if library.kind == "driver" else ["wheels on sys.path", "conda", *library.roots, *places.TOOLKIT_VARIABLES]
    return f"{', '.join([library.override_variable, *own, places.loader_variable()])} or the system's folders"


def mend(library: Library, request: Request, verdicts: list[Verdict], inventory: Inventory) -> str:
    """What to do about a library none of whose copies is usable."""
    if library.kind == "driver":
        return "install NVIDIA's driver from https://www.nvidia.com/drivers"
    expected = [request.cuda, *inventory.majors_in_process, *inventory.frameworks.values()]
    request = request._replace(cuda=next(filter(None, expected), None))
    rejections = (each.rejection for each in verdicts if each.rejection and each.rejection.cause is not Cause.SHADOWED)
    if not (rejection := next(rejections, None)):
        cuda = request.cuda or min(inventory.driver_cuda or CUDA_MAJORS[-1], CUDA_MAJORS[-1])
        return _install(library, request._replace(cuda=cuda))
    return fix(rejection, request if rejection.culprit.library is library else request._replace(version=None))


def fix(rejection: Rejection, request: Request) -> str:
    copy, cause = rejection.culprit, rejection.cause
    request = request._replace(cuda=request.cuda or copy.cuda_major or CUDA_MAJORS[-1])
    if rejection.needed and rejection.needed.kind == "driver":
        return "install NVIDIA's driver, which this release links to"
    if rejection.needed and request.cuda == (copy.cuda_major or request.cuda):
        return _install(rejection.needed, request._replace(version=None), copy, upgrade=cause is Cause.MISMATCHED)
    if copy.source == places.OVERRIDE:
        return unset(copy.library.override_variable)
    if copy.is_loaded:
        return f"load {copy.library.name} through plait before importing what loaded {copy.path}, or replace that copy"
    if cause is Cause.SYSTEM:
        return "install or upgrade the system library that is named above, or reinstall this copy"
    return _replace(copy, request, is_damaged=cause is Cause.DAMAGED)


def unset(variable: str) -> str:
    return f"set {variable}=" if host.SYSTEM == "win32" else f"unset {variable}"


def _replace(copy: Copy, request: Request, *, is_damaged: bool) -> str:
    library, package = copy.library, copy.package
    if is_damaged and copy.source in (places.WHEEL, places.CONDA):
        if copy.source == places.CONDA:
            return f"conda install -c conda-forge --force-reinstall {library.conda}"
        return f"pip install --force-reinstall --no-deps {library.wheel_for(request.cuda or CUDA_MAJORS[-1])}"
    command = _install(library, request, copy)
    # Wheels for two majors share their files, so all must go first: pip would take one that is left for whole.
    is_shared = package and package.installer == "pip" and library.kind == "separate"
    twins = [each.name for each in twins_of(package)] if package and is_shared else []
    return f"pip uninstall -y {' '.join(twins)} && {command}" if any(name not in command for name in twins) else command


def _install(library: Library, request: Request, like: Copy | None = None, *, upgrade: bool = False) -> str:
    """Installs a release that exists and fits, with the installer that `like` came from."""
    cuda, component = request.cuda or CUDA_MAJORS[-1], library.wheel.removeprefix("nvidia-")
    uses_conda = bool(like and like.source == places.CONDA and library.conda)
    if library.kind == "separate" and component in COMPONENTS:
        for requirements, major in _attempts(component, request.version, cuda, like):
            found = resolve(requirements, cuda=major, sm=request.architecture)
            if line := (found.conda if uses_conda else found.pip):
                return line if uses_conda else _without_toolkit_pins(line)
    if uses_conda:
        return f'conda install -c conda-forge {library.conda} "cuda-version={cuda}.*"'
    if cuda > 12 and not resolve(cuda=cuda, sm=request.architecture).ok:
        cuda = 12
    allowed = shown(request.version) if request.version else ""
    wheel = f'"{library.wheel_for(cuda)}{allowed}"' if allowed else library.wheel_for(cuda)
    return f"pip install {'--upgrade ' if upgrade else ''}{wheel}"


def _attempts(
    component: str, version: SpecifierSet | None, cuda: int, user: Copy | None
) -> list[tuple[list[str], int | None]]:
    """From the smallest change to the largest."""
    wanted = [f"{component}{version or ''}"]
    if user and user.library.wheel != component and user.library.name in COMPONENTS:
        as_it_is = [([*wanted, f"{user.library.name}=={user.version}"], cuda)] if user.version else []
        wanted = [*wanted, user.library.name]
        return [*as_it_is, (wanted, cuda), (wanted, None)]
    return [(wanted, cuda), (wanted, None), ([component], None)]


def _without_toolkit_pins(line: str) -> str:
    """Any cuBLAS of the major will do, and pinning one would displace PyTorch's."""
    return " ".join(word.partition("==")[0] if word.startswith("nvidia-") else word for word in line.split())

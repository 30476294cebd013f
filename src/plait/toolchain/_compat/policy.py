"""What plait itself supports. Three floors and cuDSS's range are set here; the release data gives the rest."""

from functools import cache

from packaging.specifiers import SpecifierSet

from plait.toolchain._compat.facts import facts_about
from plait.toolchain._compat.resolution import Resolution, resolve
from plait.toolchain._versions import capability

OLDEST_ARCHITECTURE = 70
OLDEST_CUDA = "12.2"
_OLDEST_CUTENSOR = "2"
_CUDSS = ">=1,<2"  # what nvmath-python 1.1 takes
_ON_CUTENSOR = ("cutensor", "cutensornet", "cuquantum")


def supported(component: str, cuda: int, architecture: int | None) -> Resolution:
    floors = [f"cuda>={OLDEST_CUDA}", *([f"cutensor>={_OLDEST_CUTENSOR}"] if component in _ON_CUTENSOR else [])]
    return resolve([component, *floors], cuda=cuda, sm=architecture)


@cache
def versions_for(library: str, cuda: int, architecture: int | None) -> SpecifierSet | None:
    """Gives the versions of a library that a back end accepts, or None where the data sets no limit."""
    if library in ("cublas", "cusolver"):
        return None
    if library == "cudss":
        return SpecifierSet(_CUDSS)
    component = {"nvrtc": "cuda", "cutensorMg": "cutensor"}.get(library, library)  # NVRTC has its toolkit's number
    found = supported(component, cuda, architecture)
    if not found.ok and architecture:  # then each copy is rejected for the GPU, which says more than a range
        return versions_for(library, cuda, None)
    return found.allowed[component] if component in found.best else None


def first_driver(cuda: int) -> str | None:
    floors = (fact for fact in facts_about("cuda", "driver") if fact.first == str(cuda))
    return next((fact.range.removeprefix(">=") for fact in floors), None)


def refusal_of_cuda(cuda: int) -> str | None:
    if cuda >= 12:
        return None
    return (
        f"CUDA {cuda} is refused: the CuPy and nvmath-python that plait is built on need CUDA 12, and "
        f"cuTENSOR dropped CUDA 11 in 2.3. The baseline is CUDA {OLDEST_CUDA}, which runs on driver {first_driver(12)} "
        "or later."
    )


def refusal_of_driver(cuda: int, driver_cuda: int) -> str | None:
    """Says why a driver is too old. `driver_cuda`, its reported major, counts cuda-compat, as its release cannot."""
    if driver_cuda >= cuda:
        return None
    needed = f"driver {first} or later" if (first := first_driver(cuda)) else "a newer driver"
    return f"the driver is too old: it goes up to CUDA {driver_cuda}, and CUDA {cuda} needs {needed}."


def refusal_of_gpu(cuda: int | None, architecture: int) -> str | None:
    if architecture < OLDEST_ARCHITECTURE:
        return f"plait needs Volta (SM 7.0) or newer, and this GPU is SM {capability(architecture)}."
    if cuda is None or refusal_of_cuda(cuda) or (found := supported("cuda", cuda, architecture)).ok:
        return None
    return f"CUDA {cuda} does not serve SM {capability(architecture)}: {found.reasons[-1]}."


def cuda_for(driver_cuda: int, architectures: list[int]) -> int | None:
    """Gives the newest CUDA major that the driver and all these GPUs can use."""
    majors = (cuda for cuda in (13, 12) if cuda <= driver_cuda)
    return next((cuda for cuda in majors if not any(refusal_of_gpu(cuda, each) for each in architectures)), None)

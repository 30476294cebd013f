"""The back ends' part of `plait doctor`. A mismatched library can give zeros with no error, so each is run."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

from plait.toolchain._advice import install_plait, new_environment
from plait.toolchain._compat import policy
from plait.toolchain._doctor.child import ChildError, run_in_child
from plait.toolchain._doctor.diagnosis import Diagnosis
from plait.toolchain._doctor.findings import ERROR, INFO, OK, WARNING, Finding

_ON_GPU = ["cupy", "cuda.bindings"]
# Each back end's Python packages and NVIDIA's libraries. Asking the back ends would import what may be broken.
BACKENDS = {
    "scipy": (["numpy", "scipy"], []),
    "threads": (["numba"], []),
    "native": (_ON_GPU, ["nvrtc"]),
    "cusparse": ([*_ON_GPU, "nvmath"], ["nvrtc", "cusparse"]),
    "numpy": (["numpy", "opt_einsum", "cotengra", "cotengrust"], []),
    "cublas": ([*_ON_GPU, "nvmath"], ["nvrtc", "cublas"]),
    "cutensor": ([*_ON_GPU, "nvmath"], ["nvrtc", "cutensor"]),
    "cutensormg": (_ON_GPU, ["nvrtc", "cutensor", "cutensorMg"]),
    "cutensornet": (_ON_GPU, ["nvrtc", "cutensornet"]),
    "cusolver": ([*_ON_GPU, "nvmath"], ["nvrtc", "cublas", "cusolver"]),
    "cudss": ([*_ON_GPU, "nvmath"], ["nvrtc", "cudss"]),
}
_SPARSE = ("scipy", "threads", "native", "cusparse")
_OPTIONAL = {
    "threads": "products on the CPU use one core without it",
    **dict.fromkeys(["cutensor", "cutensormg", "cutensornet"], "einsum runs without it"),
    "cudss": "without it, direct solves are on the CPU",
}
_NEWER_NUMBA = "pip install --upgrade numba"
_MATRIX, _VECTOR, _PRODUCT = [[1.0, 0, 2], [0, 3, 0], [4, 0, 5]], [1.0, 2, 3], [7.0, 6, 19]


def backend_findings(diagnosis: Diagnosis, trial: bool) -> Iterator[Finding]:
    driver = diagnosis.driver
    # One GPU of each architecture stands for the others.
    first_of = {gpu.architecture: index for index, gpu in reversed(list(enumerate(driver.gpus)))}
    gpus = sorted(index for sm, index in first_of.items() if not policy.refusal_of_gpu(diagnosis.cuda, sm))
    cuda = max(diagnosis.cuda or policy.cuda_for(driver.cuda // 1000, driver.architectures) or 0, 12)
    loaded = {finding.component for finding in diagnosis.findings if finding.severity == OK}

    def examine(backend: str) -> Finding:
        (modules, libraries), name = BACKENDS[backend], f"{backend} back end"
        missing = [module for module in modules if not _is_installed(module)]
        missing += (library for library in libraries if library not in loaded)
        if libraries and not gpus:
            return Finding(INFO, name, "not usable: there is no GPU that it can run on")
        if missing and backend in _OPTIONAL:
            return Finding(INFO, name, f"not usable: it needs {', '.join(missing)}; {_OPTIONAL[backend]}")
        if missing:
            fix = install_plait(cuda) if libraries else f"pip install {' '.join(missing)}"
            return Finding(WARNING if libraries else ERROR, name, f"not usable: it needs {', '.join(missing)}", fix)
        if not (trial and gpus):
            return Finding(OK, name, "all that it needs is there; it was not run")
        devices = [f"cuda:{index}" for index in gpus] if libraries else ["cpu"]
        if fault := next(filter(None, (_fault(backend, device) for device in devices)), None):
            if too_old := re.search(r"cuTensorNet \S+ lacks .*", fault):  # the support matrix allows such a one
                return Finding(INFO, name, f"not usable: {too_old[0]}")
            if backend == "threads" and "NUMBA_DISABLE_JIT" in fault:
                return Finding(INFO, name, "not usable: NUMBA_DISABLE_JIT is set")
            return Finding(ERROR, name, fault, _NEWER_NUMBA if backend == "threads" else new_environment(cuda))
        return Finding(OK, name, f"a product on {' and '.join(devices)} gave the right value")

    with ThreadPoolExecutor() as pool:
        yield from pool.map(examine, BACKENDS)


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # of its parent
        return False


def _fault(backend: str, device: str) -> str | None:
    try:
        answer = run_in_child(_multiply, backend, device, seconds=120)
    except ChildError as error:
        return f"a product on {device} {error}"
    if isinstance(answer, str):
        return f"a product on {device} failed: {answer}"
    return (
        None if answer == _PRODUCT else f"a product on {device} gave {answer} with no error, where {_PRODUCT} is right"
    )


def _multiply(backend: str, device: str) -> list[float] | str:
    import plait

    try:
        if backend == "cudss":
            solution = plait.linalg.factorize(plait.matrix(_MATRIX, device=device)) @ _PRODUCT
            return (_MATRIX @ solution).round(9).tolist()
        if backend == "cusolver":
            return _through_svd(device)
        if backend in _SPARSE:
            return plait.multiply(plait.matrix(_MATRIX, device=device), _VECTOR, backend=backend).tolist()
        return plait.einsum("ij,j->i", _MATRIX, _VECTOR, backend=backend, device=device).tolist()
    except plait.PlaitError as error:
        return str(error)


def _through_svd(device: str) -> list[float]:
    import numpy as np

    import plait

    # With enough copies of the matrix that the library, and not plait's own kernel, decomposes it.
    tensor = plait.BlockTensor.from_blocks({(0, 0): np.kron(np.eye(50), np.array(_MATRIX))}, device)
    left, _, right, _ = plait.svd("ij->ik,kj", tensor, absorb="both")
    assembled = left.to("cpu").blocks[0, 0] @ right.to("cpu").blocks[0, 0]
    return (assembled[:3, :3] @ _VECTOR).round(9).tolist()

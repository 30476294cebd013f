import gc
import os
import signal
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from plait._backends.cusparse.library import open_library as open_cusparse
from plait._backends.cusparse.rules import Fault
from plait._core.choice import choose
from plait._problems.dense_results import SolveProblem
from plait._runtime.devices import open_gpu, why_no_gpu
from tests.emulator import IS_EMULATED, EmulatedGpu, kernels, not_emulated
from tests.helpers import Target
from tests.tensor.helpers import Contractor

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU

settings.register_profile(
    "plait", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("plait")
gc.set_threshold(20_000)
_frozen_modules = 0


def pytest_configure():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    if IS_EMULATED:
        if kernels.WHY_NOT:
            pytest.exit(kernels.WHY_NOT, returncode=0)
        from tests.emulator.installation import install

        install()
    if os.environ.get("PLAIT_TEST_WITHOUT_POOL") and not why_no_gpu():  # for tools/sanitize.sh
        import cupy

        from plait._runtime.cuda import graphs

        cupy.cuda.set_allocator(None)
        graphs.has_while_nodes = lambda: False  # under compute-sanitizer 2025.3 such a node can fault, with no report


def freeze_what_was_imported():
    """Or each full collection would walk through PyTorch, JAX, Numba and ten thousand tests."""
    global _frozen_modules
    if len(sys.modules) > _frozen_modules + 100:
        _frozen_modules = len(sys.modules)
        gc.collect()
        gc.freeze()


def pytest_runtest_setup(item):
    freeze_what_was_imported()
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        if os.environ.get("PLAIT_REQUIRE_GPU") == "1":
            pytest.fail(f"PLAIT_REQUIRE_GPU=1, but {reason}", pytrace=False)
        pytest.skip("no GPU")


@pytest.fixture(autouse=IS_EMULATED)
def emulator():
    """The emulated GPU, with no work under way. The test fails if it leaves a fault."""
    if not IS_EMULATED:
        pytest.skip("it needs PLAIT_EMULATE_GPU=1")
    from tests.emulator.device import DEVICE

    DEVICE.synchronize_all()
    DEVICE.faults.clear()
    yield DEVICE
    assert not DEVICE.faults, "\n".join(dict.fromkeys(DEVICE.faults))


def on_gpu(backend):
    return pytest.param(backend, marks=[pytest.mark.gpu, *[not_emulated] * (backend not in ("native", "auto"))])


needs_numba = pytest.mark.skipif(not find_spec("numba"), reason="no Numba")


def target_for(name, monkeypatch):
    """The test is skipped once it asks that back end, by name, for a problem that its table lacks."""

    def choose_or_skip(problem, backends, asked, **options):
        if asked == name != "auto" and type(problem) not in backends[name].table:
            pytest.skip(f"{name} has no {problem.name}")
        if asked == "threads" and getattr(problem, "is_extreme", False):
            pytest.skip("threads has no maximum or minimum")
        is_cusparse_solve = asked == "cusparse" and type(problem) is SolveProblem
        if is_cusparse_solve and Fault.SOLVES.afflicts(open_cusparse(problem.gpu.architecture).version):
            pytest.skip("this cuSPARSE is too old for solves")
        return choose(problem, backends, asked, **options)

    monkeypatch.setattr("plait._execution.choice.choose", choose_or_skip)
    return Target(name)


@pytest.fixture(params=["scipy", pytest.param("threads", marks=needs_numba), on_gpu("native"), on_gpu("cusparse")])
def target(request, monkeypatch):
    """Every back end."""
    return target_for(request.param, monkeypatch)


@pytest.fixture(params=[on_gpu("native"), on_gpu("cusparse")])
def gpu_target(request, monkeypatch):
    return target_for(request.param, monkeypatch)


@pytest.fixture(params=["scipy", on_gpu("native")], ids=["cpu", "cuda"])
def place(request):
    """Every device, for what does not depend on the back end."""
    return Target(request.param)


def skip_without(library):
    """An optional library of NVIDIA's that did not open is a string, which says why."""
    if isinstance(library, str):
        (pytest.fail if os.environ.get("PLAIT_REQUIRE_WHEELS") else pytest.skip)(library)


def contractor_for(backend):
    if backend in ("cutensor", "cutensornet"):
        from plait._backends.cutensor.library import open_library as open_cutensor
        from plait._backends.cutensornet.library import open_library as open_cutensornet

        gpu = open_gpu()
        library = open_cutensor(gpu) if backend == "cutensor" else open_cutensornet(gpu.architecture)
        skip_without(library)
    return Contractor(backend)


GPU_CONTRACTORS = [*map(on_gpu, ["auto", "native", "cublas", "cutensor", "cutensornet"])]


@pytest.fixture(params=["numpy", *GPU_CONTRACTORS])
def contractor(request):
    """Every back end of einsum."""
    return contractor_for(request.param)


@pytest.fixture(params=GPU_CONTRACTORS)
def gpu_contractor(request):
    return contractor_for(request.param)


@pytest.fixture(params=["numpy", on_gpu("auto")], ids=["cpu", "cuda"])
def anywhere(request):
    """Every device, with the back ends that it would choose."""
    return Contractor(request.param)


@pytest.fixture(scope="session")
def emulated_gpu():
    if kernels.WHY_NOT:
        pytest.skip(kernels.WHY_NOT)
    return EmulatedGpu()


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def workloads():
    if not os.environ.get("PLAIT_WORKLOADS"):
        pytest.skip("PLAIT_WORKLOADS is not set")
    return Path(os.environ["PLAIT_WORKLOADS"])

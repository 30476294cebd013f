import pytest

from tests.emulator import not_emulated
from tests.helpers import Target

collect_ignore_glob = []
try:
    import jax
except ImportError:
    collect_ignore_glob.append("test_*.py")


@pytest.fixture(params=["scipy", pytest.param("native", marks=[pytest.mark.gpu, not_emulated])], ids=["cpu", "cuda"])
def place(request):
    """Every device, as JAX's default one too, with 64-bit types."""
    target = Target(request.param)
    if target.device != "cpu" and jax.default_backend() != "gpu":
        pytest.skip("this JAX is for the CPU")
    with jax.default_device(jax.devices("cpu" if target.device == "cpu" else "gpu")[0]), jax.enable_x64(True):
        yield target


@pytest.fixture
def in_32_bits(place):
    with jax.enable_x64(False):
        yield

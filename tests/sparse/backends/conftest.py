import pytest

from plait._runtime.devices import open_gpu
from tests.sparse.backends.rigs import Rig


@pytest.fixture
def rig(request):
    machine, label = request.param
    return Rig(request.getfixturevalue("emulated_gpu") if machine == "emulated" else open_gpu(0), label)

import pytest

from plait._backends.threads import pool
from plait._runtime.devices import open_gpu
from tests.sparse.backends.rigs import Rig


@pytest.fixture
def rig(request):
    machine, label = request.param
    return Rig(request.getfixturevalue("emulated_gpu") if machine == "emulated" else open_gpu(0), label)


@pytest.fixture
def cores(monkeypatch):
    """Sets the number of threads, whatever the machine has and however small the work."""
    monkeypatch.setattr(pool, "_WORK_A_THREAD", 1)

    def use(count):
        monkeypatch.setattr(pool, "thread_count", lambda: count)

    use(5)
    return use

import os
import platform

import pytest

if platform.machine() == "x86_64":  # or Inductor spends 15 s on finding that the compiler knows AVX
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")


@pytest.fixture
def torch(place):
    torch = pytest.importorskip("torch")
    if place.device != "cpu" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


@pytest.fixture
def compiled(torch):
    """Inductor takes seconds for each graph, and sees plait's operators as AOTAutograd does."""
    torch.compiler.reset()
    return lambda function, **options: torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **options})

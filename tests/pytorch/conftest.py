import pytest


@pytest.fixture
def torch(place):
    torch = pytest.importorskip("torch")
    if place.device != "cpu" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch

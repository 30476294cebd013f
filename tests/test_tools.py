import pytest

from tools.gpu_extra import extra_for


@pytest.mark.parametrize(
    ("driver_cuda", "architectures", "extra"),
    [
        (13, [90], "cu13"),
        (14, [75], "cu13"),
        (12, [90], "cu12"),
        (13, [70, 90], "cu12"),
        (11, [80], ""),
        (13, [61], ""),
    ],
)
def test_the_extra_fits_the_driver_and_the_oldest_gpu(driver_cuda, architectures, extra):
    assert extra_for(driver_cuda, architectures) == extra

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tools.check_python import OLDEST
from tools.gpu_extra import extra_for

ROOT = Path(__file__).parents[1]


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


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_stops_on_an_old_python_before_it_makes_an_environment(tmp_path):
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"] == ">={}.{}".format(
        *OLDEST
    )
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 10, 13)")
    command = ["make", f"{tmp_path}/venv/bin/pip", f"PYTHON={sys.executable}", f"VENV={tmp_path}/venv", "EXTRA="]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True)
    assert done.returncode and b"plait needs Python 3.11 or later" in done.stderr
    assert not (tmp_path / "venv").exists()

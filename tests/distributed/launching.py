import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# Open MPI 4 and 5 must be told to run as root, and with more ranks than cores.
_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "MPIEXEC_TIMEOUT": "600",
    # A rank that is bound to a core cannot leave it to another process of the tests.
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",  # or it sleeps between the signals that end a failed job
}


def require_launcher():
    launcher = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    if not launcher or not importlib.util.find_spec("mpi4py"):
        (pytest.fail if os.environ.get("PLAIT_REQUIRE_MPI") else pytest.skip)("needs mpiexec and mpi4py")
    return launcher


def on_ranks(count, *arguments):
    """Runs Python there."""
    command = [require_launcher(), "-n", str(count), sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=_SETTINGS | os.environ, capture_output=True, text=True)


def printed_on_ranks(count, *arguments):
    finished = on_ranks(count, *arguments)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout

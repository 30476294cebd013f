"""How plait.distributed scales over CPU ranks of one core each: on stencil27, and on sliced tensor networks.

It starts itself under mpiexec for each number of ranks. The operands go through a temporary folder, from which a rank
reads only its own rows.

Targets: 8 ranks at least 4 times as fast as one on stencil27 and 6 times on each network, and a rank's memory falling
as ranks grow. That memory is the largest rank's growth in resident size, and its peak includes the rows that it gave.

The memory limit gives one rank 10 to 20 slices. In str_nw_mera_closed_120 the indices that are cheap to slice have
only 3 to 9 elements, so eight slices repeat some work. plait's cost model allows a speed-up of 6.4 there, and timing
other cuts into at most eight slices found no better one.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import scipy.sparse
from contractions import cases
from tables import ceiling, print_table, verdict

import plait
from plait import distributed
from plait._bench.matrices import stencil27
from plait._core.options import DEFAULTS
from plait._core.timing import batch_seconds
from plait._einsum.order.choice import ONE_CALL
from plait._einsum.parse.keywords import Keywords
from plait._einsum.parse.signature import describe_all
from plait._runtime.devices import open_gpu, why_no_gpu
from plait._runtime.places import Place
from plait.distributed._einsum.cut import cut_for

NETWORKS = ("str_nw_mera_closed_120", "hotrg-step", "dmrg-two-site-chi1024")
MEMORY_LIMIT = 64 << 20  # of a rank's intermediates, well below what each of these networks needs whole
WIDTH = 8
PRODUCTS = ("A @ x", "A.T @ x", "A @ X")
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"), "1")


def median_seconds(call: Callable[[], object], calls: int, wait: Callable[[], object] = int) -> float:
    """Of five batches, or of three single calls, after the one that checked the result."""
    batches = []
    for _ in range(5 if calls > 1 else 3):
        wait()
        batches.append(batch_seconds(call, wait, calls))
    return statistics.median(batches)


def store_matrix(folder: Path, size: float) -> float:
    """Gives SciPy's seconds for a product."""
    whole = stencil27(np if why_no_gpu() else open_gpu().xp, size).to_scipy()
    x, wide = np.random.default_rng(0).random(whole.shape[0]), np.random.default_rng(1).random((whole.shape[0], WIDTH))
    arrays = {"indptr": whole.indptr, "indices": whole.indices, "data": whole.data, "x": x, "X": wide}
    for name, array in (arrays | {"A @ x": whole @ x, "A.T @ x": whole.T @ x, "A @ X": whole @ wide}).items():
        np.save(folder / name, array)
    return median_seconds(lambda: whole @ x, 2)


def store_networks(folder: Path) -> None:
    """Each with one order for every number of ranks, and opt_einsum's result."""
    listed = {}
    for case in cases(NETWORKS, Place()):
        request = Keywords(memory_limit=MEMORY_LIMIT).request(
            case.subscripts, describe_all(case.operands), None, DEFAULTS
        )
        listed[case.name] = case.subscripts, cut_for(request, request.limit(False), ONE_CALL, 1).path
        np.savez(folder / f"{case.name}.npz", *case.operands, case.expected)
    (folder / "networks.json").write_text(json.dumps(listed))


def time_matrix(folder: Path, comm: Any) -> dict[str, Any]:
    def part(name: str, span: slice) -> Any:
        return np.array(np.load(folder / f"{name}.npy", mmap_mode="r")[span])

    height, process = len(np.load(folder / "x.npy", mmap_mode="r")), psutil.Process()
    distributed.matrix(np.ones((1, 1)))  # so that imports do not count as the matrix's memory
    own, before = distributed.share(height), process.memory_info().rss
    indptr = part("indptr", slice(own.start, own.stop + 1))
    entries = slice(indptr[0], indptr[-1])
    arrays = part("data", entries), part("indices", entries), indptr - indptr[0]
    a = distributed.matrix(scipy.sparse.csr_array(arrays, shape=(own.stop - own.start, height)))
    del arrays
    found = {"held": process.memory_info().rss - before, "peak": _peak_bytes() - before}
    found = {name: max(comm.allgather(nbytes)) for name, nbytes in found.items()}
    for name, view, calls in ("A @ x", a, 2), ("A.T @ x", a.T, 2), ("A @ X", a, 1):
        x, expected = part(name[-1], own), part(name, own)
        with plait.plan(distributed.multiply, view, x) as plan:
            np.testing.assert_allclose(y := plan(x), expected, rtol=1e-12)
            found[name] = median_seconds(lambda: plan(x, out=y), calls * comm.size, comm.Barrier)  # noqa: B023
            found["back end"] = plan.backend
    return found


def _peak_bytes() -> int:
    """Linux's high-water mark. That of getrusage would include the launcher's."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def time_networks(folder: Path, comm: Any) -> dict[str, float]:
    found = {}
    for name, (subscripts, path) in json.loads((folder / "networks.json").read_text()).items():
        *operands, expected = np.load(folder / f"{name}.npz").values()
        options = {"optimize": path, "memory_limit": MEMORY_LIMIT, "constants": range(len(operands))}
        with plait.plan(distributed.einsum, subscripts, *operands, **options) as plan:
            np.testing.assert_allclose(plan(), expected, rtol=1e-10)
            found[name] = median_seconds(plan, 1, comm.Barrier)
    return found


def time_controls(comm: Any) -> dict[str, float]:
    """What the machine allows: work of which each rank does its share with no message. Cores may be shared."""
    square, long = np.ones((400, 400)), np.ones((2, 1 << 24))
    return {
        "control: dense products": median_seconds(lambda: square @ square, 20, comm.Barrier) / comm.size,
        "control: reading memory": median_seconds(lambda: long[0] @ long[1], 4, comm.Barrier) / comm.size,
    }


def on_a_rank(folder: Path) -> None:
    from mpi4py.MPI import COMM_WORLD

    found = time_matrix(folder, COMM_WORLD) | time_controls(COMM_WORLD) | time_networks(folder, COMM_WORLD)
    if COMM_WORLD.rank == 0:
        (folder / "found.json").write_text(json.dumps(found))


def report(found: dict[int, dict[str, Any]], scipy_seconds: float) -> bool:
    one, networks = found[1], [name for name in found[1] if name.startswith(NETWORKS)]
    rows = [
        [name, *(f"{each[name] * 1e3:.1f} ms ({one[name] / each[name]:.1f})" for each in found.values())]
        for name in (*PRODUCTS, *networks, *(name for name in one if name.startswith("control")))
    ]
    rows += [[f"MiB a rank, {name}", *(f"{each[name] >> 20}" for each in found.values())] for name in ("held", "peak")]
    print_table(["Ranks", *map(str, found)], [*rows, ["back end", *(each["back end"] for each in found.values())]])
    print(f"SciPy's A @ x in one process: {scipy_seconds * 1e3:.1f} ms")
    targets = dict.fromkeys(PRODUCTS, 4) | dict.fromkeys(networks, 6) if 8 in found else {}
    met = [verdict(f"{name}, 8 ranks over one", one[name] / found[8][name], least) for name, least in targets.items()]
    for fewer, more in pairwise(sorted(found)):
        before, after = (found[ranks]["held"] >> 20 for ranks in (fewer, more))
        met.append(ceiling(f"MiB held a rank, falling from {fewer} to {more} ranks", after, before - 1))
    return all(met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=float, default=1.0, help="a factor on stencil27's rows")
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 8], help="beside one")
    parser.add_argument("--on-a-rank", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.on_a_rank:
        return on_a_rank(arguments.on_a_rank)
    found = {}
    with tempfile.TemporaryDirectory() as name:
        store_networks(folder := Path(name))
        scipy_seconds = store_matrix(folder, arguments.size)
        for ranks in (1, *arguments.ranks):
            command = ["mpiexec", "-n", str(ranks), sys.executable, "-m", "mpi4py", __file__, "--on-a-rank", name]
            subprocess.run(command, env=os.environ | ONE_THREAD, check=True)
            found[ranks] = json.loads((folder / "found.json").read_text())
            print(ranks, "ranks:", found[ranks], file=sys.stderr, flush=True)
    sys.exit(not report(found, scipy_seconds))


if __name__ == "__main__":
    main()

"""SpMV, SpMM and SDDMM on large matrices against bare cuSPARSE, and what plans cost.

It writes JSON after each case; sparse_large_report.py makes the tables, the verdicts and the chart. A process has one
cuSPARSE, which PLAIT_CUSPARSE_PATH can choose. At size 1, 128 columns need a GPU of 80 GB, and the vectors 12 GB.
The real matrices are the .npz files in $PLAIT_WORKLOADS/real. The exit status is 1 after a failure or a wrong result.

Dense operands are row-major, but for SDDMM's V. resident.py checks the results. "Transposed" is the same product
through `.T` of a matrix that is stored transposed. cuSPARSE's SELL is left out where its padding would multiply the
entries, as on circuit and social. "Shifted" values are the old ones moved along by a few entries, and their time
includes the moving, which takes under one product. large_targets.py holds the targets.
large_spmm.py runs SpMM alone, in less time.
"""

import argparse
import gc
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from functools import cache, partial
from pathlib import Path

from costs import plan_costs
from large_records import (
    ALL_SPMM,
    REAL,
    SDDMM,
    SPMV64,
    TENTH_OF,
    TRANSPOSED,
    TUNED,
    UNPLANNED,
    UNTUNED,
    Record,
    Run,
    Work,
)
from resident import ResidentProduct, ResidentSampledProduct, csr_bytes, repeated
from sliced_ell import BARE_SELL

import plait
from plait._backends.cusparse.library import open_library
from plait._bench.contenders import GPU_BASELINES, Contender, planned_with
from plait._bench.matrices import SUITE
from plait._bench.measure import Pace, measure
from plait._bench.peers import Prepared
from plait._bench.workload import Workload
from plait._errors import DeviceError
from plait._runtime.devices import CPU, resolve_device
from plait._runtime.places import Place

PARTS = ("spmv64", "spmv32", "spmm", "widths", "types", "sddmm", "real", "costs")
BRISK = Pace(0.006, 0.01, rounds=3)  # for calls that the GPU limits, which vary little
BRIEF = Pace(0.001, 0.002, rounds=3)
Maker = Callable[[float], plait.SparseMatrix]  # of a size


def through_transposed_view(case: Workload, cleanup: ExitStack) -> Prepared:
    stored, y = plait.matrix(case.matrix.T), case.poisoned_result()
    plan = cleanup.enter_context(plait.plan(plait.multiply, stored.T, case.operands[1]))
    return lambda: plan(case.operands[1], out=y), ""


def first_call_kernel(case: Workload, cleanup: ExitStack) -> Prepared:
    y = case.poisoned_result()  # deterministic=True keeps the loop from ever building a plan
    return lambda: plait.multiply(case.matrix, case.operands[1], out=y, deterministic=True), ""


PLANS = [planned_with(TUNED), planned_with(UNTUNED, tune=False)]
BESIDE_SPMV64 = [
    Contender(TRANSPOSED, through_transposed_view, is_plait=True),
    Contender(UNPLANNED, first_call_kernel, is_plait=True),
    BARE_SELL,
]


def fill_in(record: Record, source: plait.SparseMatrix, options: argparse.Namespace) -> None:
    work, source = record.work, plait.matrix(source, dtype=record.work.dtype, copy=False)
    if source.dtype.kind == "c":
        source.set_values(source.values * (0.8 + 0.6j))
    case = (ResidentSampledProduct if work in SDDMM else ResidentProduct)(record.matrix, source, work.columns)
    contenders = PLANS + GPU_BASELINES[case.operation] * (work.scale == 1) + BESIDE_SPMV64 * (work == SPMV64)
    results = measure(
        case, [each for each in contenders if each.name not in options.without], options.pace, rehearse=False
    )
    record.matrix_bytes, record.results = csr_bytes(source), {result.contender: result for result in results}
    if "costs" in options.parts and work in (*TENTH_OF, *TENTH_OF.values()):
        for name in (UNTUNED, TUNED):
            if record.seconds(name):
                record.costs[name] = plan_costs(case, tune=name == TUNED)


def chosen_works(options: argparse.Namespace) -> list[Work]:
    """For the generated matrices. Costs are in units of a baseline, so they bring the products that they are of."""
    parts = {*options.parts}
    vectors = [work for work in TENTH_OF if work.part in parts]
    if "costs" in parts:
        vectors = vectors or [*TENTH_OF]
        vectors += [TENTH_OF[work] for work in vectors]
    return vectors + [work for work in ALL_SPMM + SDDMM if work.part in parts and work.columns in options.columns]


def real_files() -> list[Path]:
    folder = os.environ.get("PLAIT_WORKLOADS")
    return sorted(Path(folder, "real").glob("*.npz"), key=lambda file: file.name.lower()) if folder else []


def chosen_matrices(place: Place, options: argparse.Namespace) -> Iterator[tuple[str, Maker, list[Work]]]:
    def tiled(file: Path, size: float) -> plait.SparseMatrix:
        return repeated(place.xp, plait.read_matrix(file, device="cpu"), size)

    offered = [(name, partial(make, place.xp), chosen_works(options)) for name, make in SUITE.items()]
    if "real" in options.parts:
        offered += [(file.stem, partial(tiled, file), [REAL]) for file in real_files()]
    return (each for each in offered if not options.matrices or each[0] in options.matrices)


def free_cached_memory(place: Place) -> None:
    """CuPy's pool cannot join blocks of other sizes, nor lend them to cuSPARSE."""
    if place.gpu and place.gpu.unclaimed_bytes() < place.gpu.total_bytes * 3 / 4:
        gc.collect()
        place.gpu.release_pending(wait=True)
        place.xp.get_default_memory_pool().free_all_blocks()


def measure_all(place: Place, run: Run, options: argparse.Namespace) -> None:
    for name, make, works in chosen_matrices(place, options):
        make_once = cache(make)
        for work in (work for work in works if not run.find(work, name)):
            record, start = Record(work, name), time.perf_counter()
            try:
                free_cached_memory(place)
                fill_in(record, make_once(run.size * work.scale), options)
            except Exception as error:
                traceback.print_exc()
                record.failure = " ".join("".join(traceback.format_exception_only(error)).split())
            record.wall_seconds = time.perf_counter() - start
            run.records.append(record)
            run.save(options.output)
            print(progress_line(record), file=sys.stderr)
            try:
                place.wait()
            except DeviceError as error:
                sys.exit(f"the GPU is lost to this process ({error}); go on with --resume")


def progress_line(record: Record) -> str:
    seconds, speedups = record.seconds(TUNED), [record.speedup(name) for name in (TUNED, UNTUNED)]
    words = [f"{seconds * 1e6:.0f} us by {record.results[TUNED].detail}"] if seconds else []
    words += ["{:.2f}x, untuned {:.2f}x".format(*speedups)] if all(speedups) else []
    words += record.problems + record.absences
    return f"[{record.wall_seconds:.1f} s] {record.matrix}, {record.work.title}: {'; '.join(words)}"


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    widths = sorted({work.columns for work in ALL_SPMM + SDDMM})
    matrices = [*SUITE, *(file.stem for file in real_files())]
    names = [each.name for group in (PLANS, BESIDE_SPMV64, *GPU_BASELINES.values()) for each in group]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="the JSON file")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--matrices", nargs="+", choices=matrices, metavar="NAME", help=", ".join(matrices))
    parser.add_argument("--columns", nargs="+", type=int, choices=widths, default=widths, help="of SpMM and SDDMM")
    parser.add_argument("--without", nargs="+", choices=names, default=[], metavar="CONTENDER", help="leave these out")
    parser.add_argument("--size", type=float, default=1.0, help="1 is about 50 million entries")
    parser.add_argument("--device", default="cuda", help="cuda:N; or cpu, which has no baselines")
    parser.add_argument("--resume", action="store_true", help="keep the file's cases, and measure only the others")
    parser.add_argument("--brief", dest="pace", action="store_const", const=BRIEF, default=BRISK, help="short batches")
    options = parser.parse_args(arguments)
    if not options.size > 0:
        parser.error("--size must be positive")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = parse_options(arguments)
    if "real" in options.parts and not real_files():
        print("real matrices skipped: set PLAIT_WORKLOADS to a folder whose real/ holds .npz files", file=sys.stderr)
    place = Place.on(resolve_device(options.device, CPU))
    run = Run("the CPU", "0", options.size)
    if gpu := place.gpu:
        run = Run(gpu.name, str(open_library(gpu.architecture).version), options.size)
    if options.resume and options.output.exists():
        earlier = Run.load(options.output)
        run.records = earlier.records
        if run != earlier:
            sys.exit(f"{options.output} is of another GPU, cuSPARSE or size, so it cannot be resumed")
    print(f"{run.hardware}, cuSPARSE {run.cusparse}, size {run.size:g}", file=sys.stderr)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    run.save(options.output)
    gc.freeze()  # or each collection walks all that was imported, also within a batch
    with gpu.made_current() if gpu else nullcontext():
        measure_all(place, run, options)
    print(f"{len(run.records)} cases in {sum(each.wall_seconds for each in run.records):.0f} s", file=sys.stderr)
    return int(any(record.problems for record in run.records))


if __name__ == "__main__":
    sys.exit(main())

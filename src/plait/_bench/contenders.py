"""Who is timed: plait's back ends, and the other libraries that are installed."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from plait._backends.for_matrices import HOST_BACKENDS, SPARSE_BACKENDS
from plait._bench import bare_cusparse, peers
from plait._bench.case import Add, Case, Sddmm, Spgemm, Spmm, Spmv, Spsv
from plait._bench.peers import Prepared
from plait._bench.workload import Workload
from plait._core.plan import LocalPlan, plan
from plait._core.prepared import OneKernel
from plait._matrix.matrix import SparseMatrix


@dataclass(frozen=True)
class Contender:
    name: str
    prepare: Callable[[Any, ExitStack], Prepared]  # of a case; what it must free goes on the stack
    is_plait: bool = False
    is_baseline: bool = False  # the fastest of these sets the speed-ups
    plans: bool = False  # whether `prepare` is analysis, and not just a conversion
    enters: Callable[[Workload], bool] = lambda case: True  # if not, it gets no row


def _planned(case: Workload, cleanup: ExitStack, operands: list[Any] | None = None, **options: Any) -> Prepared:
    operands = operands or case.operands
    prepared = cleanup.enter_context(plan(type(case).function, *operands, **options))
    assert isinstance(prepared, LocalPlan) and isinstance(prepared._prepared, OneKernel)
    chosen = f"{prepared.backend} {prepared._prepared.chosen.choice.name}"
    dense = [each for each in operands if not isinstance(each, SparseMatrix)]
    if case.has_sparse_result:
        out = prepared(*dense)
        out.set_values(out.values * np.nan)
    else:
        out = case.poisoned_result(np if operands[0].device == "cpu" else None)
    return partial(prepared, *dense, out=out), chosen


def _planned_on_host(case: Case, cleanup: ExitStack, backend: str) -> Prepared:
    return _planned(case, cleanup, case.for_plait("cpu"), backend=backend)[0], "on the CPU"


def planned_with(name: str, **options: Any) -> Contender:
    return Contender(name, partial(_planned, **options), is_plait=True, plans=True)


def _is_on_gpu(case: Workload) -> bool:
    return bool(case.place.gpu)


def _bare(
    name: str, prepare: Callable[[Workload, ExitStack], Prepared], enters: Callable[[Workload], bool] = _is_on_gpu
) -> Contender:
    return Contender(f"cuSPARSE {name}", prepare, is_baseline=True, plans=True, enters=enters)


OPERATOR = Contender("plait A @ x", lambda case, cleanup: (case.one_call(), ""), is_plait=True)
ONE_CALL = replace(OPERATOR, name="plait, one call")
PLAN = planned_with("plait plan")
VALUES_ONLY = replace(PLAN, name="plait, values only")  # it leaves out the pattern, which the peers must find
SCIPY = Contender("SciPy", peers.with_scipy, is_baseline=True)
SCIPY_SORTED = Contender("SciPy, sorted", peers.with_scipy_sorted)
PYTORCH = Contender("PyTorch", peers.with_pytorch)
CUPY = Contender("CuPy", peers.with_cupy)
BARE_SPMV = [_bare(name, partial(bare_cusparse.spmv, algorithm=name)) for name in ("CSR_ALG1", "CSR_ALG2")]
_BARE_SPMV_OP = [
    _bare(f"SpMVOp {name}", partial(bare_cusparse.spmv_op, algorithm=name), bare_cusparse.has_spmv_op)
    for name in ("ALG1", "ALG2")
]
GPU_BASELINES = {
    "spmv": [*BARE_SPMV, *_BARE_SPMV_OP],
    "spmm": [_bare(name, partial(bare_cusparse.spmm, algorithm=name)) for name in ("CSR_ALG1", "CSR_ALG2", "CSR_ALG3")],
    "sddmm": [_bare("SDDMM", bare_cusparse.sddmm)],
}


def baseline_name(kind: type[Case], on_gpu: bool) -> str:
    return "SciPy" if not on_gpu else "cuSPARSE" if kind.__name__.lower() in GPU_BASELINES else "CuPy"


def plain_call(kind: type[Case]) -> Contender:
    return OPERATOR if kind in (Spmv, Spmm) else ONE_CALL


def one_call_by(backend: str) -> Contender:
    def prepare(case: Case, cleanup: ExitStack) -> Prepared:
        operands = case.for_plait("cpu") if backend in HOST_BACKENDS else case.operands
        return partial(type(case).function, *operands, backend=backend), "one call"

    return Contender(f"plait {backend}", prepare, is_plait=True)


def _planned_by(backend: str, on_gpu: bool) -> Contender:
    if on_gpu and backend in HOST_BACKENDS:
        return Contender(f"plait {backend}", partial(_planned_on_host, backend=backend), is_plait=True)
    return planned_with(f"plait {backend}", backend=backend)


def everyone(kind: type[Case], on_gpu: bool) -> list[Contender]:
    names = [*(SPARSE_BACKENDS if on_gpu else HOST_BACKENDS)]
    if not importlib.util.find_spec("numba"):
        names.remove("threads")
    if kind in (Add, Spgemm):  # the back ends differ in finding the pattern, which a plan has done
        ours = [*map(one_call_by, names), VALUES_ONLY]
    else:
        ours = [*(_planned_by(name, on_gpu) for name in names), plain_call(kind)]
    pytorch = [PYTORCH] if importlib.util.find_spec("torch") and not issubclass(kind, Spsv) else []
    if not on_gpu:
        return [*ours, SCIPY, *[SCIPY_SORTED] * (kind is Spgemm), *pytorch]
    others = [*GPU_BASELINES.get(kind.__name__.lower(), []), *[CUPY] * (kind is not Sddmm), *pytorch]
    if kind in (Spmv, Spmm):
        others.append(Contender("nvmath", peers.with_nvmath))
    baseline = baseline_name(kind, on_gpu)
    return [replace(each, is_baseline=True) if each.name == baseline else each for each in [*ours, *others]]

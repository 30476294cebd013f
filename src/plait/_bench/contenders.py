"""Who is timed: plait's back ends, and the other libraries that are installed."""

from __future__ import annotations

import importlib.util
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from plait._bench.bare_cusparse import bare_cusparse
from plait._bench.case import Case
from plait._planning.plan import plan
from plait._sparse.backends import SPARSE_BACKENDS
from plait._sparse.matrix import matrix
from plait._sparse.operations import multiply

# Gives a function that computes the product and returns it, and a word on how. What it must free goes on the stack.
Prepare: TypeAlias = Callable[[Case, ExitStack], tuple[Callable[[], Any], str]]


@dataclass(frozen=True)
class Contender:
    name: str
    prepare: Prepare
    is_plait: bool = False
    is_baseline: bool = False  # the fastest of these sets the speed-ups
    plans: bool = False  # whether `prepare` is analysis, and not just a conversion


def _planned(case: Case, cleanup: ExitStack, **options: Any) -> tuple[Callable[[], Any], str]:
    x, y = case.x, case.poisoned_result()
    prepared = cleanup.enter_context(plan(multiply, case.matrix, x, **options))
    chosen = prepared.explain().splitlines()[1].removeprefix("Chosen: ").partition(":")[0]
    return lambda: prepared(x, out=y), chosen


def _planned_on_host(case: Case, cleanup: ExitStack, backend: str) -> tuple[Callable[[], Any], str]:
    x, y = case.x_on_host, case.on_host @ case.x_on_host
    y.fill(float("nan"))
    prepared = cleanup.enter_context(plan(multiply, matrix(case.on_host, copy=False), x, backend=backend))
    return lambda: prepared(x, out=y), "on the CPU"


def _operator(case: Case, cleanup: ExitStack) -> tuple[Callable[[], Any], str]:
    a, x = case.matrix, case.x
    return lambda: a @ x, ""


def _scipy(case: Case, cleanup: ExitStack) -> tuple[Callable[[], Any], str]:
    a, x = case.on_host, case.x_on_host
    return lambda: a @ x, ""


def _cupy(case: Case, cleanup: ExitStack) -> tuple[Callable[[], Any], str]:
    a, x = case.matrix.to_cupy(), case.x
    return lambda: a @ x, ""


def _pytorch(case: Case, cleanup: ExitStack) -> tuple[Callable[[], Any], str]:
    import torch

    with warnings.catch_warnings(action="ignore"):  # "sparse CSR support is in beta"
        a, x = case.matrix.to_torch(), torch.from_dlpack(case.x)
    return lambda: a @ x, ""


def _nvmath(case: Case, cleanup: ExitStack) -> tuple[Callable[[], Any], str]:
    from nvmath.sparse import Matmul

    y = case.place.xp.zeros(case.matrix.shape[0], case.matrix.dtype)
    product = cleanup.enter_context(Matmul(case.matrix.to_cupy(), case.x, y, beta=0))
    product.plan()
    return product.execute, "planned"


OPERATOR = Contender("plait A @ x", _operator, is_plait=True)
PLAN = Contender("plait plan", _planned, is_plait=True, plans=True)
PYTORCH = Contender("PyTorch", _pytorch)
CUPY = Contender("CuPy", _cupy)
BARE_CUSPARSE = [
    Contender(f"cuSPARSE {algorithm}", partial(bare_cusparse, algorithm=algorithm), is_baseline=True, plans=True)
    for algorithm in ("CSR_ALG1", "CSR_ALG2")
]
_HOST_BACKENDS = ("scipy",)


def planned_with(name: str, **options: Any) -> Contender:
    return Contender(name, partial(_planned, **options), is_plait=True, plans=True)


def everyone(on_gpu: bool) -> list[Contender]:
    pytorch = [PYTORCH] if importlib.util.find_spec("torch") else []
    if not on_gpu:
        backends = [planned_with(f"plait {backend}", backend=backend) for backend in _HOST_BACKENDS]
        return [*backends, OPERATOR, Contender("SciPy", _scipy, is_baseline=True), *pytorch]
    backends = [
        Contender(f"plait {backend}", partial(_planned_on_host, backend=backend), is_plait=True)
        if backend in _HOST_BACKENDS
        else planned_with(f"plait {backend}", backend=backend)
        for backend in SPARSE_BACKENDS
    ]
    return [*backends, OPERATOR, *BARE_CUSPARSE, CUPY, *pytorch, Contender("nvmath", _nvmath)]

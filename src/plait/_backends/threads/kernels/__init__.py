"""The kernels, in Numba's Python. Each becomes a C function that needs neither Numba nor the interpreter to run."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numba import types

from plait._backends.threads import llvm
from plait._backends.threads.factors import color_rows, factor_rows
from plait._backends.threads.jobs import (
    ColorJob,
    CopyJob,
    FactorJob,
    Instance,
    Job,
    ProductJob,
    SampledJob,
    SolveJob,
    SparseProductJob,
    StepJob,
    SumJob,
    float_fields,
)
from plait._backends.threads.kernels.copy import copy
from plait._backends.threads.kernels.multigrid import cycle_step
from plait._backends.threads.kernels.product import product
from plait._backends.threads.kernels.sampled import sampled
from plait._backends.threads.kernels.solve import solve
from plait._backends.threads.kernels.sort import sort
from plait._backends.threads.kernels.sparse_product import product_pattern, product_values
from plait._backends.threads.kernels.sum import sum_pattern, sum_values
from plait._backends.threads.kernels.team import lead, serve
from plait._errors import DeviceError

_OF_TASKS: dict[str, tuple[Any, type[Job]]] = {
    "product": (product, ProductJob),
    "sampled": (sampled, SampledJob),
    "copy": (copy, CopyJob),
    "solve": (solve, SolveJob),
    "color_rows": (color_rows, ColorJob),
    "factor_rows": (factor_rows, FactorJob),
    "cycle_step": (cycle_step, StepJob),
    "sum_pattern": (sum_pattern, SumJob),
    "sum_values": (sum_values, SumJob),
    "product_pattern": (product_pattern, SparseProductJob),
    "product_values": (product_values, SparseProductJob),
}
_BOARD, _BYTES = types.CPointer(types.int64), types.CPointer(types.int8)
_FIXED_POINTERS = {"tasks": _BOARD, "words": _BOARD, "sources": _BYTES, "used": _BYTES, "known": _BYTES}
_OF_THE_TEAM = {"lead": (lead, [_BOARD, *[types.int64] * 4]), "serve": (serve, [_BOARD, types.int64])}


def compile_instance(instance: Instance) -> bytes:
    """An object file that defines `instance.function`."""
    if instance.function in _OF_TASKS:
        function, kind = _OF_TASKS[instance.function]
        arguments = [types.CPointer(_job_type(kind, instance)), types.int64, types.int64]
    elif instance.function == "sort":
        function, (columns,) = sort, _pointers(instance).values()
        arguments = [columns, types.int64, columns, _BOARD, _BYTES]
    else:
        function, arguments = _OF_THE_TEAM[instance.function]
    try:
        compiled = numba.cfunc(types.void(*arguments), error_model="numpy")(function)
    except numba.NumbaError as error:
        raise DeviceError(f"Numba {numba.__version__} cannot compile {instance}: {error}") from None
    return llvm.object_file(compiled.inspect_llvm(), compiled.native_name, instance.function)


def _pointers(instance: Instance) -> dict[str, Any]:
    return {field: types.CPointer(numba.from_dtype(np.dtype(code))) for field, code in instance.pointers}


def _job_type(kind: type[Job], instance: Instance) -> Any:
    known = dict.fromkeys(float_fields(kind), types.float64) | _FIXED_POINTERS | _pointers(instance)
    return types.BaseTuple.from_types([known.get(field, types.int64) for field in kind._fields], kind)

"""The kernels, in Numba's Python. Each becomes a C function that needs neither Numba nor the interpreter to run."""

from __future__ import annotations

from typing import Any

import llvmlite.binding as llvm  # type: ignore[import-untyped]
import numba
import numpy as np
from numba import types

from plait._errors import DeviceError
from plait._sparse.backends.threads.jobs import CopyJob, Instance, Job, ProductJob, SampledJob, float_fields
from plait._sparse.backends.threads.kernels.copy import copy
from plait._sparse.backends.threads.kernels.product import product
from plait._sparse.backends.threads.kernels.sampled import sampled
from plait._sparse.backends.threads.kernels.team import lead, serve

_OF_TASKS: dict[str, tuple[Any, type[Job]]] = {
    "product": (product, ProductJob),
    "sampled": (sampled, SampledJob),
    "copy": (copy, CopyJob),
}
_BOARD = types.CPointer(types.int64)
_OF_THE_TEAM = {"lead": (lead, [_BOARD, *[types.int64] * 4]), "serve": (serve, [_BOARD, types.int64])}


def compile_instance(instance: Instance, machine: Any) -> bytes:
    """An object file that defines `instance.function`."""
    if instance.function in _OF_TASKS:
        function, kind = _OF_TASKS[instance.function]
        arguments = [types.CPointer(_job_type(kind, instance)), types.int64]
    else:
        function, arguments = _OF_THE_TEAM[instance.function]
    try:
        compiled = numba.cfunc(types.void(*arguments), error_model="numpy")(function)
    except numba.NumbaError as error:
        raise DeviceError(f"Numba {numba.__version__} cannot compile {instance}: {error}") from None
    module = llvm.parse_assembly(compiled.inspect_llvm(), llvm.create_context())
    for each in (*module.functions, *module.global_variables):
        if each.name == compiled.native_name:
            each.name = instance.function
        elif not each.is_declaration and not each.name.startswith("llvm."):
            each.linkage = "internal"
    # With nothing else visible, this drops the wrapper's way of reporting exceptions, which no kernel raises.
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(module, passes)
    if needed := [each.name for each in module.functions if each.is_declaration and not each.name.startswith("llvm.")]:
        raise DeviceError(f"Numba {numba.__version__} made code that calls {', '.join(needed)}")
    return machine.emit_object(module)


def _job_type(kind: type[Job], instance: Instance) -> Any:
    known = dict.fromkeys(float_fields(kind), types.float64) | {"tasks": types.CPointer(types.int64)}
    known |= {field: types.CPointer(numba.from_dtype(np.dtype(code))) for field, code in instance.pointers}
    return types.BaseTuple.from_types([known.get(field, types.int64) for field in kind._fields], kind)

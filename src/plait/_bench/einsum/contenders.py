"""Who is timed on a contraction. Each is prepared beforehand, and on a GPU gives a C-ordered result."""

from __future__ import annotations

import importlib.util
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import opt_einsum

from plait._backends import cutensor, cutensornet
from plait._backends.cutensor.library import open_library as open_cutensor
from plait._backends.cutensornet.library import open_library as open_cutensornet
from plait._backends.for_contractions import TENSOR_BACKENDS
from plait._bench.contenders import Contender
from plait._bench.einsum.case import EinsumCase
from plait._bench.peers import Prepared
from plait._core.plan import plan
from plait._einsum.dense.layouts import gpu_layout
from plait._einsum.einsum import einsum
from plait._errors import InvalidValueError
from plait._problems.step import SCRATCH_ALIGNMENT, Mode, Step, Tensor
from plait._runtime.arrays import describe


def _planned(case: EinsumCase, cleanup: ExitStack, **options: Any) -> Prepared:
    prepared = cleanup.enter_context(plan(einsum, case.subscripts, *case.operands, **options))
    out = case.poisoned_result() if case.place.gpu else None  # on the CPU, any layout will do
    return partial(prepared, *case.operands, out=out), prepared.backend


def planned_with(name: str, **options: Any) -> Contender:
    return Contender(name, partial(_planned, **options), is_plait=True, plans=True)


def _one_call(case: EinsumCase, cleanup: ExitStack) -> Prepared:
    return partial(einsum, case.subscripts, *case.operands), ""


def _expression(case: EinsumCase) -> Any:
    return opt_einsum.contract_expression(case.subscripts, *(each.shape for each in case.operands))


def _with_opt_einsum(case: EinsumCase, cleanup: ExitStack) -> Prepared:
    """Prepares opt_einsum on NumPy. Like plait on the CPU, it may give a transposed result."""
    return partial(_expression(case), *case.operands), "opt_einsum on NumPy"


def _with_cupy(case: EinsumCase, cleanup: ExitStack) -> Prepared:
    xp = case.place.xp
    contract = (
        partial(xp.einsum, case.subscripts) if len(case.operands) == 2 else partial(_expression(case), backend="cupy")
    )
    return lambda: xp.asarray(contract(*case.operands), order="C"), ""


def _with_torch(case: EinsumCase, cleanup: ExitStack) -> Prepared:
    import torch

    cleanup.callback(torch.cuda.empty_cache)
    tensors = [*map(torch.from_dlpack, case.operands)]
    contract = (
        partial(torch.einsum, case.subscripts) if len(tensors) == 2 else partial(_expression(case), backend="torch")
    )
    return lambda: contract(*tensors).contiguous(), ""


def _with_nvmath(case: EinsumCase, cleanup: ExitStack) -> Prepared:
    """Prepares nvmath, which plans cuTENSOR with other preferences: faster on some cases and slower on others."""
    from nvmath.tensor import BinaryContraction

    if len(case.operands) != 2:
        raise InvalidValueError("it takes two operands")
    contraction = cleanup.enter_context(BinaryContraction(case.subscripts, *case.operands, out=case.poisoned_result()))
    contraction.plan()
    return contraction.execute, ""


def _bare(case: EinsumCase, cleanup: ExitStack, is_network: bool) -> Prepared:
    """Prepares the library's own call, on 256-byte aligned tensors, with the workspace that it prefers."""
    gpu, network, out = case.place.gpu, case.network, case.poisoned_result()
    assert gpu
    arrays = [*case.operands, out]
    library: Any = open_cutensornet(gpu.architecture) if is_network else open_cutensor(gpu)
    if isinstance(library, str):
        raise InvalidValueError(library)
    if network.is_empty or len(arrays) < 3 or (len(arrays) > 3 and not is_network):
        raise InvalidValueError("it does not take this many operands")
    layouts = [
        gpu_layout(describe(array, ""), axes, gpu.index)
        for array, axes in zip(arrays, (*network.axes, network.output_axes), strict=True)
    ]
    strides = [dict(layout.strides) for layout in layouts if layout]
    modes = tuple(
        Mode(extent, tuple(own.get(label, 0) for own in strides)) for label, extent in enumerate(network.extents)
    )
    step = Step(gpu, modes, (Tensor(case.dtype, SCRATCH_ALIGNMENT),) * len(arrays), gpu.free_bytes() // 2)
    kernel = (cutensornet.prepare if is_network else cutensor.Operation)(library, step)
    scratch, addresses = gpu.xp.empty(kernel.scratch_bytes, np.uint8), [*map(gpu.address, arrays)]
    addresses += [scratch.data.ptr] * bool(scratch.size)
    cleanup.callback(lambda: scratch)  # which keeps it alive
    stream = case.place.stream

    def run() -> Any:
        kernel.run(addresses, (), 1, 0, stream)
        return out

    return run, ""


PLAN = planned_with("plait plan")
ONE_CALL = Contender("plait einsum", _one_call, is_plait=True)
OPT_EINSUM = Contender("opt_einsum", _with_opt_einsum, is_baseline=True)
CUPY = Contender("CuPy", _with_cupy, is_baseline=True)
TORCH = Contender("PyTorch", _with_torch, is_baseline=True)
CUTENSOR = Contender("cuTENSOR", partial(_bare, is_network=False), is_baseline=True, plans=True)
NVMATH = Contender("nvmath", _with_nvmath, is_baseline=True, plans=True)
CUTENSORNET = Contender("cuTensorNet", partial(_bare, is_network=True), is_baseline=True, plans=True)


def everyone(on_gpu: bool) -> list[Contender]:
    torch = [TORCH] if importlib.util.find_spec("torch") else []
    if not on_gpu:
        return [PLAN, ONE_CALL, OPT_EINSUM, *torch]
    named = [planned_with(f"plait {backend}", backend=backend) for backend in TENSOR_BACKENDS if backend != "numpy"]
    return [PLAN, ONE_CALL, *named, CUTENSOR, NVMATH, CUTENSORNET, CUPY, *torch]

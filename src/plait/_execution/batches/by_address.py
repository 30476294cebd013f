"""A repeated call on a batch on a GPU whose operands are bare addresses, as a compiler's runtime gives them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from plait._execution.batches.call import BatchCall
from plait._execution.batches.gpu_work import GpuWork
from plait._execution.batches.task import stack_strides
from plait._runtime.arrays import Array


def work_by_address(call: BatchCall, arrays: Sequence[Array], out: Array) -> Callable[[list[int]], bool] | None:
    """Gives a function of the addresses of arrays like those and `out`, if the call is a single kernel on them.

    It gives False for the general way, and must outlast its work. A matrix's values are among the arrays, or its own.
    """
    place = call.place_for(call.options)
    gpu, stream, work = place.gpu, place.stream, GpuWork(call, place, planned=False)
    assert gpu
    if work.copies_values or any(storage.borrowed for storage in work.storages):
        return None
    inputs, rank = work.inputs([*call.dense.values()], place), len(work.batch)
    strides = [stack_strides(each.shape, each.strides, axes, rank) for each, axes in inputs]
    strides.append(stack_strides(out.shape, out.strides, call.task.result, rank))
    scratch = gpu.xp.empty(work.kernel.scratch_bytes, "uint8") if work.kernel.scratch_bytes else None
    # The addresses that never change follow the given ones.
    given = {id(each): at for at, each in enumerate(arrays)}
    fixed = [each.address for each, _ in inputs] + ([] if scratch is None else [scratch.data.ptr])
    places = [given.get(id(each.source), len(arrays) + 1 + at) for at, (each, _) in enumerate(inputs)]
    if not {*places} >= {*given.values()}:  # it has read a copy of one
        return None
    places += [len(arrays)] + [len(arrays) + len(fixed)] * (scratch is not None)
    alpha, lock = call.task.entries.scale if call.task.is_linear else 1.0, work.storages[0].lock

    def launch(addresses: list[int], held: object = scratch) -> bool:
        if not gpu.is_current():
            return False
        known = addresses + fixed
        with lock:
            work.kernel.run([known[at] for at in places], strides, alpha, 0.0, stream)
        return True

    for storage in work.storages:
        if not storage.external_values:
            with storage.lock:
                storage.usage.count_as_graph(launch)
    return launch

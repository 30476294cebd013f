"""Programs of kernels, run one by one and as a graph."""

import numpy as np
import pytest

from plait._backends.shared.contractions.loops import loop_kernel
from plait._core.kernel import FunctionKernel
from plait._core.program import Launch, Program, Slot
from plait._problems.step import Mode, Step, Tensor
from plait._runtime.devices import open_gpu
from tests.helpers import listed

pytestmark = pytest.mark.gpu

SIZE = 5


def product_of(inputs):
    """The element-wise product of that many vectors."""
    tensors = (Tensor(np.dtype(float), 8),) * (inputs + 1)
    return loop_kernel(Step(open_gpu(), (Mode(SIZE, (1,) * (inputs + 1)),), tensors, room=0))


def fifth_power_times(factor, first=None, **options):
    """Its buffers are x, the result and two vectors of workspace. `factor` stays where it is."""
    x, out, square, fourth = Slot(0), Slot(1), Slot(2), Slot(2, 8 * SIZE)
    launches = [
        Launch(first or product_of(2), [x, x, square]),
        Launch(product_of(2), [square, square, fourth]),
        Launch(product_of(3), [fourth, x, Slot(None, factor.data.ptr), out], is_scaled=True),
    ]
    return Program(open_gpu(), launches, **options)


def check_calls(cupy, program, factor, calls):
    workspace = cupy.empty(2 * SIZE)
    arrays = [(cupy.asarray(np.arange(SIZE) + float(call)), cupy.ones(SIZE)) for call in range(calls)]
    for call, (x, out) in enumerate(arrays):
        program.run([each.data.ptr for each in (x, out, workspace)], (), call + 1.0, 0.5, 0)
        assert listed(out) == [(call + 1) * factor * each**5 + 0.5 for each in listed(x)]


def test_a_graph_follows_its_buffers_and_the_scalars(cupy):
    factor = cupy.full(SIZE, 3.0)
    program = fifth_power_times(factor, replayed=2)
    check_calls(cupy, program, 3, calls=2)
    assert not program.has_graph
    check_calls(cupy, program, 3, calls=4)
    assert program.has_graph


def test_a_kernel_with_no_nodes_is_captured_only_on_request_and_runs_directly_once_its_buffers_move(cupy):
    factor, inner, runs = cupy.full(SIZE, 3.0), product_of(2), []
    opaque = FunctionKernel(lambda *arguments: runs.append(inner.run(*arguments)))
    program = fifth_power_times(factor, opaque, replayed=2)
    check_calls(cupy, program, 3, calls=4)
    assert not program.has_graph

    x, out, workspace = cupy.full(SIZE, 2.0), cupy.empty(SIZE), cupy.empty(2 * SIZE)
    program.make_graph(buffers := [each.data.ptr for each in (x, out, workspace)], 0)
    runs.clear()
    program.run(buffers, (), 1, 0, 0)
    assert listed(out) == [96] * SIZE and not runs
    check_calls(cupy, program, 3, calls=2)
    assert len(runs) == 2


def test_a_program_is_a_kernel_of_another(cupy):
    factor, middle = cupy.full(SIZE, 3.0), cupy.empty((2, SIZE))
    powers, copy = Slot(None, middle[0].data.ptr), Slot(None, middle[1].data.ptr)
    launches = [
        Launch(fifth_power_times(factor, scratch_bytes=16 * SIZE), [Slot(0), powers], scratch=Slot(2)),
        Launch(product_of(1), [powers, copy]),
        Launch(product_of(1), [copy, Slot(1)], is_scaled=True),
    ]
    program = Program(open_gpu(), launches, replayed=2)
    check_calls(cupy, program, 3, calls=5)
    assert program.has_graph

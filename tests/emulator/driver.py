"""Stands in for `cuda.bindings.driver`, as far as plait calls it."""

import ctypes
from enum import IntEnum
from types import SimpleNamespace

from tests.emulator import FIGURES
from tests.emulator.device import DEVICE, GLOBAL, RELAXED, CudaError, Event, Graph

CONTEXT = 0xC0
TOTAL_BYTES = 4 << 30

_ERRORS = (
    "OUT_OF_MEMORY NOT_INITIALIZED NOT_READY INVALID_HANDLE INVALID_CONTEXT "
    "STREAM_CAPTURE_IMPLICIT STREAM_CAPTURE_UNSUPPORTED STREAM_CAPTURE_INVALIDATED"
)
CUresult = IntEnum("CUresult", ["CUDA_SUCCESS", *(f"CUDA_ERROR_{name}" for name in _ERRORS.split())], start=0)
CUdevice_attribute = SimpleNamespace(**{f"CU_DEVICE_ATTRIBUTE_{name}": name for name in FIGURES})
CUevent_flags = SimpleNamespace(CU_EVENT_DISABLE_TIMING=2)
CUstream_flags = SimpleNamespace(CU_STREAM_NON_BLOCKING=1)
CUstreamCaptureMode = SimpleNamespace(CU_STREAM_CAPTURE_MODE_GLOBAL=GLOBAL, CU_STREAM_CAPTURE_MODE_RELAXED=RELAXED)
CUfunction_attribute = SimpleNamespace(
    CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES=1, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8
)
CUDA_KERNEL_NODE_PARAMS = SimpleNamespace
CUcontext, CU_GRAPH_COND_ASSIGN_DEFAULT = int, 1
CUgraphEdgeData, CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC = SimpleNamespace, 1
CUgraphDependencyType = SimpleNamespace(CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC=1)
CUgraphNodeType = SimpleNamespace(CU_GRAPH_NODE_TYPE_CONDITIONAL=13)
CUgraphConditionalNodeType = SimpleNamespace(CU_GRAPH_COND_TYPE_WHILE=1)

_functions = [None]


def _call(function, needs_context=False):
    """The bindings give a status, and then any result."""

    def call(*arguments):
        try:
            if needs_context:
                require_context()
            result = function(*arguments)
        except CudaError as error:
            return (CUresult[str(error)], None)
        return (CUresult.CUDA_SUCCESS,) if result is None else (CUresult.CUDA_SUCCESS, result)

    return call


def require_context():
    if DEVICE.thread.contexts[-1] != CONTEXT:
        raise CudaError("INVALID_CONTEXT")


def _set_context(context):
    DEVICE.thread.contexts[-1] = context


def _exchange_capture_mode(mode):
    previous, DEVICE.thread.capture_mode = DEVICE.thread.capture_mode, mode
    return previous


def _is_capturing(handle):
    if not handle and DEVICE.captures(blocking=True):
        raise CudaError("STREAM_CAPTURE_IMPLICIT")
    return int(bool(DEVICE.stream(handle).capture))


def _query(marked):
    if not DEVICE.has_finished(marked):
        raise CudaError("NOT_READY")


def _load_function(kernel, name):
    _functions.append(kernel)
    return len(_functions) - 1


def launch_of(function, blocks, threads, arguments):
    """Gives the kernel's name and what `Device.work` runs."""
    kernel = _functions[function]
    copied = kernel.copy_arguments(arguments)
    assert 0 < blocks < 2**31, f"{kernel.name} is launched with {blocks} blocks"

    def run():
        kernel.run(blocks, threads, copied, DEVICE.memory.watch)
        return DEVICE.memory.take_accesses()

    return kernel.name, run


def _kernel_action(given):
    return DEVICE.action_of(*launch_of(given.func, given.gridDimX, given.blockDimX, given.kernelParams))


def _set_parameters(graph, node, given):
    node.action = _kernel_action(given)


def _add_child(graph, after, count, child):
    return graph.add(lambda stream: DEVICE.run_graph(child, stream), after)


def CUgraphNodeParams():
    return SimpleNamespace(conditional=SimpleNamespace())


class _Condition(ctypes.c_uint):
    def __int__(self):
        return ctypes.addressof(self)


def _add_while_loop(graph, after, edges, count, given):
    condition, body = given.conditional.handle, Graph()
    given.conditional.phGraph_out = [body]

    def loop(stream):
        condition.value = 1
        while condition.value:
            DEVICE.run_graph(body, stream)

    return graph.add(loop, [])


def _nothing(*arguments):
    pass


cuInit = cuEventDestroy = cuFuncSetAttribute = cuGraphDestroy = cuGraphExecDestroy = _call(_nothing)
cuGetErrorString = _call(lambda status: b"on the emulator")
cuDriverGetVersion = _call(lambda: 13000)
cuDeviceGetCount = _call(lambda: 1)
cuDeviceGet = _call(lambda index: index)
cuDeviceGetName = _call(lambda length, device: b"emulator")
cuDeviceGetUuid = _call(lambda device: SimpleNamespace(bytes=bytes(16)))
cuDeviceTotalMem = _call(lambda device: TOTAL_BYTES)
cuDeviceGetAttribute = _call(lambda name, device: FIGURES[name])

cuDevicePrimaryCtxRetain = _call(lambda device: CONTEXT)
cuCtxGetCurrent = _call(lambda: DEVICE.thread.contexts[-1])
cuCtxSetCurrent = _call(_set_context)
cuCtxPushCurrent = _call(lambda context: DEVICE.thread.contexts.append(context))
cuCtxPopCurrent = _call(lambda: DEVICE.thread.contexts.pop())
cuCtxSynchronize = _call(DEVICE.synchronize_all, needs_context=True)

cuModuleLoadData = _call(lambda kernel: DEVICE.unsafe_call("loading a kernel") or kernel, needs_context=True)
cuModuleGetFunction = _call(_load_function)
cuFuncGetAttribute = _call(lambda name, function: 0)

cuStreamCreate = _call(lambda flags: DEVICE.new_stream(is_blocking=not flags), needs_context=True)
cuStreamDestroy = _call(DEVICE.destroy_stream)
cuStreamQuery = _call(lambda handle: _query(DEVICE.stream(handle)))
cuStreamSynchronize = _call(lambda handle: DEVICE.synchronize(DEVICE.stream(handle)))
cuStreamWaitEvent = _call(DEVICE.wait_for_event)
cuEventCreate = _call(lambda flags: Event(), needs_context=True)
cuEventRecordWithFlags = _call(DEVICE.record)
cuEventQuery = _call(_query)
cuEventSynchronize = _call(DEVICE.synchronize)

cuThreadExchangeStreamCaptureMode = _call(_exchange_capture_mode)
cuStreamIsCapturing = _call(_is_capturing)
cuStreamBeginCapture = _call(DEVICE.begin_capture)
cuStreamEndCapture = _call(DEVICE.end_capture)
cuGraphCreate = _call(lambda flags: Graph())
cuGraphAddKernelNode = _call(lambda graph, after, count, given: graph.add(_kernel_action(given), after))
cuGraphAddChildGraphNode = _call(_add_child)
cuGraphConditionalHandleCreate = _call(lambda graph, context, default, flags: _Condition())
cuGraphAddDependencies = _call(lambda graph, before, nodes, edges, count: setattr(nodes[0], "after", before))
cuGraphAddNode = _call(_add_while_loop)
cuGraphInstantiate = _call(lambda graph, flags: graph)
cuGraphExecKernelNodeSetParams = _call(_set_parameters)
cuGraphLaunch = _call(DEVICE.launch_graph)

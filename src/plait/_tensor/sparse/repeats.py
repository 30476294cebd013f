"""A plan's calls on GPU memory that it has seen before: Python's steps, not the GPU, set the time of a small one."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from plait._runtime.arrays import Array, Dense, StreamFramework, framework_of, known_framework
from plait._tensor.cache import BoundedCache
from plait._tensor.glance import glance
from plait._tensor.sparse.program import Program
from plait._tensor.sparse.steps import Launch
from plait._tensor.workspace import HeldWorkspace

if TYPE_CHECKING:
    from plait._runtime.gpu import Gpu

_MOST_REPEATS = 16


class Repeats:
    """For a dense result in one slice, with the planned scalars, which are numbers."""

    def __init__(
        self, gpu: Gpu, program: Program, workspace: HeldWorkspace, model: Dense, alpha: Any, beta: Any
    ) -> None:
        """`model` has the result's framework, shape and dtype."""
        assert isinstance(model.framework, StreamFramework)
        self._gpu, self._program, self._workspace, self._scalars = gpu, program, workspace, (alpha, beta)
        self._framework, self._current_stream = model.framework, model.framework.stream_reader(gpu)
        self._new_result = model.framework.array_maker(gpu, model.shape, model.dtype)
        self._known = BoundedCache[list[Launch]](_MOST_REPEATS)
        self._seen_once = BoundedCache[bool](_MOST_REPEATS)

    def run(self, operands: Sequence[Any], out: Any, stream: int | None) -> Any:
        """The result, or None if the call must take the general way."""
        gpu = self._gpu
        if gpu.retired or gpu.current_context() != gpu.context_address:
            return None
        own_stream = self._current_stream() if stream is None else stream
        capturing = gpu.is_capturing(own_stream)
        if out is None:
            if capturing or stream is not None or self._scalars[1]:
                return None
            try:
                out = self._new_result()[0]
            except (MemoryError, RuntimeError):
                return None  # the general way says why
        if not all(map(known_framework, map(type, (*operands, out)))):
            return None
        if (launches := self._known.get(_key(operands, out))) is None:
            return None
        self._framework.note_write(out)
        self._workspace.run(0, own_stream, capturing, lambda _: [launch(own_stream) for launch in launches])
        return out

    def learn(self, operands: Sequence[Any], out: Any, arrays: Sequence[Array]) -> None:
        """After a call that needed no copy. `arrays` are those of `Program.run`."""
        if any(type(framework_of(each)) is not type(self._framework) for each in (*operands, out)):
            return None  # another framework has other streams
        if not self._seen_once.get(key := _key(operands, out)):  # binding costs as much as a call
            return self._seen_once.put(key, True)
        unowned = [self._gpu.array_at(each.data.ptr, each.shape, each.dtype, each.strides, None) for each in arrays]
        self._known.put(key, self._program.bound(unowned, *self._scalars))


def _key(operands: Sequence[Any], out: Any) -> Hashable:
    _, kinds, addresses = glance(operands, out)
    return *kinds, *addresses

"""The matrices that `with_values` makes on one pattern on a GPU. Training makes one at each step.

So such a *sibling* prepares nothing for itself: it shares the products of those whose arrays differ only in address.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from plait._core.cache import BoundedCache
from plait._matrix.assembly import Assembly
from plait._matrix.pattern import Pattern
from plait._matrix.plan_cache import PlanCache
from plait._matrix.storage import Storage
from plait._runtime.arrays import Array, Dense, StreamFramework, known_framework, tensor_kind
from plait._runtime.cuda.launch import MovableArray
from plait._runtime.host.interrupts import fork_safe_lock
from plait._runtime.places import Place

if TYPE_CHECKING:
    from collections.abc import Callable

    from plait._runtime.cuda.gpu import Gpu
    from plait._runtime.cuda.ordering import Usage

_MOST_KINDS = 8


class _Kind(NamedTuple):
    """This is what the siblings share whose arrays have one signature."""

    like: Dense  # it holds no memory
    tensor_kind: Dense | None
    current_stream: Callable[[], int]
    plans: PlanCache


class Family:
    """A family lasts as long as one of its siblings, a matrix that they were made from, or a backward pass.

    Nothing that it holds refers to it, so that its GPU memory never waits for the garbage collector.
    """

    def __init__(self, gpu: Gpu, pattern: Pattern) -> None:
        self.gpu, self.pattern, self.lock = gpu, pattern, fork_safe_lock()
        self.usage = gpu.new_usage()  # of the pattern and the shared products' memory
        self.usage.share()
        self.usage.free_after(self, pattern, pooled=True)
        self.in_order = Assembly(pattern.nnz)
        self._kinds: BoundedCache[_Kind] = BoundedCache(_MOST_KINDS)

    @cached_property
    def samplers(self) -> BoundedCache[Any]:
        """Gives the products for the values' gradients."""
        return BoundedCache(_MOST_KINDS)

    @classmethod
    def of(cls, gpu: Gpu, pattern: Pattern) -> Family:
        return pattern.derive(Place(), "family", lambda: cls(gpu, pattern), keep=False)

    def admit(self, values: Dense) -> None:
        """Notes that arrays like this one have passed the checks, and that kernels can read them."""
        framework = values.framework
        assert isinstance(framework, StreamFramework)
        if not self._kinds.get(signature := framework.signature_of(values.source)[0]):
            like = Dense(framework, None, values.shape, values.dtype, values.device, 0, values.strides)
            kind = _Kind(like, tensor_kind(like.device, like), framework.stream_reader(self.gpu), PlanCache())
            self._kinds.put(signature, kind)

    def sibling(self, data: Any, assembly: Assembly | None, length: int) -> tuple[Sibling, PlanCache] | None:
        """Gives the storage and the cache of a matrix that reads `data`, or None unless its like has been admitted."""
        if not (framework := known_framework(type(data))):
            return None
        signature, address = checked = framework.signature_of(data)
        if not (kind := self._kinds.get(signature)) or kind.like.shape[0] != length:
            return None
        like, of_tensors, current_stream, plans = kind
        values = Dense(framework, data, like.shape, like.dtype, like.device, address, like.strides)
        sibling = Sibling(self, values, assembly or self.in_order, of_tensors, checked)
        if stream := current_stream():
            sibling.made_on(stream)
        return sibling, PlanCache(plans)


class InFamily(Storage):
    """Most such storages meet only the default stream. What else a storage has is made on demand."""

    changes_externally = True
    external_values: Dense
    family: Family
    own_usage: Usage | None = None

    @property
    def usage(self) -> Usage:  # type: ignore[override]
        with self.lock:
            if not (usage := self.own_usage):
                (usage := self.start_usage()).follow_default_stream()
            return usage

    def usage_on(self, stream: int) -> Usage:
        return self.usage if stream or self.own_usage else self.family.usage

    def start_usage(self) -> Usage:
        self.own_usage = usage = self.family.gpu.new_usage()
        usage.share()
        usage.free_after(self, (self.pattern, self.external_values, self.assembly), pooled=True)
        return usage

    def made_on(self, stream: int) -> None:
        """Notes the stream whose work so far gives the values, unless it is the default one."""
        with self.family.gpu.made_current():
            self.family.gpu.refuse_capture(stream, "with_values")
            self.start_usage().leave_written(stream)


class Sibling(InFamily):
    def __init__(
        self, family: Family, values: Dense, assembly: Assembly, of_tensors: Dense | None, signature: Hashable
    ) -> None:
        self.family, self.gpu, self.pattern, self.lock = family, family.gpu, family.pattern, family.lock
        self.device, self.dtype, self.nnz = values.device, values.dtype, family.pattern.nnz
        self.assembly = assembly
        self.external_values, self._checked_signature = values, signature
        self.tensor_kind, self.tensor = of_tensors, values.source if of_tensors else None

    @cached_property
    def values(self) -> Array:
        found = self.external_values
        if not self.tensor_kind:
            return found.source
        # By now the tensor may have other memory, which its users refuse for as long as that lasts.
        return self.family.gpu.array_at(found.address, found.shape, found.dtype, found.strides, found.source)

    def stand_in(self) -> Sibling:
        """Gives a storage on which to prepare a shared product. It holds neither this one's array nor the family."""
        values = self.external_values
        stand_in = Sibling(self.family, values, self.assembly, None, None)
        stand_in.values = MovableArray(values.shape[0], self.dtype, values.strides[0], values.address)
        stand_in.external_values, stand_in.own_usage = values.stand_in(self.device), self.family.usage
        del stand_in.family
        return stand_in

"""The two operators that stand for a call in a compiled graph: `plait::call`, and its `plait::gradients`."""

from __future__ import annotations

import ast
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait._core.operation import Operation, Spec
from plait._frameworks.tape import Tape
from plait._frameworks.torch.layouts import packed
from plait._frameworks.torch.matrix_operators import known_or_new
from plait._frameworks.torch.origins import TAGS, rebuilt, refuse_export, tape_of, token_for
from plait._frameworks.torch.tapes import operation_for, run_tape
from plait._runtime.numbers.sparse_types import named_dtype

# PyTorch keeps compiled graphs on disk, with the choice of what they save. So each call names the source that chose.
_DESCRIPTIONS = (
    "_core/operation.py",
    "_einsum/operation.py",
    "_frameworks/*.py",
    "_frameworks/torch/*.py",
    "_ops/*.py",
)


def source_digest(package: Path) -> str:
    files = sorted(file for pattern in _DESCRIPTIONS for file in package.glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


SOURCE = source_digest(Path(__file__).parents[2])


class _MatrixFacts(NamedTuple):
    changes: tuple[tuple[str, ...], ...]
    dtype: str
    device: str
    has_tensor: bool
    ndim: int


class _Call(NamedTuple):
    name: str
    subscripts: Any
    operands: list[_MatrixFacts | None]
    options: dict[str, Any]
    wanted: list[bool]  # whose gradients
    orders: list[list[int]]  # of each operand's axes in memory, or those of a matrix's values
    operation: Operation

    @property
    def saved(self) -> list[bool]:
        """Says whose tensors the wanted gradients need."""
        needed = self.operation.needs(self.wanted)
        return [own and (not facts or facts.has_tensor) for own, facts in zip(needed, self.operands, strict=True)]

    @property
    def places(self) -> list[Any]:
        """Gives the place of each operand's tensor among the operator's, or None for a matrix without one."""
        return [place for _, place, _, _ in self.unpacked(range(2 * len(self.operands)), ())]

    def wanting(self, wanted: Sequence[bool]) -> _Call:
        return self._replace(wanted=[own and at not in self.operation.pattern_only for at, own in enumerate(wanted)])

    def rebuilt(self, tensors: Sequence[Tensor]) -> list[Any]:
        """Gives the operands. Call with gradients off."""
        return [
            rebuilt(origin, facts.changes, tensor) if facts else tensor
            for facts, tensor, origin, _ in self.unpacked(tensors, ())
        ]

    def laid_out(self, result: Tensor, is_sparse: bool, mapped: int = 0) -> Tensor:
        """A result with leading axes lies as the dense operand does, and a batch's values as the first that counts."""
        if self.name == "einsum" or result.ndim - mapped <= (1 if is_sparse else 2):
            return result.contiguous()
        order = self.orders[len(self.operation.pattern_only) if is_sparse else self.operands.index(None)]
        return packed(result, [*range(mapped), *(mapped + axis for axis in order)] if mapped else order)

    def laid_out_gradients(self, found: Iterable[Tensor]) -> list[Tensor]:
        """The kernels give a transposed operand, such as the V of a sampled product, a transposed gradient."""
        orders = [order if self.name != "einsum" or len(order) <= 2 else [] for order in self.orders]
        return [*map(packed, found, compress(orders, self.wanted))]

    def unpacked(self, tensors: Sequence[Any], sizes: Sequence[int]) -> Iterator[tuple[Any, Any, Any, Sequence[int]]]:
        """Gives for each operand its facts, its tensor, its handle or token, and its shape with its entries."""
        rest, numbers = iter(tensors), iter(sizes)
        for facts in self.operands:
            tensor = next(rest) if not facts or facts.has_tensor else None
            token = next(rest) if facts else None
            yield facts, tensor, token, [next(numbers) for _ in range(facts.ndim + 1 if facts and sizes else 0)]


@lru_cache(1024)
def parsed_call(spelled: str) -> _Call:
    name, subscripts, operands, options, wanted, orders, _ = ast.literal_eval(spelled.replace("Ellipsis", "..."))
    operation = operation_for(name, subscripts, [*map(bool, operands)], dict(options))
    facts = [each and _MatrixFacts(*each) for each in operands]
    return _Call(name, subscripts, facts, dict(options), wanted, orders, operation).wanting(wanted)


def outline_tensor(shape: Sequence[int] | None) -> Tensor:
    """Gives a tensor that tells the traced code whether the result is a matrix, and of what shape."""
    sizes = (0, *(shape or ()))
    return torch.empty_strided(sizes, [0] * len(sizes), dtype=torch.uint8, device="cpu")  # usual ones could overflow


@torch.library.custom_op("plait::call", mutates_args=(), tags=TAGS)  # type: ignore[untyped-decorator]
def call(spelled: str, tensors: list[Tensor], sizes: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the result or its values, the token, and the outline."""
    parsed = parsed_call(spelled)
    with torch.no_grad():
        operands = parsed.rebuilt(tensors)
        tape, result = run_tape(Tape.forward, parsed.name, parsed.subscripts, operands, parsed.options, parsed.wanted)
        pattern = tape.last.pattern
        result = parsed.laid_out(result, is_sparse=pattern is not None)
    return result, token_for(tape), outline_tensor(pattern.shape if pattern else None)


def fake_call(spelled: str, tensors: list[Tensor], sizes: list[int], mapped: Sequence[int] = ()) -> tuple[Tensor, ...]:
    """`mapped` has the extents of the axes that `vmap` puts before the result's."""
    refuse_export()
    parsed = parsed_call(spelled)
    operands, specs, devices = [*parsed.unpacked(tensors, sizes)], [], defaultdict(list)
    for facts, tensor, _, own in operands:
        dtype = named_dtype(facts.dtype.removeprefix("torch.") if facts else tensor.dtype)
        specs.append(Spec(tuple(own[:-1] if facts else tensor.shape), dtype, bool(facts)))
        devices[bool(facts)].append(torch.device(facts.device) if facts else tensor.device)
    # Operands that do not fit are left for the call itself to refuse.
    shape, dtype, is_sparse = parsed.operation.result(specs)
    device = max(devices[is_sparse] or devices[True], key=lambda each: each.type != "cpu")
    empty = partial(torch.empty, dtype=getattr(torch, dtype.name), device=device)
    token = torch.empty(1, dtype=torch.uint8, device="cpu")
    if not is_sparse:
        return parsed.laid_out(empty((*mapped, *shape)), is_sparse, len(mapped)), token, outline_tensor(None)
    model = next(iter(parsed.operation.pattern_only), parsed.operation.same_entries)
    values = empty((*mapped, *shape[:-2], known_or_new(-1 if model is None else operands[model][3][-1])))
    return parsed.laid_out(values, is_sparse, len(mapped)), token, outline_tensor(shape[-2:])


call.register_fake(fake_call)


@torch.library.custom_op("plait::gradients", mutates_args=(), tags=TAGS)  # type: ignore[untyped-decorator]
def gradients(
    spelled: str, gradient: Tensor, result: Tensor | None, saved: list[Tensor], outlines: list[Tensor], token: Tensor
) -> list[Tensor]:
    """For each wanted gradient, an empty tensor has its shape behind a first axis."""
    parsed, rest = parsed_call(spelled), iter(saved)
    tensors = [next(rest) if is_saved else None for is_saved in parsed.saved]
    with torch.no_grad():
        found: list[Any] = tape_of(token).backward(tensors, result, gradient, parsed.wanted)
        found = [each.resolve_conj().resolve_neg() for each in compress(found, parsed.wanted)]
        return [apart_from([gradient], each) for each in parsed.laid_out_gradients(found)]


@gradients.register_fake  # type: ignore[untyped-decorator]
def _(
    spelled: str, gradient: Tensor, result: Tensor | None, saved: list[Tensor], outlines: list[Tensor], token: Tensor
) -> list[Tensor]:
    return parsed_call(spelled).laid_out_gradients(each.new_empty(each.shape[1:]) for each in outlines)


def apart_from(given: Iterable[Tensor], found: Tensor) -> Tensor:
    """An operator may not give an argument's memory, as the gradient of a mere copy would."""
    address = found.untyped_storage().data_ptr()
    return found.clone() if address in [each.untyped_storage().data_ptr() for each in given] else found


def _save(ctx: Any, inputs: tuple[str, list[Tensor], list[int]], output: tuple[Tensor, ...]) -> None:
    (ctx.spelled, tensors, ctx.sizes), (result, token, _) = inputs, output
    parsed = parsed_call(ctx.spelled)
    places = parsed.places
    ctx.count, ctx.wanted = len(tensors), [*compress(places, parsed.wanted)]
    ctx.kinds = [(tensors[place].shape, tensors[place].dtype, tensors[place].device) for place in ctx.wanted]
    result = result if parsed.operation.needs_result(parsed.wanted) else None
    ctx.save_for_backward(token, result, *(tensors[at] for at in compress(places, parsed.saved)))


def _backward(ctx: Any, gradient: Tensor, *others: Any) -> tuple[Any, ...]:
    token, result, *saved = ctx.saved_tensors
    outlines = [torch.empty((0, *shape), dtype=dtype, device=device) for shape, dtype, device in ctx.kinds]
    found = gradients(ctx.spelled, gradient, result, saved, outlines, token) if outlines else []
    by_place = dict(zip(ctx.wanted, found, strict=True))
    return None, [by_place.get(place) for place in range(ctx.count)], [] if not ctx.sizes else None


call.register_autograd(_backward, setup_context=_save)

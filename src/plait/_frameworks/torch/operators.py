"""The two operators that stand for plait in a compiled graph: `plait::call`, and `plait::gradients` of such a call.

A graph passes only tensors and numbers. So a matrix from outside travels as its handle, and a call's tape as a
*token*: a tensor of one byte, whose memory keeps the tape alive and whose address finds it.
"""

from __future__ import annotations

import ast
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from plait._core.operation import Operation, Spec
from plait._errors import InvalidValueError
from plait._frameworks.tape import Tape
from plait._frameworks.torch.saved_matrix import from_values, reading_instead
from plait._frameworks.torch.tapes import operation_for, run_tape
from plait._matrix.handles import held_by
from plait._matrix.matrix import SparseMatrix, from_view
from plait._runtime.arrays.torch_arrays import NOT_TRACEABLE
from plait._runtime.numbers.sparse_types import named_dtype

# A replay would skip the Python that follows a matrix's new values and builds its plans.
_TAGS = (torch.Tag.cudagraph_unsafe,)

# PyTorch keeps compiled graphs on disk, with the choice of what they save. So each call names the source that chose.
_DESCRIPTIONS = ("_core/operation.py", "_einsum/operation.py", "_frameworks/torch/*.py", "_ops/*.py")


def source_digest(package: Path) -> str:
    files = sorted(file for pattern in _DESCRIPTIONS for file in package.glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


SOURCE = source_digest(Path(__file__).parents[2])


class _TokenMemory(bytearray):
    __slots__ = ("__weakref__", "tape")
    tape: Tape


_tokens = WeakValueDictionary[int, _TokenMemory]()


def _token_for(tape: Tape) -> Tensor:
    memory = _TokenMemory(1)
    memory.tape, token = tape, torch.frombuffer(memory, dtype=torch.uint8)
    _tokens[token.data_ptr()] = memory
    return token


def _tape_of(token: Tensor) -> Tape:
    if (memory := _tokens.get(token.data_ptr())) is None:
        raise InvalidValueError(
            "a hook has copied what a compiled call of plait saved; leave its tensors where they are"
        )
    return memory.tape


class _MatrixFacts(NamedTuple):
    changes: tuple[tuple[str, ...], ...]
    dtype: str
    device: str
    has_tensor: bool


class _Call(NamedTuple):
    name: str
    subscripts: Any
    operands: list[_MatrixFacts | None]
    options: dict[str, Any]
    wanted: list[bool]  # whose gradients
    operation: Operation

    @property
    def saved(self) -> list[bool]:
        """Says whose tensors the wanted gradients need."""
        needed = self.operation.needs(self.wanted)
        return [own and (not facts or facts.has_tensor) for own, facts in zip(needed, self.operands, strict=True)]

    def unpacked(self, tensors: Sequence[Any], sizes: Sequence[int]) -> Iterator[tuple[Any, Any, Any, Sequence[int]]]:
        """Gives for each operand its facts, its tensor, its handle or token, and its rows, columns and entries."""
        rest, numbers = iter(tensors), iter(sizes)
        for facts in self.operands:
            tensor = next(rest) if not facts or facts.has_tensor else None
            token = next(rest) if facts else None
            yield facts, tensor, token, [next(numbers) for _ in range(3 if facts and sizes else 0)]


@lru_cache(1024)
def _parsed(spelled: str) -> _Call:
    name, subscripts, operands, options, wanted, _ = ast.literal_eval(spelled.replace("Ellipsis", "..."))
    operation = operation_for(name, subscripts, [*map(bool, operands)])
    wanted = [own and place not in operation.pattern_only for place, own in enumerate(wanted)]
    facts = [each and _MatrixFacts(*each) for each in operands]
    return _Call(name, subscripts, facts, dict(options), wanted, operation)


def _matrix_of(handle: Tensor) -> SparseMatrix:
    view, products = held_by(handle)
    view.storage.handles[id(handle)] = handle
    return from_view(view, products)


def rebuilt(origin: Tensor, changes: Sequence[tuple[str, ...]], tensor: Tensor | None) -> SparseMatrix:
    """Gives the matrix that a `TracedMatrix` stands for. Call with gradients off."""
    if origin.dtype is torch.uint8:
        pattern = _tape_of(origin).last.pattern
        assert pattern
        matrix = from_values(pattern, tensor)
    else:
        matrix = _matrix_of(origin)
        if tensor is not None and ("with_values",) not in changes:
            matrix = reading_instead(matrix, tensor)
    for change, *arguments in changes:
        if change == "with_values":
            matrix = matrix.with_values(tensor)
        elif change == "times":
            matrix = matrix * (complex(arguments[0]) if "j" in arguments[0] else float(arguments[0]))
        else:
            matrix = matrix._changed(change, *arguments)
    return matrix


def _outline_tensor(shape: Sequence[int] | None) -> Tensor:
    """Gives a tensor that tells the traced code whether the result is a matrix, and of what shape."""
    return torch.empty((0, *(shape or ())), dtype=torch.uint8, device="cpu")


@torch.library.custom_op("plait::call", mutates_args=(), tags=_TAGS)  # type: ignore[untyped-decorator]
def call(spelled: str, tensors: list[Tensor], sizes: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the result or its values, the token, and the outline."""
    parsed = _parsed(spelled)
    with torch.no_grad():
        operands = [
            rebuilt(origin, facts.changes, tensor) if facts else tensor
            for facts, tensor, origin, _ in parsed.unpacked(tensors, sizes)
        ]
        tape, result = run_tape(Tape.forward, parsed.name, parsed.subscripts, operands, parsed.options, parsed.wanted)
        result, pattern = result.contiguous(), tape.last.pattern
    return result, _token_for(tape), _outline_tensor(pattern.shape if pattern else None)


@call.register_fake  # type: ignore[untyped-decorator]
def _(spelled: str, tensors: list[Tensor], sizes: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    if torch.compiler.is_exporting():  # the graph would name matrices of this process
        raise InvalidValueError(NOT_TRACEABLE)
    parsed = _parsed(spelled)
    operands, specs, devices = [*parsed.unpacked(tensors, sizes)], [], defaultdict(list)
    for facts, tensor, _, own in operands:
        dtype = named_dtype(facts.dtype.removeprefix("torch.") if facts else tensor.dtype)
        specs.append(Spec(tuple(own[:2] if facts else tensor.shape), dtype, bool(facts)))
        devices[bool(facts)].append(torch.device(facts.device) if facts else tensor.device)
    # Operands that do not fit are left for the call itself to refuse.
    shape, dtype, is_sparse = parsed.operation.result(specs)
    device = max(devices[is_sparse] or devices[True], key=lambda each: each.type != "cpu")
    empty = partial(torch.empty, dtype=getattr(torch, dtype.name), device=device)
    token = torch.empty(1, dtype=torch.uint8, device="cpu")
    if not is_sparse:
        return empty(shape), token, _outline_tensor(None)
    entries = next((operands[place][3][2] for place in parsed.operation.pattern_only), -1)
    if isinstance(entries, int) and entries < 0:
        entries = torch.library.get_ctx().new_dynamic_size()
    return empty(entries), token, _outline_tensor(shape)


@torch.library.custom_op("plait::gradients", mutates_args=(), tags=_TAGS)  # type: ignore[untyped-decorator]
def gradients(
    spelled: str, gradient: Tensor, result: Tensor | None, saved: list[Tensor], outlines: list[Tensor],
    by_columns: list[bool], token: Tensor,
) -> list[Tensor]:  # fmt: skip
    """For each wanted gradient, an empty tensor has its shape behind a first axis, and `by_columns` its layout."""
    parsed, rest = _parsed(spelled), iter(saved)
    tensors = [next(rest) if is_saved else None for is_saved in parsed.saved]
    with torch.no_grad():
        found: list[Any] = _tape_of(token).backward(tensors, result, gradient, parsed.wanted)
        found = [each.resolve_conj().resolve_neg() for each in compress(found, parsed.wanted)]
        return [*map(_packed, found, by_columns)]


@gradients.register_fake  # type: ignore[untyped-decorator]
def _(
    spelled: str, gradient: Tensor, result: Tensor | None, saved: list[Tensor], outlines: list[Tensor],
    by_columns: list[bool], token: Tensor,
) -> list[Tensor]:  # fmt: skip
    return [*map(_packed, (each.new_empty(each.shape[1:]) for each in outlines), by_columns)]


def _packed(tensor: Tensor, by_columns: bool) -> Tensor:
    return tensor.T.contiguous().T if by_columns else tensor.contiguous()


def _save(ctx: Any, inputs: tuple[str, list[Tensor], list[int]], output: tuple[Tensor, ...]) -> None:
    (ctx.spelled, tensors, ctx.sizes), (result, token, _) = inputs, output
    parsed = _parsed(ctx.spelled)
    places = [place for _, place, _, _ in parsed.unpacked(range(len(tensors)), ())]
    ctx.count, ctx.wanted = len(tensors), [*compress(places, parsed.wanted)]
    ctx.kinds = [(tensors[place].shape, tensors[place].dtype, tensors[place].device) for place in ctx.wanted]
    # The kernels give a transposed operand, such as the V of a sampled product, a transposed gradient.
    ctx.by_columns = [tensors[at].ndim == 2 and statically_known_true(tensors[at].stride(0) == 1) for at in ctx.wanted]
    result = result if parsed.operation.needs_result(parsed.wanted) else None
    ctx.save_for_backward(token, result, *(tensors[at] for at in compress(places, parsed.saved)))


def _backward(ctx: Any, gradient: Tensor, *others: Any) -> tuple[Any, ...]:
    token, result, *saved = ctx.saved_tensors
    outlines = [torch.empty((0, *shape), dtype=dtype, device=device) for shape, dtype, device in ctx.kinds]
    found = gradients(ctx.spelled, gradient, result, saved, outlines, ctx.by_columns, token) if outlines else []
    by_place = dict(zip(ctx.wanted, found, strict=True))
    return None, [by_place.get(place) for place in range(ctx.count)], [] if not ctx.sizes else None


call.register_autograd(_backward, setup_context=_save)

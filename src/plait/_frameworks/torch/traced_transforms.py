"""A call under a transform of `torch.func` that is itself being compiled.

The graph gets the operator `plait::transformed`, which notes the transforms around it. When the graph runs, it enters
them again and calls the step as in eager mode, so it has no rules of its own for gradients or for batches.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import compress
from typing import Any, NoReturn

import torch
from torch import Tensor

from plait._frameworks.tape import Tape
from plait._frameworks.torch import operators, transforms
from plait._frameworks.torch.origins import TAGS, tape_of, token_for
from plait._frameworks.torch.tapes import run_tape
from plait._frameworks.torch.wrapped import is_transforming
from plait._runtime.arrays.torch_arrays import no_forward_mode
from plait._runtime.pytorch import private

Choices = tuple[tuple[bool, ...], ...]  # for each of some nested transforms, whether it follows each tensor

_transforms = private.transforms()
_parsed: Callable[[str], Choices] = lru_cache(1024)(ast.literal_eval)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call(spelled: str, tensors: list[Tensor], sizes: list[int]) -> tuple[Tensor, ...]:
    """The tracer would not take the autograd function through the transforms, so it is told not to look in here.

    Before the results of `plait::call` comes an empty tensor. The tracer reads a new size, such as a sum's `nnz`,
    from the first that has it, and cannot from a mapped one.
    """
    result, token, outline = _Differentiable.apply(_Request(spelled, sizes), *tensors)
    # For the transforms further out, PyTorch turns gradients on again.
    result = result if torch.is_grad_enabled() else result.detach()
    return torch.empty((0, *result.shape[-1:]), device="cpu"), result, token, outline


@dataclass
class _Request:
    """It is no tuple, since PyTorch would look into one."""

    spelled: str
    sizes: Sequence[int] = ()
    wanted: Choices = ()  # of the operands for the first derivative, and of the last one's tensors for each further
    kinds: Sequence[tuple[torch.Size, torch.dtype, torch.device]] = ()  # of the wanted gradients


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """Its backward pass is itself, with one more derivative."""

    generate_vmap_rule = True

    @staticmethod
    def forward(request: _Request, *tensors: Tensor) -> tuple[Tensor, ...]:
        outlines = [torch.empty((0, *shape), dtype=dtype, device=device) for shape, dtype, device in request.kinds]
        return (*transformed(request.spelled, str(request.wanted), "()", [*tensors], [*request.sizes], outlines),)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
        (request, *tensors), wanted = inputs, context.needs_input_grad[1:]
        saved, context.wanted = tensors, wanted
        if not request.wanted:
            parsed = operators.parsed_call(request.spelled)
            parsed = parsed.wanting([at is not None and wanted[at] for at in parsed.places])
            places, wanted = [*compress(parsed.places, parsed.wanted)], parsed.wanted
            context.wanted = [at in places for at in range(len(tensors))]
            saved = [outputs[1], *(tensors[at] for at in compress(parsed.places, parsed.saved))]
            saved += outputs[: parsed.operation.needs_result(wanted)]
        kinds = [(each.shape, each.dtype, each.device) for each in compress(tensors, context.wanted)]
        context.request = replace(request, sizes=(), wanted=(*request.wanted, (*wanted,)), kinds=kinds)
        context.save_for_backward(*saved)

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> NoReturn:
        raise no_forward_mode()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        request = context.request
        given = *context.saved_tensors, *(gradients if len(request.wanted) > 1 else gradients[:1])
        found = iter(_Differentiable.apply(request, *map(transforms.alive, given)) if request.kinds else ())
        return None, *(next(found) if own else None for own in context.wanted)


@torch.library.custom_op("plait::transformed", mutates_args=(), tags=TAGS)  # type: ignore[untyped-decorator]
def transformed(
    spelled: str, wanted: str, mapped: str, tensors: list[Tensor], sizes: list[int], outlines: list[Tensor]
) -> list[Tensor]:
    """Does what `plait::call` does, or gives the gradients that are `wanted`. Each `mapped` axis comes first."""
    parsed, depth, tapes = operators.parsed_call(spelled), len(_parsed(mapped)), list[Tape]()

    def forward(*own: Tensor) -> list[Tensor]:
        operands = parsed.rebuilt(own)
        tape, result = run_tape(_one_step, parsed.name, parsed.subscripts, operands, parsed.options, [False])
        tapes.append(tape)
        return [result]

    function = partial(_derivative, spelled, _parsed(wanted)) if outlines else forward
    for chosen in _parsed(mapped):
        function = torch.func.vmap(function, (*(0 if each else None for each in chosen),))
    with _transforms.as_outside_an_operator(), torch.no_grad():
        found = [each.detach().resolve_conj().resolve_neg() for each in function(*tensors)]
        if not outlines:
            pattern = tapes[0].last.pattern
            result = parsed.laid_out(found[0], pattern is not None, depth)
            return [result, token_for(tapes[0]), operators.outline_tensor(pattern.shape if pattern else None)]
        return [operators.apart_from([*tensors, *found[:at]], each.contiguous()) for at, each in enumerate(found)]


def _one_step(tape: Tape, operands: Sequence[Any]) -> Tensor:
    """A tape that wants no gradient has one step. It could not keep an intermediate beyond `vmap`."""
    return transforms.apply(tape.last, operands) if is_transforming() else tape.forward(operands)


def _derivative(spelled: str, wanted: Choices, *tensors: Tensor) -> list[Tensor]:
    """The tensors are those that `_Differentiable` has saved, and then the gradients of its results."""
    if len(wanted) == 1:
        parsed, (token, *saved, gradient) = operators.parsed_call(spelled).wanting(wanted[0]), tensors
        operands = [saved.pop(0) if is_saved else None for is_saved in parsed.saved]
        return [*compress(tape_of(token).backward(operands, next(iter(saved), None), gradient, wanted[0]), wanted[0])]
    chosen = wanted[-1]

    def lower(*varied: Tensor) -> list[Tensor]:
        rest = iter(varied)
        own = [next(rest) if is_varied else each for each, is_varied in zip(tensors, chosen, strict=False)]
        return _derivative(spelled, wanted[:-1], *own)

    is_recorded = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_recorded):
        return [*torch.func.vjp(lower, *compress(tensors, chosen))[1]([*tensors[len(chosen) :]])]


@transformed.register_fake  # type: ignore[untyped-decorator]
def _(
    spelled: str, wanted: str, mapped: str, tensors: list[Tensor], sizes: list[int], outlines: list[Tensor]
) -> list[Tensor]:
    if outlines:
        return [each.new_empty(each.shape[1:]) for each in outlines]
    counts = []
    for chosen in reversed(_parsed(mapped)):
        counts.append(tensors[chosen.index(True)].shape[0])
        tensors = [each.new_empty(each.shape[1:]) if own else each for each, own in zip(tensors, chosen, strict=True)]
    return [*operators.fake_call(spelled, tensors, sizes, counts)]


@transformed.register_vmap  # type: ignore[untyped-decorator]
def _(
    facts: Any, axes: Sequence[Any], spelled: str, wanted: str, mapped: str, tensors: list[Tensor], sizes: list[int],
    outlines: list[Tensor],
) -> tuple[list[Tensor], list[int | None]]:  # fmt: skip
    tensors = [each if axis is None else each.movedim(axis, 0) for each, axis in zip(tensors, axes[3], strict=True)]
    mapped = str((*_parsed(mapped), (*(axis is not None for axis in axes[3]),)))
    outlines = [each.new_empty((0, facts.batch_size, *each.shape[1:])) for each in outlines]
    return transformed(spelled, wanted, mapped, tensors, sizes, outlines), [0] * len(outlines) or [0, None, None]

"""Calls that are under one of `torch.func`'s transforms, but have nothing that it follows. They run as ever."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait._core.plan import Plan
from plait._frameworks.step import Options
from plait._frameworks.torch.wrapped import any_transformed, is_transformed, is_transforming, is_wrapper, suspended
from plait._matrix.building.foreign import is_foreign_sparse
from plait._runtime.arrays import framework_of
from plait._runtime.arrays.torch_arrays import transformed
from plait._runtime.numbers.scalars import NUMBERS
from plait._runtime.pytorch.private import transforms

_transforms = transforms()
_INERT = (
    *NUMBERS,
    str,
    slice,
    range,
    type,
    type(None),
    type(...),
    PurePath,
    np.generic,
    np.dtype,
    torch.dtype,
    torch.device,
)


def unwrapped(given: Any) -> Any:
    """Takes the wrappers off a tensor that no transform follows, such as one that was merely made inside `grad`."""
    if type(given) in (list, tuple):
        return type(given)(map(unwrapped, given))
    if not isinstance(given, Tensor) or not is_wrapper(given):
        return given
    *wrappers, plain = _transforms.layers(given)
    may_have_tangent = _transforms.in_forward_mode() and (given.is_floating_point() or given.is_complex())
    is_constant = all(_transforms.is_for_gradients(each) and not each.requires_grad for each in wrappers)
    return plain if is_constant and not may_have_tangent else given


def is_constant(given: Any) -> bool:
    """A generator, a module, an operator or a solver's plan is not, since its code may use a wrapper."""
    if type(given) in (list, tuple):
        return all(map(is_constant, given))
    if is_transformed(given) or isinstance(given, Plan | torch.nn.Module):
        return False
    if isinstance(given, np.ndarray):
        return not given.dtype.hasobject
    is_own = type(given).__module__.startswith("plait.")
    return is_own or isinstance(given, _INERT) or bool(framework_of(given)) or is_foreign_sparse(given)


def on_constants(function: Callable[..., Any], arguments: Sequence[Any], options: Options) -> Any:
    """Calls a function as if there were no transform, if it has only constants. Otherwise it must cope, or refuse."""
    if not is_transforming():
        return function(*arguments, **options)
    own, named = unwrapped([*arguments]), {name: unwrapped(each) for name, each in options.items()}
    if is_constant([*own, *named.values()]):
        return on_plain_tensors(function, arguments, options)
    return function(*own, **named)


def on_plain_tensors(function: Callable[..., Any], arguments: Sequence[Any], options: Options) -> Any:
    """Calls a function as if there were no transform, and refuses an argument that one follows."""
    if not is_transforming():
        return function(*arguments, **options)
    given = [*arguments, *options.values()]
    plain = unwrapped(given)
    if any_transformed([*plain, options.get("out")]):  # a wrapper would not hear of the writing
        raise transformed()
    result = suspended(function, *plain[: len(arguments)], **dict(zip(options, plain[len(arguments) :], strict=True)))
    if not isinstance(result, Tensor):
        return result
    for before, now in zip(given, plain, strict=True):
        if result is now:
            return before
    return result.clone()  # `grad` lets a function change in place only the tensors that were made under it

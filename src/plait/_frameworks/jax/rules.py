"""What the primitive is under each of JAX's transforms."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from itertools import compress
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

from plait._core.operation import Spec
from plait._einsum.operation import Contraction
from plait._errors import InvalidValueError
from plait._frameworks.batching import Mapped
from plait._frameworks.cuts import tape_for_einsum
from plait._frameworks.jax.changes import stamped
from plait._frameworks.jax.ffi import custom_call, register_lowering
from plait._frameworks.jax.running import Runner, Site, by_columns
from plait._frameworks.jax.step import PRIMITIVE, JaxStep, default_device
from plait._runtime.arrays import describe, jax_kind
from plait._runtime.hook import is_jax_tracing
from plait._runtime.jax_private import varies_over_devices
from plait._runtime.places import Place


def _describe_result(*avals: Any, step: JaxStep) -> Any:
    if any(map(varies_over_devices, avals)):
        raise InvalidValueError(
            "plait does not tell shard_map over which devices a result varies; pass check_vma=False"
        )
    for mesh in (each.sharding.mesh for each in avals if not each.sharding.mesh.empty):  # each device has it whole
        return step.result.update(sharding=jax.NamedSharding(mesh, jax.P(*[None] * step.result.ndim)))
    return step.result


def _evaluate(*arrays: Any, step: JaxStep) -> Any:
    """Runs the step outside `jit`. Nothing is compiled, and so nothing is kept."""
    arrays = tuple(map(jax.numpy.asarray, arrays))
    given = [describe(each, "an operand") for each in arrays]
    committed = [dense for dense in given if dense.source.committed]
    place = Place.on(committed[0].device if committed else default_device())
    with place.allocating("a call under one of JAX's transforms"):
        runner, read = Runner(step, place, repeats=False), [*map(place.fetch, given)]
        out = place.result(step.output.shape, step.output.dtype)
        try:
            if out.size:
                runner.run(read, runner.operands(read), out)
        finally:
            place.wait()  # JAX may overwrite a donated array
        if not place.gpu and not committed:  # JAX may then move it to any device, as it does its own results
            return jax.numpy.asarray(out, step.result.dtype)
        kind = committed[0] if committed else jax_kind(place.device, out.dtype)
        return kind.framework.adopt(out, kind).astype(step.result.dtype)


def _layout(spec: Spec, is_by_columns: bool) -> tuple[int, ...] | None:
    """Lists the axes from the innermost on."""
    rank = len(spec.shape)
    return (rank - 2, rank - 1, *reversed(range(rank - 2))) if is_by_columns else None


def _lower(platform: str, context: Any, *values: Any, step: JaxStep) -> Sequence[Any]:
    shape, dtype, _ = step.output
    if 0 in shape:
        return [mlir.ir_constant(np.zeros(shape, step.result.dtype))]
    *of_inputs, of_output = map(_layout, (*step.inputs, step.output), by_columns(step))
    computed = context.replace(avals_out=[jax.core.ShapedArray(shape, dtype)])
    layouts = {"operand_layouts": of_inputs, "result_layouts": [of_output]}
    (result,) = custom_call(Site(step), platform, computed, values, **layouts)
    if dtype == step.result.dtype:
        return [result]
    return [stablehlo.convert(mlir.ir.RankedTensorType.get(shape, mlir.dtype_to_ir_type(step.result.dtype)), result)]


def _transpose(gradient: Any, *arrays: Any, step: JaxStep) -> Sequence[Any]:
    """A step is linear in the operands that are undefined here, so their gradients need none of them."""
    if type(gradient) is ad.Zero:
        return [None] * len(arrays)
    wanted = [*map(ad.is_undefined_primal, arrays)]

    def gradients(gradient: Any, *known: Any) -> list[Any]:
        return step.gradients(known, (), None, gradient, wanted)

    given = gradient, *(None if own else each for each, own in zip(arrays, wanted, strict=True))
    if is_jax_tracing():
        return gradients(*given)
    # The calls must be steps here too, which run on JAX's device and give its precision.
    found = iter(jaxpr_as_fun(jax.make_jaxpr(gradients)(*given))(*jax.tree.leaves(given)))
    return [next(found) if own else None for own in wanted]


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, step: JaxStep) -> tuple[Any, Any]:
    """The derivative is the transpose of the operation's gradients, which are steps themselves."""
    wanted = [
        type(each) is not ad.Zero and place not in step.operation.without_gradient
        for each, place in zip(tangents, step.places, strict=True)
    ]
    if found := _through_intermediates(step, arrays, tangents, wanted):
        return found
    result = step(*arrays)
    if not any(wanted):
        return result, jax.numpy.zeros_like(result)

    def gradients(gradient: Any) -> list[Any]:
        return [each for each in step.gradients(arrays, (), result, gradient, wanted) if each is not None]

    (tangent,) = jax.linear_transpose(gradients, step.result)([*compress(tangents, wanted)])
    return result, stamped(tangent, step.held)


def _through_intermediates(step: JaxStep, arrays: Sequence[Any], tangents: Sequence[Any], wanted: list[bool]) -> Any:
    """Differentiates a contraction in several steps, if it has intermediates that are worth keeping."""
    if not isinstance(step.operation, Contraction) or len(step.shapes) < 3:
        return None
    of_operands = [bool(each) for each in step.by_operand(wanted)]
    with jax.core.eval_context():
        tape = tape_for_einsum(JaxStep, step.operation, step.operands_for(arrays), step.all_options, of_operands)
    if len(tape.steps) == 1:
        return None

    def run(*own: Any) -> Any:
        given = dict(zip(compress(range(len(arrays)), wanted), own, strict=True))
        return tape.forward(step.operands_for([given.get(at, each) for at, each in enumerate(arrays)]))

    return jax.jvp(run, [*compress(arrays, wanted)], [*compress(tangents, wanted)])


def _map(arrays: Sequence[Any], axes: Sequence[int | None], *, step: JaxStep) -> tuple[Any, int]:
    size = next(array.shape[axis] for array, axis in zip(arrays, axes, strict=True) if axis is not None)

    def run(own: Sequence[Any], operation: Any = None, **options: Any) -> Any:
        inner = JaxStep(operation, operation, options) if operation else copy(step)
        return inner.run(step.operands_for([own[place] for place in step.places]))

    members = step.operands_for([jax.ShapeDtypeStruct(each.shape, each.dtype) for each in step.inputs])
    mapped = Mapped(step, members, step.by_operand(arrays), step.by_operand(axes), size, run)
    if found := mapped.in_one_call():
        return found
    by_operand = mapped.in_front()
    in_front = [by_operand[place] for place in step.places]

    def one_member(own: Sequence[Any]) -> Any:
        return step(*(whole if axis is None else each for each, whole, axis in zip(own, in_front, axes, strict=True)))

    of_members = [None if axis is None else each for each, axis in zip(in_front, axes, strict=True)]
    if size and not is_jax_tracing():  # JAX's cache would keep a compiled loop, and so its matrices
        return jax.numpy.stack([one_member(jax.tree.map(itemgetter(at), of_members)) for at in range(size)]), 0
    return jax.lax.map(one_member, of_members), 0


PRIMITIVE.def_abstract_eval(_describe_result)
PRIMITIVE.def_impl(_evaluate)
ad.primitive_jvps[PRIMITIVE] = _jvp
ad.primitive_transposes[PRIMITIVE] = _transpose
batching.primitive_batchers[PRIMITIVE] = _map
register_lowering(PRIMITIVE, _lower)

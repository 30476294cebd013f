"""What is refused as JAX traces, what goes wrong as it runs, and a JAX that does not fit."""

import _thread
import shutil
import subprocess
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse.linalg

import plait
from plait import linalg
from plait._frameworks.jax import ffi
from tests.helpers import SMALL, refused

REFUSED = {
    "does not fit": (ValueError, lambda a, x: a @ x[1:]),
    "needs a square matrix": (ValueError, lambda a, x: linalg.solve(a, x[1:])),
    "which triangle": (ValueError, lambda a, x: plait.triangular_solve(a, x)),
    "is none of 'auto'": (ValueError, lambda a, x: linalg.solve(a, x, method="newton")),
    "backend='best'": (ValueError, lambda a, x: plait.multiply(a, x, backend="best")),
    "unexpected keyword argument 'size'": (TypeError, lambda a, x: plait.multiply(a, x, size=1)),
    "takes no out=": (TypeError, lambda a, x: plait.multiply(a, x, out=np.ones(3))),
    "takes real numbers": (TypeError, lambda a, x: plait.multiply(a, 1j * x, reduce="max")),
    "rtol must be known": (TypeError, lambda a, x: linalg.solve(a, x, rtol=x[0])),
    "takes a sparse matrix": (TypeError, lambda a, x: linalg.solve(SMALL, x)),
    "one of plait's own": (
        TypeError,
        lambda a, x: linalg.solve(a, x, preconditioner=scipy.sparse.linalg.aslinearoperator(SMALL)),
    ),
    "takes one matrix": (TypeError, lambda a, x: linalg.solve(a.with_values(jnp.ones((2, 5))), x)),
    "since a pattern must be known": (TypeError, lambda a, x: (x[0] * a).prune(1)),
    "array that is traced": (TypeError, lambda a, x: linalg.cg(a, x)),
    "that is traced. Under jit": (TypeError, lambda a, x: a.set_values(jnp.ones(5) * x[0])),
    "do the rest outside": (TypeError, lambda a, x: plait.plan(plait.multiply, x[0] * a, np.ones(3))),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_mistake_is_refused_as_it_is_traced(message):
    kind, function = REFUSED[message]
    with refused(kind, message):
        jax.make_jaxpr(lambda x: function(plait.matrix(SMALL), x))(np.ones(3, "float32"))


def test_an_error_inside_a_call_is_raised(place):
    a, b = place.matrix(SMALL), jnp.ones(3)
    lower = jax.jit(lambda values: plait.triangular_solve(a.with_values(values).triangle("lower"), b))
    whole = jax.jit(lambda values: linalg.solve(a.with_values(values), b, preconditioner=None))
    for function, message in ((lower, "diagonal entry of row 0"), (whole, "did not reach a residual")):
        assert np.isfinite(function(jnp.arange(1.0, 6))).all()
        with pytest.raises(Exception, match=f"plait: .*{message}"):
            function(jnp.zeros(5)).block_until_ready()
        assert np.isfinite(function(jnp.arange(1.0, 6))).all()
    with pytest.raises(linalg.ConvergenceError):
        jax.grad(lambda b: linalg.solve(0 * a, b, preconditioner=None).sum())(b)


def test_one_of_plaits_preconditioners(place):
    a = place.matrix(SMALL)
    gradient = jax.jit(jax.grad(lambda b: linalg.solve(a, b, preconditioner=linalg.jacobi(a)).sum()))(jnp.ones(3))
    assert np.allclose(gradient, np.linalg.solve(SMALL.T, np.ones(3)))


def test_the_users_code_may_lead_to_another_call():
    a, seen = plait.matrix(SMALL, dtype="float32"), []
    with jax.default_device(jax.devices("cpu")[0]):
        inner = jax.jit(a.matvec).lower(x := jnp.ones(3)).compile()
        jax.jit(lambda b: linalg.solve(a, b, progress=lambda *_: seen.append(inner(x))))(x).block_until_ready()
    assert seen[0].tolist() == [3, 3, 9]


def test_ctrl_c_ends_a_loop(place):
    """It mostly comes between two calls, and so is met at the very start of the next."""
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    a = place.matrix(np.eye(3))
    loop = jax.jit(lambda count, x: jax.lax.fori_loop(0, count, lambda _, x: a @ x + 1, x))
    assert loop(2, jnp.zeros(3)).tolist() == [2] * 3
    for _ in range(5):
        threading.Timer(0.02, _thread.interrupt_main).start()
        with pytest.raises(BaseException) as raised:
            loop(300_000, jnp.zeros(3)).block_until_ready()
        assert "KeyboardInterrupt" in raised.exconly()
    assert loop(2, jnp.zeros(3)).tolist() == [2] * 3


def test_a_jax_that_does_not_fit_is_named(monkeypatch, tmp_path):
    (header := tmp_path / "xla/ffi/api/c_api.h").parent.mkdir(parents=True)
    header.write_text("#define XLA_FFI_API_MAJOR 1\n")
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: tmp_path)
    monkeypatch.setattr(ffi, "target_for", ffi.target_for.__wrapped__)
    with refused(ValueError, f"JAX {jax.__version__} is too new.*major version 1"):
        jax.jit(plait.matrix(SMALL).matvec)(np.ones(3))
    monkeypatch.setattr(jax, "__version__", "0.5.3")
    with refused(ValueError, r"needs JAX 0\.9 or later to run under jit, grad and vmap, but this is 0\.5\.3"):
        jax.jit(plait.matrix(SMALL).matvec)(np.ones(3))


WORDS = {
    "CallFrame": {
        "extension_start": ffi.EXTENSION, "api": ffi.API, "ctx": ffi.CONTEXT, "args.size": ffi.OPERAND_COUNT,
        "args.args": ffi.OPERANDS, "rets.size": ffi.RESULT_COUNT, "rets.rets": ffi.RESULTS,
        "attrs.attrs": ffi.ATTRIBUTES,
    },
    "Api": {
        "XLA_FFI_Error_Create": ffi.CREATE_ERROR, "XLA_FFI_Stream_Get": ffi.GET_STREAM,
        "XLA_FFI_DeviceOrdinal_Get": ffi.GET_DEVICE,
    },
    "Buffer": {"data": ffi.DATA},
    "Scalar": {"value": ffi.VALUE},
    "Metadata": {"api_version.major_version": ffi.VERSION, "api_version.minor_version": ffi.VERSION + 0.5},
    "Metadata_Extension": {"metadata": ffi.METADATA},
    "Error_Create_Args": {"message": ffi.ErrorArguments.message.offset / 8, "errc": ffi.ErrorArguments.code.offset / 8},
    "Stream_Get_Args": {"stream": ffi.StreamArguments.stream.offset / 8},
    "DeviceOrdinal_Get_Args": {"device_ordinal": ffi.DeviceArguments.ordinal.offset / 8},
}  # fmt: skip


@pytest.mark.skipif(not shutil.which("gcc"), reason="no gcc")
def test_the_fields_are_where_xlas_header_has_them():
    lines = ['#include "xla/ffi/api/c_api.h"']
    for name, fields in WORDS.items():
        for field, word in fields.items():
            lines.append(f'_Static_assert(offsetof(struct XLA_FFI_{name}, {field}) == {int(8 * word)}, "{field}");')
    command = ["gcc", "-fsyntax-only", "-xc", "-I", jax.ffi.include_dir(), "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

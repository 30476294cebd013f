"""Plans of contractions with block tensors, and solvers on them."""

import numpy as np
import pytest

import plait
from plait import BlockTensor, linalg
from tests.blocks.helpers import assert_blocks, dense, random_tensor, tensors_for
from tests.emulator import not_emulated
from tests.helpers import host

BOND, SPIN = {0: 3, 1: 6, 2: 2}, {0: 1, 1: 1}
SECTORS = {**dict.fromkeys("abcde", BOND), **dict.fromkeys("stuv", SPIN), **dict.fromkeys("xyz", SPIN | {1: 2})}
HAMILTONIAN = "astb,axc,xyus,yzvt,bzd->cuvd"


@pytest.mark.parametrize("limit", [None, 6000])
@pytest.mark.parametrize("constants", [[], [1, 2, 3, 4], [0, 2, 3], [0, 1, 2, 3, 4]])
def test_constants_are_copied_in(anywhere, rng, constants, limit):
    operands = tensors_for(rng, HAMILTONIAN, SECTORS, anywhere.device, "complex128")
    operands[2], operands[3] = operands[2].conj(), anywhere.array(dense(operands[3]).real)
    given = [each.copy() for each in operands]
    with anywhere.plan(HAMILTONIAN, *given, constants=constants, memory_limit=limit, alpha=2) as plan:
        for place in constants:
            (given[place] if place == 3 else given[place]._stored)[...] = np.nan
        for _ in range(4):
            operands = [each if place in constants else -each for place, each in enumerate(operands)]
            found = plan(*(each for place, each in enumerate(operands) if place not in constants))
            assert_blocks(found, HAMILTONIAN, *operands, alpha=2)
        assert ("Slices: none" in plan.explain()) == (limit is None)
        assert plan.workspace_bytes > 0
    assert plan.workspace_bytes == 0
    with pytest.raises(ValueError, match="closed"):
        plan(*given[len(constants) :])


def test_explain_gives_each_step(anywhere, rng):
    operands = tensors_for(rng, "ab,bc,cd", SECTORS, anywhere.device, fill=1)
    with anywhere.plan("ab,bc,cd->ad", *operands, constants=[1, 2]) as plan:
        assert plan.backend == ("native" if anywhere.on_gpu else "numpy")
        for part in ["Constants: 2, held as 1", "shape (11, 11), 9 blocks", "Flops: 2.66e+03", "27 products for 9"]:
            assert part in plan.explain()


def test_a_plan_takes_conjugates_and_any_out_but_no_other_layout(anywhere, rng):
    a, b = tensors_for(rng, "ab,bc", SECTORS, anywhere.device, "complex128", fill=0.5)
    out = random_tensor(rng, [BOND, BOND], anywhere.device, "complex128", fill=1).transpose()
    old = dense(out).copy()
    with anywhere.plan("ab,bc->ac", a, b) as plan:
        assert plan(a.conj(), b, out=out, beta=1j) is out
        assert_blocks(out, "ab,bc->ac", a.conj(), b, beta=1j, old=old)
        assert_blocks(plan(a, b, alpha=anywhere.array(0.5)), "ab,bc->ac", a, b, alpha=0.5)
        for kind, message, arguments in [
            (ValueError, "another order", (a.transpose(), b)),
            (TypeError, "this is a dense array", (a.data, b)),
            (TypeError, "is float64", (a, b.with_data(b.data.real))),
        ]:
            with pytest.raises(kind, match=message):
                plan(*arguments)


def test_a_solver_iterates_on_the_data(anywhere, rng):
    """The operand is transposed, so the result's own layout would be another."""
    h = random_tensor(rng, [BOND, BOND], anywhere.device, fill=1)
    h, x = h + h.transpose(), random_tensor(rng, [SPIN, BOND], anywhere.device, fill=1).transpose()
    with anywhere.plan("ab,bs->as", h, x, constants=[0]) as plan:
        values, vectors = linalg.eigsh(plan, k=1, which="SA", v0=x.data)
        solution = x.with_data(linalg.solve(plan, x.data, rtol=1e-12))
    assert host(values)[0] == pytest.approx(np.linalg.eigvalsh(dense(h))[0])
    state = dense(x.with_data(vectors[:, 0]))
    np.testing.assert_allclose(dense(h) @ state, host(values)[0] * state, atol=1e-10)
    np.testing.assert_allclose(dense(h) @ dense(solution), dense(x), atol=1e-9)

    part = BlockTensor.from_blocks({(0, 0): np.ones((3, 1))}, anywhere.device)
    with anywhere.plan("ab,bs->as", h, part, constants=[0]) as plan, pytest.raises(ValueError, match=r"block \(1, 0\)"):
        linalg.eigsh(plan, k=1, v0=part.data)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["native", pytest.param("cublas", marks=not_emulated)])
def test_a_plan_enters_a_graph_and_a_single_call_refuses(rng, cupy, backend):
    subscripts = "ab,bc,cd,de,ex,xy->ay"
    operands = tensors_for(rng, subscripts, SECTORS, "cuda", fill=0.8)
    out = plait.einsum(subscripts, *operands)
    stream = cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    with plait.plan(plait.einsum, subscripts, *operands, backend=backend) as plan, stream:
        stream.begin_capture()
        plan(*operands, out=out, alpha=3)
        for attempt in (lambda: plait.einsum(subscripts, *operands, out=out), lambda: plan(*operands)):
            with pytest.raises(ValueError, match="cannot be captured"):
                attempt()
        graph = stream.end_capture()
        operands[0].data[:] += 1
        graph.launch(stream)
        stream.synchronize()
        assert_blocks(out, subscripts, *operands, alpha=3)


@pytest.mark.gpu
def test_streams_take_turns_in_a_plan(rng, cupy):
    operands = tensors_for(rng, "ab,bc,cd", SECTORS, "cuda")
    streams, found = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)], []
    cupy.cuda.Device().synchronize()
    with plait.plan(plait.einsum, "ab,bc,cd->ad", *operands) as plan:
        for stream in streams:
            with stream:
                found += [plan(*operands), plait.einsum("ab,bc,cd->ad", *operands)]
    cupy.cuda.Device().synchronize()
    for each in found:
        assert_blocks(each, "ab,bc,cd->ad", *operands)


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_a_solver_refuses_a_plan_that_would_round_its_vectors(rng, dtype):
    h = random_tensor(rng, [BOND, BOND], fill=1)
    for operands in [(h, h.with_data(h.data.astype(dtype))), (dense(h), dense(h).astype(dtype))]:
        with pytest.raises(TypeError, match="would be rounded"):
            linalg.eigsh(plait.plan(plait.einsum, "ab,bc->ac", *operands, constants=[0]), k=1)

"""Plans, orders and memory of contractions with sparse operands."""

import gc
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse

import plait
from tests.helpers import Tracking, both_ways, capturing, host, keep_busy, pool_forbidden, refused, run_python
from tests.tensor.helpers import scrambled
from tests.tensor.sparse.helpers import (
    NAMED,
    assert_mixed,
    dense_only,
    einsum,
    mixed_operands,
    placed,
    random_mixed_expression,
    unequal_extents,
)


def plan_for(subscripts, *operands, **options):
    return plait.plan(plait.einsum, subscripts.lower(), *operands, **options)


def steps_of(plan):
    return re.findall(r"^  \d+\. (\S+): ([^,;]+)", plan.explain(), re.MULTILINE)


def with_new_values(rng, sources):
    return [each * rng.uniform(1, 2) if scipy.sparse.issparse(each) else np.asarray(each + 1) for each in sources]


@pytest.mark.parametrize("subscripts", NAMED)
def test_a_plan_follows_new_values_and_takes_other_strides(place, rng, subscripts):
    sources = mixed_operands(rng, subscripts, unequal_extents(subscripts))
    operands = placed(place, sources)
    with plan_for(subscripts, *operands) as plan:
        first, later = plan(*dense_only(operands)), with_new_values(rng, sources)
        for operand, source in zip(operands, later, strict=True):
            if isinstance(operand, plait.SparseMatrix):
                operand.set_values(source.data)
        others = [scrambled(rng, place.xp, each, writable=True) for each in later if isinstance(each, np.ndarray)]
        second = plan(*others)
        out = second if isinstance(second, plait.SparseMatrix) else scrambled(rng, place.xp, host(second), True)
        plan(*others, out=out, beta=2)
    assert_mixed(first, subscripts, sources)
    assert_mixed(out, subscripts, later, alpha=3)


@pytest.mark.parametrize("subscripts", NAMED)
@pytest.mark.parametrize("has_out", [False, True])
def test_repeated_calls_on_the_same_memory_read_it_anew(place, rng, subscripts, has_out):
    sources = mixed_operands(rng, subscripts, unequal_extents(subscripts))
    operands = placed(place, sources)
    weights = first_matrix(operands).values.copy()
    operands = [each.with_values(weights) if each is first_matrix(operands) and has_out else each for each in operands]
    with plan_for(subscripts, *operands, alpha=-2, tune=False) as plan:
        out = plan(*dense_only(operands)) if has_out and not subscripts.endswith(">") else None
        for _ in range(5):
            sources = with_new_values(rng, sources)
            for operand, source in zip(operands, sources, strict=True):
                if not isinstance(operand, plait.SparseMatrix):
                    operand[...] = place.array(source)
                elif operand is first_matrix(operands) and has_out:
                    weights[...] = place.array(source.data)
                else:
                    operand.set_values(source.data)
            assert_mixed(plan(*dense_only(operands), out=out), subscripts, sources, alpha=-2)


def first_matrix(operands):
    return next(each for each in operands if isinstance(each, plait.SparseMatrix))


def test_the_order_counts_entries_and_not_shapes(place, rng):
    def first_step(density, **extents):
        operands = placed(place, mixed_operands(rng, "IJ,jk,kl->il", extents, density=density))
        return steps_of(plan_for("IJ,jk,kl->il", *operands, tune=False))[0][0].partition("->")[2]

    assert first_step(0.05, i=600, j=600, k=64, l=4) == "jl"
    assert first_step(0.05, i=600, j=600, k=4, l=64) == "ik"
    # The same shapes, where the matrix is cheap to apply and then dear.
    assert first_step(0.001, i=60, j=2000, k=64, l=16) == "ik"
    assert first_step(1, i=60, j=2000, k=64, l=16) == "jl"


@pytest.mark.parametrize(
    ("subscripts", "kinds"),
    [
        ("IJ,jk->ik", ["a sparse matrix times a dense array"]),
        ("IJ,JK->ik", ["a product of two sparse matrices"]),
        ("IJ,ik,jk->ij", ["a sampled product", "a product of each entry's values"]),
        ("IJ,JK,IK->ik", ["a masked product", "a product of each entry's values"]),
        ("IJ,ajb->aib", ["a sparse matrix times each of several dense arrays"]),
    ],
)
def test_the_steps_are_the_sparse_operations(place, rng, subscripts, kinds):
    extents = {**dict.fromkeys("ijk", 200), "a": 2, "b": 16}
    with plan_for(subscripts, *placed(place, mixed_operands(rng, subscripts, extents, density=0.1))) as plan:
        assert [kind for _, kind in steps_of(plan)] == kinds
        assert plan.backend in (["scipy", "threads"] if place.device == "cpu" else ["native", "cusparse"])
        assert all(
            word in plan.explain() for word in ("Order: by stored entries", "Flops", "Peak memory", "Slices: none")
        )


@pytest.mark.parametrize("optimize", ["auto", [(1, 2), (0, 1)]])
def test_a_quadratic_form_is_a_product_and_a_dot(place, rng, optimize):
    operands = placed(place, mixed_operands(rng, "i,IJ,j->", 500))
    kinds = [kind for _, kind in steps_of(plan_for("i,ij,j->", *operands, optimize=optimize))]
    assert kinds == ["a sparse matrix times a dense array", "a dense contraction"]


def test_the_order_sees_a_full_column(place):
    size = 3000
    one, three = (scipy.sparse.hstack([np.ones((size, k)), scipy.sparse.csr_array((size, size - k))]) for k in (1, 3))
    with plan_for("ij,jk,kl->il", *placed(place, [one, one.T, three]), tune=False) as plan:
        assert plan.workspace_bytes < 100 * size
        assert set(host(plan().values)) == {size}


@pytest.mark.parametrize("subscripts", ["IJ,j->", "IJ,i->", "IJ,jk->k"])
def test_summing_a_matrix_takes_no_memory_for_each_entry(place, rng, subscripts):
    sources = mixed_operands(rng, subscripts, {"i": 500, "j": 500, "k": 2}, density=0.9)
    assert_mixed(einsum(False, subscripts, *placed(place, sources), memory_limit=100_000), subscripts, sources)


def test_a_limit_bounds_the_copies_that_scipy_makes(rng):
    a, x = plait.matrix(scipy.sparse.eye_array(20_000)), np.ones((20_000, 64), "float32")
    out = np.zeros(x.shape)
    plait.einsum("ij,jk->ik", a, x[:, :2])
    tracemalloc.start()
    plait.einsum("ij,jk->ik", a, x, out=out, memory_limit=2_000_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (out.min(), peak < 2_200_000) == (1, True)


def test_the_result_takes_the_kind_of_the_calls_operands(place, rng):
    torch = pytest.importorskip("torch")
    a, m, v = placed(place, mixed_operands(rng, "IJ,jk,k", 4))
    with plan_for("ij,jk,k->i", a, m, v, constants=[1]) as plan:
        assert isinstance(plan(torch.as_tensor(v)), torch.Tensor) == (place.device == "cpu")  # the first on a GPU leads
        assert isinstance(plan(v), place.xp.ndarray)


def test_constants_are_copied_in_and_contracted_once(place, rng):
    subscripts = "IJ,JK,kl,lm,mn->in"
    sources = mixed_operands(rng, subscripts, 30)
    a, b, x, v, w = placed(place, sources)
    with plan_for(subscripts, a, b, x, v, w, constants=[0, 1, 2, 3]) as plan:
        a.set_values(np.zeros(a.nnz))
        x.fill(0)
        assert len(steps_of(plan)) == 1
        for _ in range(2):
            assert_mixed(plan(w), subscripts, sources)


def test_random_constants_and_limits(place, rng):
    for _ in range(100):
        subscripts, extents = random_mixed_expression(rng, extents=(2, 3, 11, 17))
        sources = mixed_operands(rng, subscripts, extents, density=0.2)
        operands, constants = placed(place, sources), [at for at in range(len(sources)) if rng.random() < 0.5]
        variables = dense_only(each for at, each in enumerate(operands) if at not in constants)
        limit = None
        for _ in range(3):
            try:
                plan = plan_for(subscripts, *operands, constants=constants, memory_limit=limit, tune=False)
            except MemoryError:
                break
            for _ in range(2):
                assert_mixed(plan(*variables), subscripts, sources)
            assert plan.workspace_bytes <= (limit or np.inf) or "Flops: 0" in plan.explain()
            limit = max(int(0.7 * plan.workspace_bytes), 1)


@both_ways
@pytest.mark.parametrize("subscripts", ["IJ,jk,kl->il", "IJ,ih,jh,jhk->ihk", "IJ,ik,kl,jl->ij", "IJ,JM,mk,ik->"])
def test_a_limit_slices_the_dense_indices(place, rng, planned, subscripts):
    sources = mixed_operands(rng, subscripts, {"i": 300, "j": 300, "m": 300, "k": 101, "l": 103, "h": 5}, density=0.01)
    operands, reports = placed(place, sources), []
    found = einsum(
        planned, subscripts, *operands, memory_limit=100_000, progress=lambda *report: reports.append(report)
    )
    assert_mixed(found, subscripts, sources)
    assert reports[-1][1] == reports[-1][2] > 2
    assert 0 < plan_for(subscripts, *operands, memory_limit=100_000).workspace_bytes <= 100_000
    with refused(MemoryError, "does not fit memory_limit=500.*never sliced"):
        einsum(planned, subscripts, *operands, memory_limit=500)


def test_what_a_plan_refuses(place, rng):
    a, x = placed(place, mixed_operands(rng, "IJ,jk", 4))
    with plan_for("ij,jk", a, x) as plan:
        with refused(TypeError, r"takes 1 dense operand \(operand 1\), but got 2"):
            plan(a, x)
        with refused(ValueError, r"takes operand 1 of shape \(4, 4\)"):
            plan(x[:, :2])
        with refused(TypeError, "takes out of shape"):
            plan(x, out=x.astype(complex))
        with refused(TypeError, "is complex"):
            plan(x, alpha=1j)
    with refused(ValueError, "closed"):
        plan(x)
    assert (plan.workspace_bytes, "closed" in plan.explain()) == (0, True)


def test_threads_share_a_plan(place, rng):
    subscripts = "IJ,ih,jh,jhk->ihk"
    a, *dense = mixed_operands(rng, subscripts, 12)
    with plan_for(subscripts, *placed(place, [a, *dense])) as plan:

        def work(factor):
            stream = None if place.device == "cpu" else place.xp.cuda.Stream(non_blocking=True)
            own = [factor * each for each in dense]
            for _ in range(10):
                assert_mixed(plan(*own, stream=stream) if not stream else on(stream, own), subscripts, [a, *own])

        def on(stream, own):
            with stream:
                return host(plan(*map(place.array, own)))

        with ThreadPoolExecutor(4) as pool:
            [*pool.map(work, range(1, 5))]


@pytest.mark.gpu
@pytest.mark.parametrize("subscripts", NAMED)
def test_a_plan_can_be_captured(cupy, gpu_target, rng, subscripts):
    sources = mixed_operands(rng, subscripts, unequal_extents(subscripts))
    operands = placed(gpu_target, sources)
    out, later = plait.einsum(subscripts.lower(), *operands), with_new_values(rng, sources)
    with plan_for(subscripts, *operands, out=out, mutable=True, tune=False, backend=gpu_target.backend) as plan:
        with capturing(cupy) as graphs:
            for _ in range(3):  # the last takes the way of a repeated call
                plan(*dense_only(operands), out=out)
        for operand, source in zip(operands, later, strict=True):
            operand.set_values(source.data) if isinstance(operand, plait.SparseMatrix) else operand.set(source)
        graphs[0].launch()
        assert_mixed(out, subscripts, later)


@pytest.mark.gpu
@both_ways
@pytest.mark.parametrize("subscripts", ["IJ,jk,kl->il", "IJ,ih,jh,jhk->ihk", "IJ,JK,KI->", "IJ,JI->i", "IJ,ij->ij"])
def test_a_stream_and_an_allocator(cupy, gpu_target, rng, planned, subscripts):
    sources, stream = mixed_operands(rng, subscripts, 20), cupy.cuda.Stream(non_blocking=True)
    operands, allocator = placed(gpu_target, sources), Tracking(cupy)
    out = plait.einsum(subscripts.lower(), *operands)
    out.set_values(np.zeros(out.nnz)) if isinstance(out, plait.SparseMatrix) else out.fill(0)
    cupy.cuda.Device().synchronize()
    keep_busy(cupy, stream)
    with pool_forbidden(cupy):
        einsum(planned, subscripts, *operands, out=out, stream=stream, allocator=allocator)
    stream.synchronize()
    assert allocator.calls
    assert_mixed(out, subscripts, sources)


@pytest.mark.gpu
@pytest.mark.parametrize("subscripts", ["IJ,j->i", "IJ,i->j", "IJ->i", "IJ->j"])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_a_lone_product_takes_scalars_views_and_its_operand_as_out(cupy, gpu_target, rng, subscripts, dtype):
    source, *dense = mixed_operands(rng, subscripts, 30, dtype)
    a, *operands = placed(gpu_target, [source, *dense])
    sources, options = [3 * source.conj().T, *dense], {"backend": gpu_target.backend, "tune": False}
    with plan_for(subscripts, 3 * a.H, *operands, alpha=2, **options) as plan:
        out = plan(*operands)
        assert_mixed(out, subscripts, sources, alpha=2)
        assert_mixed(plan(*operands, alpha=-1), subscripts, sources, alpha=-1)
        with plan_for(subscripts, 3 * a.H, *operands, out=out, beta=2, **options) as adding:
            assert adding(*operands, out=out) is out
            with refused(ValueError, "out"):
                adding(*operands)
        assert_mixed(out, subscripts, sources, alpha=5)
        with refused(ValueError, "takes out of shape"):
            plan(*operands, out=out[1:])
        assert_mixed(plan(*operands, out=(*operands, out)[0]), subscripts, sources, alpha=2)


@pytest.mark.gpu
@pytest.mark.parametrize("subscripts", ["IJ->i", "IJ->j", "IJ->"])
def test_queued_sums_outlive_their_plan(cupy, gpu_target, rng, subscripts):
    sources, stream = mixed_operands(rng, subscripts, 100), cupy.cuda.Stream(non_blocking=True)
    plan = plan_for(subscripts, *placed(gpu_target, sources), tune=False)
    out = plan()
    out.fill(0)
    cupy.cuda.Device().synchronize()
    keep_busy(cupy, stream)
    plan(out=out, stream=stream)
    del plan
    gc.collect()
    reused = [cupy.zeros(100) for _ in range(200)]  # they take what the pool has got back
    stream.synchronize()
    assert_mixed(out, subscripts, sources)
    assert not any(each.any() for each in reused)


@pytest.mark.gpu
@pytest.mark.parametrize("subscripts", ["IJ,JK->ik", "IJ,IJ->ij", "IJ->ji"])
@pytest.mark.parametrize("constants", [[], [0]])
def test_a_queued_sparse_result_outlives_its_plan(cupy, gpu_target, rng, subscripts, constants):
    sources, stream = mixed_operands(rng, subscripts, 100), cupy.cuda.Stream(non_blocking=True)
    plan = plan_for(subscripts, *placed(gpu_target, sources), constants=constants, alpha=3, tune=False)
    out = plan()
    out.set_values(np.zeros(out.nnz))
    cupy.cuda.Device().synchronize()
    keep_busy(cupy, stream)
    assert plan(out=out, stream=stream) is out
    del plan
    gc.collect()
    reused = [cupy.zeros(size) for size in (100, out.nnz // 2, out.nnz) for _ in range(50)]
    stream.synchronize()
    assert_mixed(out, subscripts, sources, alpha=3)
    assert not any(each.any() for each in reused)


@pytest.mark.gpu
@pytest.mark.parametrize("default_first", [True, False])
def test_the_default_stream_takes_turns_with_another(cupy, rng, default_first):
    subscripts, streams = "i,IJ,j->", [cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)]
    busy, idle = streams if default_first else streams[::-1]
    x, source, y = sources = mixed_operands(rng, subscripts, 50)
    a, x, y, outs = plait.matrix(source, device="cuda"), cupy.asarray(x), cupy.asarray(y), cupy.zeros(2)
    with plan_for(subscripts, x, a, y) as plan:
        cupy.cuda.Device().synchronize()
        keep_busy(cupy, busy)
        plan(x, y, out=outs[0], stream=busy)
        plan(x, y, out=outs[1], stream=idle)
        idle.synchronize()
        assert busy.done
    for out in outs:
        assert_mixed(out, subscripts, sources)


@pytest.mark.gpu
def test_what_cannot_be_captured(cupy):
    a, x = plait.matrix(np.eye(3), device="cuda"), cupy.ones(3)
    out, plan = x.copy(), plan_for("ij,j", a, x)
    with capturing(cupy) as graphs:
        for call in (lambda: plan(x), lambda: plait.einsum("ij,j", a, x, out=out)):
            with refused(ValueError, "cannot be captured"):
                call()
    graphs.clear()  # or the collector might destroy it during a later capture


MILLION_ROWS = """
import resource
import numpy as np, scipy.sparse, plait

size, device = 1_000_000, {device!r}
source = scipy.sparse.diags_array([1.0, 2.0, 3.0], offsets=[-1, 0, 1], shape=(size, size), format="csr")
a, x, t, w = plait.matrix(source, device=device), np.ones((size, 4)), np.ones((2, size, 2)), np.ones((4, 3))
plait.einsum("ij,jk,kl->il", plait.matrix(np.eye(4), device=device), np.ones((4, 4)), w)  # loads all the libraries
if device == "cpu":
    import psutil
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30,) * 2)
else:
    import cupy
    cupy.get_default_memory_pool().set_limit(2**30)

total, square = source.sum(), source @ source
for subscripts, operands, expected in [
    ("ij,jk,kl->il", [a, x, w], 12 * total),
    ("ij,ajb->aib", [a, t], 4 * total),
    ("ij,ik,jk->ij", [a, x, x], 4 * total),
    ("i,ij,j->", [x[:, 0], a, x[:, 0]], total),
    ("ij,ij->", [a, a], (source * source).sum()),
    ("ij,ji->", [a, a], (source * source.T).sum()),
    ("ij->i", [a], total),
    ("ii->i", [a], 2 * size),
    ("ij,jk->ik", [a, a], square.sum()),
    ("ij,jk,ki->", [a, a, a], (square * source.T).sum()),
    ("ij,ih,jh,jh->ih", [a, x, x, x], 4 * total),
]:
    found = plait.einsum(subscripts, *operands)
    assert float((found.values if isinstance(found, plait.SparseMatrix) else found).sum()) == expected, subscripts
sampled_last = plait.einsum("ij,ik,jk->ij", a, x, x, optimize=[(1, 2), (0, 1)])
print(sampled_last.nnz)
"""


@pytest.mark.slow
def test_a_million_rows_fit_a_gigabyte(place):
    """As a dense matrix, the operand would take 8 TB."""
    assert run_python(MILLION_ROWS.format(device=place.device)).split() == ["2999998"]


def test_columns_beyond_any_array(place):
    a = plait.SparseMatrix.from_coo([0, 0, 1], [5, 2**61, 5], [1.0, 2, 3], (4, 2**62), device=place.device)
    assert host(plait.einsum("ij->i", a)).tolist() == [3, 3, 0, 0]
    assert host(plait.einsum("ij,kj,lj->", a, a, a)) == 4**3 + 2**3
    assert host(plait.einsum("ij,kj,lj->ikl", a, a, a))[:2, 0, 0].tolist() == [9, 3]

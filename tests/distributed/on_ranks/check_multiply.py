from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse

import plait
from plait import distributed
from plait.distributed._ranks import exchange
from tests.helpers import (
    DTYPES,
    LAYOUTS,
    VIEWS,
    Tracking,
    assert_product,
    both_ways,
    capturing,
    host,
    keep_busy,
    listed,
    random_sparse,
    random_values,
    refused,
)


def own_rows(world, count):
    """Of three ranks, the middle one has none."""
    bounds = {1: [0, count], 2: [0, count // 3, count], 3: [0, count // 2, count // 2, count]}[world.size]
    return slice(*bounds[world.rank : world.rank + 2])


def random_share(rng, world, count):
    bounds = [0, *sorted(rng.integers(0, count + 1, world.size - 1)), count]
    return [slice(*pair) for pair in pairwise(bounds)][world.rank]


def spread(world, source, device="cpu"):
    return distributed.matrix(source[own_rows(world, source.shape[0])], device=device)


def product(planned, a, x, **options):
    if not planned:
        return distributed.multiply(a, x, **options)
    with plait.plan(distributed.multiply, a, x, tune=False, **options) as plan:
        return plan(a if isinstance(x, distributed.DistributedMatrix) else x, out=options.get("out"))


@both_ways
@pytest.mark.parametrize("width", [(), (3,)], ids=["SpMV", "SpMM"])
def test_the_ranks_together_give_the_one_process_result(world, target, rng, planned, width):
    source = random_sparse(rng, (60, 60))
    source.data = np.round(source.data * 8)  # so that every order of the sums is exact
    x = np.round(random_values(rng, (60, *width)) * 8)
    a, whole = spread(world, source, target.device), target.matrix(source)
    for view, whole_view in (a, whole), (a.T, whole.T):
        y = product(planned, view, target.array(x[view.own_columns]), backend=target.backend)
        assert isinstance(y, target.xp.ndarray)
        assert np.concatenate(world.allgather(host(y))).tolist() == listed(whole_view @ target.array(x))


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_shares_views_and_layouts(world, place, seed):
    rng = np.random.default_rng([seed, world.size])
    shape, width = rng.choice([0, 1, 2, 17, 40, 90], 2), rng.choice([0, 1, 2, 5], rng.integers(2)).tolist()
    source = random_sparse(rng, shape, rng.choice(DTYPES), density=rng.choice([0.02, 0.3, 1]))
    rows, columns = random_share(rng, world, shape[0]), random_share(rng, world, shape[1])
    given = source[rows].asformat(rng.choice(["csr", "csc", "coo"]))
    a = distributed.matrix(given, own_columns=columns if seed % 2 else None, device=place.device)
    assert (a.shape, a.nnz, a.dtype, a.device) == (source.shape, source.nnz, source.dtype, place.device)
    for shown, dense_view in VIEWS.values():
        view, dense = shown(a), dense_view(source.toarray().astype("complex128"))
        x = random_values(rng, (dense.shape[1], *width), rng.choice([source.dtype.name, "complex128"]))
        old = random_values(rng, (len(dense), *width), np.result_type(view.dtype, x))
        arrange = LAYOUTS[rng.choice([*LAYOUTS])] if width else lambda array: array.repeat(2)[::2]
        own_x, out = arrange(place.array(x[view.own_columns])), arrange(place.array(old[view.own_rows]))
        assert_product(view @ own_x, dense[view.own_rows], x)
        assert product(seed % 3 == 0, view, own_x, out=out, alpha=-1.5, beta=2) is out
        assert_product(out, dense[view.own_rows], x, -1.5, 2, old[view.own_rows])


@both_ways
@pytest.mark.parametrize("width", [(), (4,)])
def test_x_on_the_left(world, place, rng, planned, width):
    source, x = random_sparse(rng, (30, 45)), random_values(rng, (*width, 30))
    a = spread(world, source, place.device)
    own_x, out = place.array(x[..., a.own_rows]), place.xp.ones((*width, 45))[..., a.own_columns]
    for y in own_x @ a, product(planned, own_x, a), product(planned, own_x, a, out=out):
        assert_product(y.T, source.T.toarray()[a.own_columns], x.T)


def test_only_the_needed_entries_travel_and_no_other_is_read(world, place):
    source = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(300, 300), format="csr")
    a = distributed.matrix(source[distributed.share(300)], device=place.device)
    neighbours = (world.rank > 0) + (world.rank < world.size - 1)
    x = np.ones(300)
    x[150] = np.nan
    for view in a, a.T:
        with plait.plan(distributed.multiply, view, own_x := place.array(x[a.own_columns])) as plan:
            assert f"Sends {neighbours} entries of each vector to {neighbours} ranks" in plan.explain()
            np.testing.assert_array_equal(host(plan(own_x)), (source @ x)[a.own_rows])


def test_nothing_is_as_long_as_the_whole_of_x(world):
    width = 2**45
    rows = scipy.sparse.csr_array(([2.0, 3.0], ([0, 0], [1, width - 1 - world.rank])), shape=(1, width))
    a = distributed.matrix(rows)
    assert (a.shape, a.nnz) == ((world.size, width), 2 * world.size)


@both_ways
def test_out_may_be_x_and_is_not_read_when_beta_is_zero(world, place, rng, planned):
    source, x = random_sparse(rng, (40, 40)), random_values(rng, 40)
    a = spread(world, source, place.device)
    for view, dense in (a, source.toarray()), (a.T, source.T.toarray()):
        own_x, out = place.array(x[a.own_columns]), place.xp.full(40, np.nan)[a.own_rows]
        assert_product(product(planned, view, own_x, out=out), dense[a.own_rows], x)
        assert_product(product(planned, view, own_x, out=own_x, beta=1), dense[a.own_rows], x, 1, 1, x[a.own_rows])


def test_a_ranks_scalars_act_on_its_own_part_and_may_lie_in_out(world, place, rng):
    source, x = random_sparse(rng, (40, 40)), random_values(rng, 40)
    a = distributed.matrix(source[distributed.share(40)], device=place.device)
    out = place.xp.full(40, 2.0 + world.rank)[a.own_rows]
    distributed.multiply(a.T, place.array(x[a.own_columns]), out=out, alpha=out[:1])
    assert_product(out, source.T.toarray()[a.own_rows], x, 2.0 + world.rank)


@both_ways
@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_halves_are_rounded_once(world, place, planned, half):
    dense = np.array([[4096.0, 1, -4096], [1, 0, 0], [-4096, 0, 4096]])
    a = distributed.matrix(dense[distributed.share(3)], dtype=half, device=place.device)
    x = place.array(np.full(3, 32, half)[a.own_columns])
    for view in a, a.T:
        y = product(planned, view, x)
        assert y.dtype == half and host(y).astype(float).tolist() == [32, 32, 0][a.own_rows]


def test_dtypes_are_promoted_over_the_ranks_that_have_entries(world):
    empty, last = scipy.sparse.csr_array((0, 2), dtype=np.complex128), world.rank == world.size - 1
    assert distributed.matrix(np.ones((2, 2), np.float32) if last else empty).dtype == np.float32
    a = distributed.matrix(np.full((1, world.size), 1j if last else 2, np.complex64 if last else np.float64))
    assert a.dtype == (np.complex64 if world.size == 1 else np.complex128)
    assert listed(a @ np.ones(1)) == [world.size * (1j if last else 2)]


def test_the_rows_are_copied_and_new_values_reach_views_and_plans(world, place, rng):
    source, x = random_sparse(rng, (40, 40)), random_values(rng, 40)
    own = source[own_rows(world, 40)].tocoo()
    order = np.random.default_rng(world.rank).permutation(2 * own.nnz)
    twice = (np.tile(own.data / 2, 2)[order], (np.tile(own.row, 2)[order], np.tile(own.col, 2)[order]))
    given = source[own_rows(world, 40)]
    a, b = distributed.matrix(scipy.sparse.coo_array(twice, own.shape), device=place.device), distributed.matrix(given)
    given.data[:] = given.indices[:] = 0
    assert_product(b @ x[b.own_columns], source.toarray()[b.own_rows], x)

    own_x, view = place.array(x[a.own_columns]), 2 * a.T
    with plait.plan(distributed.multiply, view, own_x) as plan:
        for change, data, factor in (a.set_values, 3 * own.data, 3), (a.assemble, 5 * twice[0], 5):
            change(place.array(data))
            assert_product(a @ own_x, source.toarray()[a.own_rows], x, factor)
            assert_product(plan(own_x), source.T.toarray()[a.own_rows], x, 2 * factor)
            assert listed(a.diagonal()) == pytest.approx(factor * source.diagonal()[a.own_rows])
        assert plan.backend in plan.explain() and plan.workspace_bytes >= 0


def test_rows_that_are_a_matrix_of_plait_or_a_view(world, place, rng):
    source, x = random_sparse(rng, (30, 20)), random_values(rng, 20)
    rows = source[own_rows(world, 30)]
    for given in place.matrix(rows), place.matrix(rows.T).T:
        a = distributed.matrix(given)
        assert a.device == place.device
        assert_product(a @ x[a.own_columns], source.toarray()[a.own_rows], x)  # NumPy's x, also for a GPU


def test_long_messages_go_in_pieces(world, place, rng, monkeypatch):
    monkeypatch.setattr(exchange, "_LONGEST_MESSAGE", 20)
    source, x = random_sparse(rng, (30, 30)), random_values(rng, (30, 3))
    a = spread(world, source, place.device)
    assert_product(a @ place.array(x[a.own_columns]), source.toarray()[a.own_rows], x)


def test_messages_beyond_the_eager_size(world, place, rng):
    source = scipy.sparse.random_array((30_000, 30_000), density=1e-4, rng=rng, format="csr")
    a, x = spread(world, source, place.device), random_values(rng, (30_000, 8))
    for view, whole in (a, source), (a.T, source.T.tocsr()):
        assert_product(view @ place.array(x[a.own_columns]), whole[a.own_rows], x)


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_results_come_back_in_kind(world, place, rng, framework):
    if world.size != 2:
        pytest.skip("importing the framework is slow")
    module = pytest.importorskip(framework)
    source, x = random_sparse(rng, (20, 20), "float32"), random_values(rng, (20, 2), "float32")
    a = spread(world, source, place.device)
    if framework == "torch":
        own_x, dense = (module.tensor(each, device=place.device) for each in (x[a.own_columns], x))
    else:
        device = module.devices("cpu" if place.device == "cpu" else "gpu")[0]
        own_x, dense = (module.device_put(each, device) for each in (x[a.own_columns], x))
    for y, expected in (a @ own_x, (source @ x)[a.own_rows]), (distributed.einsum("ij,ik", dense, dense), x.T @ x):
        assert type(y) is type(own_x) and y.device == own_x.device
        np.testing.assert_allclose(host(y), expected, atol=1e-4)
    if framework == "torch":
        out = module.ones_like(own_x)
        assert_product(distributed.multiply(a, own_x, out=out, beta=3), source.toarray()[a.own_rows], x, 1, 3, 1)
        assert (a @ own_x.bfloat16()).dtype == module.float32
        with refused(ValueError, "on rank 1: the tensor requires a gradient"):
            a @ own_x.requires_grad_(world.rank == 1)


def test_other_communicators_and_the_users_own_messages(world, rng):
    from mpi4py import MPI

    half, source, x = world.Split(world.rank % 2), random_sparse(rng, (20, 20)), random_values(rng, 20)
    arriving = half.irecv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG)
    a = distributed.matrix(source[distributed.share(20, comm=half)], comm=half)
    assert_product(a @ x[a.own_columns], source.toarray()[a.own_rows], x)
    half.send("mine", half.rank)
    assert a.comm is half and arriving.wait() == "mine"
    half.Free()
    with refused(ValueError, "communicator, which has been freed"):
        a @ x[a.own_columns]


@pytest.mark.gpu
def test_gpus_are_dealt_out_and_ranks_may_be_on_different_devices(world, cupy, rng):
    source, x = random_sparse(rng, (50, 50)), random_values(rng, 50)
    assert spread(world, source, "auto").device == f"cuda:{world.rank % cupy.cuda.runtime.getDeviceCount()}"
    a = spread(world, source, "cpu" if world.rank else "cuda")
    assert_product(a.T @ x[a.own_rows], source.T.toarray()[a.own_rows], x)


@pytest.mark.gpu
@both_ways
@pytest.mark.parametrize("named", [False, True], ids=["current stream", "stream="])
def test_work_queued_on_the_stream_comes_first(world, cupy, rng, planned, named):
    source, x = random_sparse(rng, (50, 50)), random_values(rng, 50)
    a, stream, allocator = spread(world, source, "cuda:0"), cupy.cuda.Stream(non_blocking=True), Tracking(cupy)
    ready, own_x = cupy.array(x[a.own_rows]), cupy.zeros(50)[a.own_rows]
    plan = plait.plan(distributed.multiply, a.T, own_x, allocator=allocator)
    call = plan if planned else lambda x, **options: distributed.multiply(a.T, x, allocator=allocator, **options)
    call(own_x)
    cupy.cuda.Device().synchronize()
    with stream:
        keep_busy(cupy, stream)
        own_x[...] = ready
        y = None if named else call(own_x)
    y = call(own_x, stream=stream) if named else y
    stream.synchronize()
    assert_product(y, source.T.toarray()[a.own_rows], x)


@pytest.mark.gpu
def test_a_capture_is_refused(world, cupy, rng):
    a = spread(world, random_sparse(rng, (9, 9)), "cuda:0")
    x, y = cupy.ones((2, 9))[:, a.own_rows]
    with plait.plan(distributed.multiply, a, x) as plan, capturing(cupy), refused(ValueError, "cannot be captured"):
        plan(x, out=y)

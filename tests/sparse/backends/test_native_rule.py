"""Which native kernel a plan takes without timing any, and what it holds."""

from unittest.mock import Mock

import numpy as np
import pytest
import scipy.sparse

from plait._backends.native import for_matrices as native
from plait._backends.native.products import offers
from plait._bench import matrices
from plait._core.choice import Candidate
from plait._errors import DeviceError
from tests.helpers import with_row_lengths
from tests.sparse.backends.rigs import rigs

pytestmark = rigs("native any")


@pytest.fixture(autouse=True)
def small_gpu(rig, monkeypatch):
    monkeypatch.setattr(rig.gpu, "cache_bytes", 2**18)
    monkeypatch.setattr(rig.gpu, "multiprocessors", 2)
    monkeypatch.setattr(rig.gpu, "resident_threads", 256)


def offered(rig, matrix, **options):
    return [offer.name for offer in native.BACKEND.offers(rig.pose(matrix, **options)) if isinstance(offer, Candidate)]


def scattered(rng, lengths=(24,) * 4000):
    return with_row_lengths(rng, lengths, 300_000)


def test_regular_rows_are_sliced_once_they_leave_the_cache(rig):
    assert offered(rig, matrices.poisson7(np, 0.002).to_scipy()) == ["sliced", "csr"]
    assert offered(rig, matrices.poisson7(np, 0.0001).to_scipy()) == ["csr", "sliced"]


def test_uneven_rows_stay_in_tiles(rig, rng):
    assert offered(rig, with_row_lengths(rng, rng.choice([1, 1, 1, 16], 9000), 600)) == ["csr", "sliced"]


@pytest.mark.parametrize(("threads", "first"), [(2000, "sliced"), (8000, "csr")])
def test_long_rows_are_sliced_only_if_they_fill_the_gpu(rig, monkeypatch, threads, first):
    monkeypatch.setattr(rig.gpu, "resident_threads", threads)
    matrix = scipy.sparse.diags_array([1.0] * 40, offsets=range(40), shape=(1500, 1600), format="csr")
    assert offered(rig, matrix)[0] == first


def test_scattered_columns_go_into_panels(rig, rng):
    matrix = scattered(rng)
    assert offered(rig, matrix)[0] == offered(rig, matrix, width=2)[0] == "panels"
    assert "panels" not in offered(rig, matrix, width=5)


def test_more_scattered_columns_are_swept_if_all_rows_span_x(rig, rng):
    matrix = scattered(rng)
    assert offered(rig, matrix, width=4)[0] == offered(rig, matrix, width=5, deterministic=True)[0] == "sweeps"
    assert offered(rig, matrix, width=5, changes_externally=True) == ["columns"]
    blocks = scipy.sparse.block_diag([scattered(rng, [24] * 500)] * 8, format="csr")
    assert "sweeps" not in offered(rig, blocks, width=5)


def test_rows_that_share_columns_are_clustered_unless_they_can_be_bundled(rig):
    stencil, blocks = matrices.stencil27(np, 0.0004).to_scipy(), matrices.elasticity(np, 0.0008).to_scipy()
    assert offered(rig, stencil, width=16)[0] == offered(rig, blocks, width=4)[0] == "clusters"
    assert offered(rig, blocks, width=16)[:2] == ["columns", "clusters"]


def test_a_dense_copy_only_where_it_is_faster_and_not_far_larger(rig, rng, monkeypatch):
    monkeypatch.setattr(offers, "open_cublas", lambda gpu, dtype: object())
    layer, thin, sparser = (with_row_lengths(rng, [length] * 300, 900, "float32") for length in (400, 40, 3))
    assert offered(rig, layer, width=256)[0] == "dense"
    assert "dense" in offered(rig, thin, width=256)[1:]
    assert "dense" not in offered(rig, layer, width=256, planned=False) + offered(rig, sparser, width=256)


def test_layouts_that_outgrow_the_matrix_need_room(rig, rng, monkeypatch):
    monkeypatch.setattr(offers, "open_cublas", lambda gpu, dtype: object())
    layer, stencil = with_row_lengths(rng, [400] * 300, 900, "float32"), matrices.stencil27(np, 0.0004).to_scipy()
    for matrix, width in [(layer, 256), (stencil, 16), (scattered(rng), 5)]:
        assert {*offered(rig, matrix, width=width, room=matrix.data.nbytes)} <= {"columns", "stripes"}


def test_a_failure_to_cut_clusters_leaves_the_others(rig, monkeypatch):
    monkeypatch.setattr(offers.cluster_cut, "ClusterCut", Mock(side_effect=DeviceError("it cannot be launched")))
    assert offered(rig, matrices.stencil27(np, 0.0004).to_scipy(), width=16) == ["columns"]


@pytest.mark.parametrize(
    "trait", [{"deterministic": True}, {"changes_externally": True}, {"index_dtype": "int64"}], ids=str
)
def test_what_rules_panels_out(rig, rng, trait):
    assert offered(rig, scattered(rng), **trait)[0] == "csr"


@pytest.mark.parametrize("lengths", [[90_000, *[9] * 999], [1] * 30_000], ids=["one huge row", "a slot an entry"])
def test_patterns_that_do_not_suit_panels(rig, rng, lengths):
    assert "panels" not in offered(rig, scattered(rng, lengths))


@pytest.mark.parametrize(("reach", "first"), [(100, "columns"), (600, "stripes"), (5000, "columns")])
def test_narrow_stripes_where_they_keep_x_in_the_cache(rig, reach, first):
    matrix = scipy.sparse.diags_array([1.0, 2.0], offsets=[0, reach], shape=(3000, 9000), format="csr")
    assert offered(rig, matrix, width=64)[0] == first


def test_a_matrix_whose_samples_are_all_empty(rig):
    matrix = scipy.sparse.csr_array(([1.0], ([2500], [0])), shape=(1_000_000, 5))
    assert offered(rig, matrix)[0] == "csr" and offered(rig, matrix, width=64)[0] == "columns"


def test_no_candidate_holds_much_more_than_the_matrix(rig, rng):
    problem = rig.pose(scattered(rng, [24] * 1500))
    held = [offer.build().workspace_bytes for offer in native.BACKEND.offers(problem)]
    assert len(held) == 3 and max(held) <= 1.3 * (problem.pattern.nbytes + problem.values.nbytes)

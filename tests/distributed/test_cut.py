"""How a contraction is cut for any number of ranks, which needs no MPI."""

import pickle

import cotengra
import numpy as np
import pytest

import plait
from plait._core.options import DEFAULTS
from plait._einsum.parse.keywords import Keywords
from plait._einsum.parse.signature import describe_all
from plait._einsum.schedule.sliced import Limit
from plait._einsum.schedule.slicing import Slicing
from plait.distributed._einsum.cut import cut_for


def slicing_for(subscripts, extents, ranks, limit=1 << 40):
    terms = subscripts.partition("->")[0].split(",")
    operands = describe_all([np.broadcast_to(0.0, [extents[label] for label in term]) for term in terms])
    request = Keywords().request(subscripts, operands, None, DEFAULTS)
    return Slicing(request.network, cut_for(request, Limit(limit, True), 1, ranks).extents)


@pytest.mark.parametrize("ranks", [2, 3, 7, 8, 12, 1000])
def test_a_batch_is_cut_since_that_repeats_nothing(ranks):
    slicing = slicing_for("bij,bjk,bkl->bil", dict.fromkeys("ijkl", 200) | {"b": 21000}, ranks)
    assert str(slicing) == f"{ranks:,} (b by {21000 // ranks:,})"


@pytest.mark.parametrize("ranks", [3, 5, 6])
def test_indices_of_two_load_any_number_of_ranks_evenly(ranks):
    batch = "abcdefghij"
    slicing = slicing_for(f"{batch}xy,{batch}yz->{batch}xz", dict.fromkeys(batch, 2) | dict.fromkeys("xyz", 64), ranks)
    assert -(-slicing.count // ranks) * ranks / slicing.count < 1.1


def test_of_two_equal_indices_the_results_is_cut_finer_since_that_sends_less():
    extents = dict.fromkeys("adfh", 1024) | dict.fromkeys("bcjk", 2) | dict.fromkeys("egi", 5)
    assert str(slicing_for("abcd,eaf,gdh,eibj,igck->fjkh", extents, 8, 64 << 20)) == "8 (d by 512, f by 256)"


@pytest.mark.parametrize(
    ("ranks", "extents", "slices"), [(1, (8, 6, 8, 8), "6 (j by 1)"), (3, (8, 2, 8, 8), "2 (j by 1)")]
)
def test_a_sliced_tree_is_cut_between_its_slices_and_each_rank_keeps_them(ranks, extents, slices):
    def operands(i, j, k, m):
        return [np.ones(shape) for shape in [(i, j), (j, k), (k, m), (m, i)]]

    sizes, subscripts = dict(zip("wxyz", (8, 6, 8, 8), strict=True)), "ij,jk,km,mi->"
    tree = cotengra.ContractionTree.from_path(["wx", "xy", "yz", "zw"], "", sizes, path=[(0, 1)] * 3).remove_ind("x")
    request = Keywords(optimize=tree).request(subscripts, describe_all(operands(*sizes.values())), None, DEFAULTS)
    cut = pickle.loads(pickle.dumps(cut_for(request, Limit(1 << 40, True), 1, ranks)))
    assert cut.extents == extents
    assert f"Slices: {slices}" in plait.plan(plait.einsum, subscripts, *operands(*extents), optimize=cut.path).explain()


def test_there_may_be_fewer_slices_than_ranks():
    assert slicing_for("i,i->", {"i": 3}, 8).count == 3
    assert slicing_for("i,i->", {"i": 1}, 8).count == 1

"""Each path of the kernel for blocks, with both widths of index, in a test that is small enough for the emulator."""

import pytest

import plait
from plait._backends.native import blocks as native
from plait._backends.native.blocks import paths, table
from tests.blocks.helpers import assert_blocks, tensors_for
from tests.emulator import not_emulated

pytestmark = pytest.mark.gpu

CASES = {
    "elements": ("ik,jk->ij", {"i": (1, 2), "j": (3,), "k": (1, 2)}),
    "a long sum": ("ik,ik->", {"i": (3, 60), "k": (80,)}),
    paths.STRIPS: ("yx,xcb->cyb", {"x": (1, 9), "y": (5,), "c": (2,), "b": (101,)}),
    paths.TALL_TILES: ("ik,kj->ij", {"i": (95,), "j": (7,), "k": (3, 37)}),
    paths.WARP_TILES: ("blik,bkjl->ibj", {"b": (2,), "i": (31,), "j": (30,), "k": (5,), "l": (1, 7)}),
    paths.BLOCK_TILES: ("ki,jk->ji", {"i": (127,), "j": (61,), "k": (99,)}),
}


@pytest.mark.parametrize("path", CASES)
@pytest.mark.parametrize(
    ("dtype", "is_wide"),
    [("complex128", False), *(pytest.param(*each, marks=not_emulated) for each in [("f8", True), ("f4", False)])],
)
def test_each_path(rng, monkeypatch, path, dtype, is_wide):
    subscripts, sizes = CASES[path]
    taken, build = [], native._build
    monkeypatch.setattr(native, "_build", lambda step, own: taken.append(own) or build(step, own))
    monkeypatch.setattr(table, "_MOST_FOR_INT32", 0 if is_wide else table._MOST_FOR_INT32)
    a, b = tensors_for(rng, subscripts, {index: dict(enumerate(own)) for index, own in sizes.items()}, "cuda", dtype, 1)
    with plait.plan(plait.einsum, subscripts, a, b.conj(), backend="native", tune=False) as plan:
        assert_blocks(plan(a, b.conj()), subscripts, a, b.conj())
        assert ("parts" in plan.explain()) == (path == "a long sum")
    assert path in taken[0].paths if taken[0].has_tiles else isinstance(path, str)

"""plait's own kernels, step by step: on a GPU, and emulated on the host."""

import math
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
import pytest

from plait._backends.native.contractions.boxes import boxes_kernel
from plait._backends.native.contractions.patches import Patch
from plait._backends.native.contractions.tiles import tiles_kernel
from plait._backends.native.contractions.tilings import TILES, Tiling
from plait._backends.shared.contractions.loops import loop_kernel
from plait._problems.step import Mode, Step, Tensor
from plait._runtime.devices import open_gpu
from tests.helpers import host, random_values
from tests.tensor.helpers import assert_einsum, operands_for, scrambled


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    return open_gpu() if request.param == "real" else request.getfixturevalue("emulated_gpu")


def run(gpu, build, subscripts, operands, out, alpha=1, beta=0, conjugated=()):
    terms, arrays = subscripts.replace("->", ",").split(","), [*operands, out]
    extents = {
        label: extent
        for term, array in zip(terms, arrays, strict=True)
        for label, extent in zip(term, array.shape, strict=True)
    }
    strides = [dict(zip(term, array.strides, strict=True)) for term, array in zip(terms, arrays, strict=True)]
    modes = tuple(
        Mode(extent, tuple(own.get(label, 0) // array.itemsize for own, array in zip(strides, arrays, strict=True)))
        for label, extent in extents.items()
    )
    tensors = tuple(
        Tensor(array.dtype, math.gcd(gpu.address(array), 16), place in conjugated) for place, array in enumerate(arrays)
    )
    kernel = build(Step(gpu, modes, tensors, room=1 << 24))
    scratch = gpu.xp.empty(kernel.scratch_bytes, "uint8")
    kernel.run([*map(gpu.address, [*arrays, scratch] if scratch.size else arrays)], (), alpha, beta, 0)
    return kernel


def check(gpu, rng, build, subscripts, extents, dtype="float64", scramble=False, conjugated=()):
    operands = operands_for(rng, subscripts, extents, dtype)
    old = np.asarray(random_values(rng, [extents[label] for label in subscripts.partition("->")[2]], dtype))
    *arrays, out = (
        scrambled(rng, gpu.xp, each, writable=True) if scramble else gpu.xp.array(each) for each in (*operands, old)
    )
    alpha = 2 - 1j if old.dtype.kind == "c" else 2
    kernel = run(gpu, build, subscripts, arrays, out, alpha, -0.5, conjugated)
    operands = [each.conj() if place in conjugated else each for place, each in enumerate(operands)]
    assert_einsum(out, subscripts, *operands, alpha=alpha, beta=-0.5, old=old)
    if not scramble and "boxes" in kernel.description:  # they write in another way without beta
        out[...] = np.nan
        run(gpu, build, subscripts, arrays, out, alpha, 0, conjugated)
        assert_einsum(out, subscripts, *operands, alpha=alpha)
    return kernel


def tiled(tile, swapped=False, parts=1):
    return lambda step: tiles_kernel(step, Tiling(tile, swapped, parts, 0))


@pytest.mark.parametrize(
    ("subscripts", "extents"),
    [
        ("ab->ba", {"a": 67, "b": 45}),
        ("ab,ab->ba", {"a": 64, "b": 45}),
        ("ab->ba", {"a": 24, "b": 145}),
        ("ab->ba", {"a": 120, "b": 37}),
        ("abc,abc->bca", {"a": 64, "b": 3, "c": 9}),
        ("abc->cab", {"a": 3, "b": 47, "c": 16}),
        ("abcdefghijklmn->nbldjfhgiekcma", dict.fromkeys("abcdefghijklmn", 2)),
        ("ab,b->ab", {"a": 5, "b": 301}),
        ("ab,ab->a", {"a": 1100, "b": 2}),
        ("ab,ab->a", {"a": 70, "b": 45}),
        ("ab,ab->b", {"a": 700, "b": 33}),
        ("ab,ba->", {"a": 90, "b": 101}),
        ("ia,ib,ic->iabc", {"i": 50, "a": 3, "b": 3, "c": 3}),
        ("ab,bc,ac,->", {"a": 5, "b": 6, "c": 7}),
    ],
)
@pytest.mark.parametrize("scramble", [False, True])
def test_loops(gpu, rng, subscripts, extents, scramble):
    check(gpu, rng, loop_kernel, subscripts, extents, scramble=scramble)


def test_a_long_sum_with_no_room_for_parts_keeps_its_digits(gpu):
    values, out = gpu.xp.full(2**21, 0.3, "float32"), gpu.xp.zeros((), "float32")
    run(gpu, lambda step: loop_kernel(replace(step, room=0)), "a->", [values], out)
    assert float(out) == pytest.approx(0.3 * 2**21, rel=1e-5)


def test_a_long_sum_is_cut_into_parts(gpu, rng):
    assert "parts" in check(gpu, rng, loop_kernel, "a,a->", {"a": 9001}, "complex64", conjugated=[1]).description


@pytest.mark.parametrize("tile", TILES, ids=lambda tile: f"{tile.rows}x{tile.columns}")
def test_every_tile_at_its_edges(gpu, rng, tile):
    fits = partial(check, gpu, rng, dtype="float64" if tile.down * tile.across < 10 else "float32")
    fits(tiled(tile), "ab,bc->ac", {"a": tile.rows + 1, "b": 73, "c": tile.columns + 3})
    fits(tiled(tile, swapped=True, parts=3), "zba,czb->zca", {"a": 9, "b": 70, "c": 31, "z": 2}, scramble=True)
    fits(tiled(tile), "adb,cd->cba", {"a": 23, "b": 18, "c": 5, "d": 7})  # its rows are interleaved
    for subscripts in ("adb,cd->cba", "adb,dc->bac", "abd,cd->abc"):  # even extents move in pairs
        for swapped in (False, True):
            fits(tiled(tile, swapped), subscripts, {"a": 22, "b": 18, "c": 10, "d": 22})


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_tiles_with_interleaved_columns_and_terms(gpu, rng, dtype):
    extents = {"a": 5, "b": 7, "c": 6, "d": 11, "e": 9}
    for conjugated in ([0], [1], []):
        check(gpu, rng, tiled(TILES[-1]), "ade,bedc->acb", extents, dtype, conjugated=conjugated)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "float16", ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "build",
    [loop_kernel, tiled(TILES[-1], parts=2), partial(boxes_kernel, patch=Patch(0, 4, 2))],
    ids=["loop", "tiles", "boxes"],
)
def test_other_types(gpu, rng, build, dtype):
    a, b = (rng.integers(-9, 10, shape) * (rng.random(shape) < 0.2) for shape in [(20, 40), (40, 9)])
    a, b, out = a.astype(dtype), b.astype(dtype), gpu.xp.array(np.ones((20, 9), dtype))
    run(gpu, build, "ab,bc->ac", [gpu.xp.array(a), gpu.xp.array(b)], out)
    assert host(out).tobytes() == (a.astype(float) @ b.astype(float)).astype(int).astype(dtype).tobytes()


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16])
def test_halves_are_rounded_to_the_nearest(gpu, rng, dtype):
    edges = [0, np.inf, -np.inf, 3.4e38, 65519, 65520, 1e-7, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11]
    values = np.array([*edges, *rng.normal(size=100), np.nan], "float32")
    out = gpu.xp.array(np.zeros(values.size, dtype))
    run(gpu, loop_kernel, "a->a", [gpu.xp.array(values)], out)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(host(out).astype(float), values.astype(dtype).astype(float))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_small_input_that_lies_badly_is_packed_first(gpu, rng, monkeypatch, dtype):
    monkeypatch.setattr("plait._backends.native.contractions.tiles._FEWEST_BYTES_TO_PACK", 0)
    kernel = check(gpu, rng, tiled(TILES[-1]), "adb,cd->cba", {"a": 8, "b": 6, "c": 200, "d": 4}, dtype)
    assert "copies input 0" in kernel.description


def test_offsets_of_64_bits(gpu, rng, monkeypatch):
    monkeypatch.setattr("plait._backends.shared.contractions.spaces._MOST_IN_INT32", 0)
    for build in (loop_kernel, tiled(TILES[2], parts=2)):
        check(gpu, rng, build, "adb,cd->cba", {"a": 23, "b": 18, "c": 5, "d": 40}, scramble=True)


BOXED = [
    ("eij,ejk->eik", {"e": 301, "i": 3, "j": 3, "k": 3}),
    ("eqij,eqjk->eik", {"e": 41, "q": 8, "i": 6, "j": 3, "k": 5}),
    ("ije,jke->ike", {"e": 150, "i": 2, "j": 5, "k": 9}),
    ("eij,ej->ei", {"e": 7, "i": 3, "j": 301}),
    ("XYbd,abcde->aXcYe", {"a": 3, "b": 3, "X": 3, "c": 5, "d": 7, "Y": 6, "e": 37}),
    ("abcd,XYdb->aYcX", {"a": 37, "b": 2, "Y": 2, "c": 32, "d": 4, "X": 4}),
    ("ab,Xa->Xb", {"a": 2, "X": 2, "b": 2056}),
]


@pytest.mark.parametrize(
    ("dtype", "patch"),
    [
        ("float16", Patch(1, 2, 2)),
        ("float32", Patch(0, 4, 4)),
        ("float64", Patch(1, 1, 1)),
        ("complex64", Patch(0, 2, 2)),
        ("complex128", Patch(1, 1, 1)),
    ],
)
def test_boxes(gpu, rng, dtype, patch):
    for number, (subscripts, extents) in enumerate(BOXED):
        conjugated = [[], [0], [1], [0, 1]][number % 4]
        for scramble in (False, True)[: 1 if patch.on_cores else 2]:  # which are slow to emulate
            check(gpu, rng, partial(boxes_kernel, patch=patch), subscripts, extents, dtype, scramble, conjugated)

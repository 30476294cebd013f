"""What the rules choose on GPUs of other sizes and rates, from their attributes alone."""

import threading
from dataclasses import replace
from unittest.mock import MagicMock

import numpy as np
import pytest

import plait
from plait._backends import cublas
from plait._backends.for_contractions import STEP_BACKENDS
from plait._backends.native.contractions.patches import patches
from plait._backends.native.contractions.tilings import TILES, tilings
from plait._backends.shared.cublas import Cublas
from plait._core.choice import Candidate, _offers
from plait._core.cost_model import gpu_machine
from plait._einsum.dense.layouts import packed_layout
from plait._einsum.order.search import Search
from plait._einsum.order.tree import Order
from plait._einsum.schedule.sliced import Limit, for_gpu, intermediates_arena
from plait._einsum.schedule.stages import Value
from plait._problems.step import Mode, Step
from plait._runtime.devices import open_gpu
from plait._runtime.numbers.contraction_types import Types
from tests.gpus import GPUS, attributes_of
from tests.tensor.helpers import assert_einsum, operands_for
from tests.tensor.test_order import network_for

F32, F64 = np.dtype("float32"), np.dtype("float64")
every_gpu = pytest.mark.parametrize("gpu", GPUS.values(), ids=[*GPUS])


@pytest.fixture
def api(monkeypatch):
    """It stands in for cuBLAS."""
    library = Cublas(MagicMock(), 0, threading.Lock())
    monkeypatch.setattr(cublas, "open_cublas", lambda gpu, dtype: library)
    return library.api


def step_for(gpu, dtype, subscripts="ab,bc->ac", room=1 << 40, **given):
    """Extents are 4,096 unless they are given."""
    terms, extents = [tuple(map(ord, term)) for term in subscripts.replace("->", ",").split(",")], [4096] * 128
    for label, extent in given.items():
        extents[ord(label)] = extent
    layouts = [packed_layout(term, extents, np.dtype(dtype)) for term in terms]
    strides = [dict(layout.strides) for layout in layouts]
    modes = (Mode(extents[at], tuple(each.get(at, 0) for each in strides)) for at in sorted({*sum(terms, ())}))
    return Step(gpu, (*modes,), tuple(layout.tensor for layout in layouts), room)


def taken(step):
    """By `auto`, without cuTENSOR."""
    backends = {name: STEP_BACKENDS[name] for name in ("native", "cublas")}
    return next(offer.name for _, offer in _offers(step, backends, lambda: False) if isinstance(offer, Candidate))


@pytest.mark.parametrize(
    ("name", "teraflops", "gigabytes"),
    [
        ("T4", (65, 8.1, 0.254), 320),
        ("A100", (312, 19.5, 19.5), 1555),
        ("RTX 4090", (330, 82.6, 1.29), 1008),
        ("H100", (989, 67, 67), 3350),
        ("B200", (2250, 75, 37), 7700),
    ],
)
def test_rates_are_a_little_under_the_data_sheets(name, teraflops, gigabytes):
    gpu = GPUS[name]
    for dtype, peak in zip(("float16", "float32", "float64"), teraflops, strict=True):
        assert (0.5 if dtype == "float16" else 0.8) < 2e-12 * gpu.products_a_second(np.dtype(dtype)) / peak < 1
    assert 0.8 < 1e-9 * gpu.bytes_a_second / gigabytes < 1


@every_gpu
@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64"])
def test_a_large_product_that_tiles_do_slowly_goes_to_cublas(api, gpu, dtype):
    assert taken(step_for(gpu, dtype)) == "gemm"


@pytest.mark.parametrize("memory", [{}, {"MEMORY_CLOCK_RATE": 3_201_000, "GLOBAL_MEMORY_BUS_WIDTH": 6144}])
def test_a_step_that_is_bound_by_both_bytes_and_products_stays_with_tiles(memory):
    """The second GPU is an H200, where a library takes half as long again."""
    step = step_for(attributes_of("H100", **memory), "float64", "ceda,dbe->cba", **dict.fromkeys("abcde", 72))
    assert not next(iter(STEP_BACKENDS["native"].offers(step))).last_resort


@pytest.mark.parametrize("name", GPUS)
@pytest.mark.parametrize("multiprocessors", [8, 24, 40, 170])
def test_no_large_product_takes_the_loop(api, name, multiprocessors):
    gpu = attributes_of(name, MULTIPROCESSOR_COUNT=multiprocessors)
    assert "loop" not in [taken(step_for(gpu, dtype)) for dtype in ("f2", "f4", "f8", "c8", "c16", "i4")]


def test_where_no_tile_fits_the_loop_takes_only_what_is_small(api):
    large, small = (step_for(GPUS["T4"], "complex128", a=n, b=n, c=n) for n in (4096, 16))
    assert not tilings(large) and (taken(large), taken(small)) == ("gemm", "loop")
    assert [offer.name for offer in STEP_BACKENDS["native"].offers(large)] == ["loop"]


@every_gpu
def test_a_product_that_waits_for_memory_takes_no_copies(api, gpu):
    assert taken(step_for(gpu, "float32", "abc,bd->cda", a=400, b=40, c=400, d=24)).startswith(("tiles", "boxes"))


@every_gpu
@pytest.mark.parametrize("dtype", ["float16", "float32", "complex128"])
def test_tiny_matrices_and_gates_go_in_boxes(api, gpu, dtype):
    assert taken(step_for(gpu, dtype, "eqij,eqjk->eik", e=100_000, q=8, i=6, j=3, k=6)).startswith("boxes")
    gate = step_for(gpu, dtype, "xybd,abcde->axcye", a=81, c=243, e=81, **dict.fromkeys("bdxy", 3))
    assert taken(gate).startswith("boxes")


def test_no_box_takes_an_input_that_is_broadcast():
    step = step_for(GPUS["H100"], "float64", "eij,ejk->eik", e=100_000, i=6, j=3, k=6)
    assert patches(step)
    for place, mode in enumerate(step.modes):
        if mode.strides[0] and not all(mode.strides):
            modes = (*step.modes[:place], Mode(mode.extent, (0, *mode.strides[1:])), *step.modes[place + 1 :])
            assert not patches(replace(step, modes=modes))


@every_gpu
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", "complex128"])
def test_no_tile_is_thought_to_beat_the_gpus_peak(gpu, dtype):
    step = step_for(gpu, dtype)
    assert all(tiling.seconds > step.least_seconds for tiling in tilings(step))


def test_copies_are_weighed_against_the_gpus_own_products(api):
    def takes_cublas(name):
        return taken(step_for(GPUS[name], "float32", "abc,bd->cda", a=500, b=640, c=500, d=640)) == "gemm"

    assert takes_cublas("H100") and not takes_cublas("RTX 4090")  # which multiplies as fast, and copies a third as fast


def test_cublas_offers_more_copies_only_where_they_may_pay(api):
    def offered(*arguments, **extents):
        return [offer.name for offer in cublas.offers(step_for(GPUS["H100"], *arguments, **extents))]

    assert offered("float16") == offered("float32", b=4097) == ["gemm"]
    assert offered("float16", b=4097) == ["gemm", "aligned gemm"]
    assert offered("float16", b=4097, c=8) == ["gemm"]
    assert offered("float64", "awb,ac->bwc", a=362, w=7, b=745) == ["gemm", "whole gemm"]


def test_fewer_tiles_are_resident_in_less_shared_memory():
    resident = {name: TILES[3].resident_for(step_for(gpu, "float64")) for name, gpu in GPUS.items()}
    assert resident == {"T4": 1, "A100": 2, "RTX 4090": 1, "H100": 3, "B200": 3}
    assert all(tile.resident_for(step_for(GPUS["H100"], "complex128")) == tile.resident for tile in TILES)


def test_an_order_trades_products_for_bytes_by_the_gpus_rates():
    network = network_for("ab,bc,cd->ad", {"a": 128, "b": 1024, "c": 64, "d": 32})

    def first_pair(name, dtype):
        (order, _), *_ = Search(network, gpu_machine(GPUS[name], dtype)).run(1, progress=False, repeatable=True)
        return order.path[0]

    assert first_pair("H100", F64) == first_pair("RTX 4090", F32) == (0, 1)  # the fewest bytes
    assert first_pair("T4", F64) == first_pair("RTX 4090", F64) == (1, 2)  # the fewest products


def assert_has_the_measured_rates(gpu):
    """The rules were fitted on an H100 with these."""
    assert (gpu.bytes_a_second, gpu.cycles_a_second) == pytest.approx((2.8e12, 1.7e9), rel=1e-3)
    rates = [gpu.products_a_second(np.dtype(dtype)) for dtype in ("f2", "f4", "f8", "c8", "c16", "i8")]
    assert rates == pytest.approx([2.8e14, 2.8e13, 2.8e13, 7e12, 7e12, 2.8e13], rel=2e-3)
    assert gpu_machine(gpu, F32)[:2] == gpu_machine(gpu, F64)[:2] == pytest.approx((2.4e13, 3e11), rel=1e-3)


def test_an_h100_has_the_measured_rates():
    assert_has_the_measured_rates(GPUS["H100"])


@pytest.mark.gpu
def test_a_real_h100_has_the_measured_rates():
    if "H100 80GB HBM3" not in open_gpu().name:
        pytest.skip("it is another GPU")
    assert_has_the_measured_rates(open_gpu())


def workspaces_given(api, step):
    """The sizes that one run sets."""
    (offer,) = cublas.offers(step)
    kernel = offer.build()
    api.reset_mock()
    kernel.run([256, 512, 768, 1024], (), 1, 0, 0)
    assert kernel.scratch_bytes <= step.room
    return [call.args[2] for call in api.set_workspace.call_args_list]


@every_gpu
def test_cublas_gets_16_kib_at_least_or_keeps_its_own_workspace(api, gpu):
    short_sum, long_sum = step_for(gpu, "float64", a=9, b=9, c=9), step_for(gpu, "float64")
    for step in (short_sum, long_sum):
        assert workspaces_given(api, replace(step, room=16 << 10)) == [16 << 10]
        assert workspaces_given(api, replace(step, room=(16 << 10) - 1)) == []
    assert workspaces_given(api, short_sum) == [16 << 10]


def test_the_most_workspace_of_cublas_follows_the_architecture(api):
    mebibytes = {name: workspaces_given(api, step_for(gpu, "float64"))[0] >> 20 for name, gpu in GPUS.items()}
    assert mebibytes == {"T4": 4, "A100": 4, "RTX 4090": 4, "H100": 32, "B200": 32}


@pytest.mark.parametrize("limit", [75_000, 100_000, 130_000, 280_000])
def test_slices_leave_room_for_cublas(limit):
    network = network_for("ab,bc,cd->ad", dict.fromkeys("abcd", 250))
    order, operands = Order(((0, 1), (3, 2)), "", gpu_machine(GPUS["T4"], F64)), [Value(t, F64) for t in network.terms]
    sliced_schedule = for_gpu(network, order, operands, Types(F64, F64), "cublas", Limit(limit, True))
    assert intermediates_arena(sliced_schedule.schedule, sliced_schedule.slicing.extents).nbytes + (16 << 10) < limit


@pytest.mark.gpu
@pytest.mark.parametrize("limit", [1, 10_000, 20_000, None])
def test_cublas_sums_long_rows_within_any_limit_and_in_a_graph(cupy, rng, limit):
    a, b = map(cupy.array, operands_for(rng, "ab,bc->ac", {"a": 40, "b": 50_000, "c": 24}))
    out, options = cupy.zeros((40, 24)), {"backend": "cublas", "memory_limit": limit}
    with plait.plan(plait.einsum, "ab,bc->ac", a, b, **options) as plan, cupy.cuda.Stream() as stream:
        assert plan.workspace_bytes == 0 or 16 << 10 <= plan.workspace_bytes <= (limit or 32 << 20)
        assert_einsum(plan(a, b), "ab,bc->ac", a, b)
        stream.begin_capture()
        plan(a, b, out=out)
        stream.end_capture().launch()
        assert_einsum(out, "ab,bc->ac", a, b)


@pytest.mark.gpu
def test_a_network_runs_where_cublas_must_find_its_own_workspace(cupy, rng):
    subscripts = "ab,bc,cd,de->ae"
    operands = [*map(cupy.array, operands_for(rng, subscripts, dict.fromkeys("acde", 16) | {"b": 50_000}))]
    with plait.plan(plait.einsum, subscripts, *operands, optimize=False, backend="cublas", memory_limit=10_000) as plan:
        assert "Slices: none" in plan.explain() and plan.workspace_bytes <= 10_000
        for _ in range(4):
            assert_einsum(plan(*operands), subscripts, *operands)

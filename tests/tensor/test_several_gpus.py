"""The cutensormg back end. A GPU that is listed several times gets several blocks, so one is enough for these."""

import gc
import os
from dataclasses import dataclass

import numpy as np
import pytest

import plait
from plait._backends import cutensormg
from plait._backends.cutensormg import team
from plait._backends.cutensormg.blocks import cut
from plait._runtime.devices import all_gpus
from tests.helpers import DTYPES, Tracking, both_ways, capturing, host, keep_busy, random_values, refused
from tests.tensor import test_expressions, test_plan, test_reports, test_types
from tests.tensor.helpers import Contractor, assert_einsum, forget_contractions, operands_for

# The tests that every back end takes, but for those of graphs, repeatable bits, small limits and cuTENSOR's handle.
for module in (test_expressions, test_plan, test_reports, test_types):
    for name, test in vars(module).items():
        code = getattr(test, "__code__", None) if name.startswith("test_") else None
        if code and {"contractor", "gpu_contractor"} & {*code.co_varnames[: code.co_argcount]}:
            globals()[name] = test
for name in (
    "test_a_network_replays_as_a_graph_with_parallel_branches",
    "test_a_plan_can_be_captured",
    "test_dropping_a_plan_does_not_break_a_capture",
    "test_deterministic_runs_agree_bit_for_bit",
    "test_a_large_intermediate_is_sliced",
    "test_one_handle_serves_every_call",
):
    del globals()[name]


@dataclass(frozen=True)
class Spreader(Contractor):
    devices: tuple[int, ...]

    def einsum(self, *arguments, **options):
        return super().einsum(*arguments, **{"devices": self.devices, **options})

    def plan(self, *arguments, **options):
        return super().plan(*arguments, **{"devices": self.devices, **options})


@pytest.fixture(params=[pytest.param("cutensormg", marks=pytest.mark.gpu)])
def contractor(request):
    """It lists every GPU that there is, and at least three times one."""
    if isinstance(found := team.open_team(all_gpus()), str):
        (pytest.fail if os.environ.get("PLAIT_REQUIRE_WHEELS") else pytest.skip)(found)
    return Spreader(request.param, (*all_gpus(), 0, 0)[:16])


@pytest.fixture
def gpu_contractor(contractor):
    return contractor


operands = test_plan.operands


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", [1, 2, 4, 7, 16])
def test_each_side_is_cut_whether_or_not_it_divides(contractor, rng, cupy, dtype, count):
    def poisoned(size):
        memory = cupy.get_default_memory_pool().malloc(size)
        memory.memset(255, size)  # NaN of any type
        return memory

    for subscripts, extents, side in [
        ("ab,bc->ac", {"a": 1031, "b": 517, "c": 260}, "rows"),
        ("ba,cb->ac", {"a": 33, "b": 2050, "c": 448}, "columns"),
        ("zab,bzc->acz", {"z": 101, "a": 9, "b": 40, "c": 12}, "batches"),
        ("zab,zbc->zac", {"z": 3, "a": 75, "b": 40, "c": 12}, "rows"),
        ("ab,b->a", {"a": 3, "b": 5000}, "rows"),
    ]:
        arrays = contractor.arrays(*operands_for(rng, subscripts, extents, dtype))
        devices = (all_gpus() * count)[:count]
        with contractor.plan(subscripts, *arrays, devices=devices, allocator=poisoned) as plan:
            assert "cutensormg blocks" in plan.explain() and f" {side} by " in plan.explain()
            assert_einsum(plan(*arrays), subscripts, *arrays)


@both_ways
def test_a_gpu_other_than_the_operands_takes_its_memory_from_its_pool(contractor, planned, rng, cupy, monkeypatch):
    from plait._runtime.cuda.gpu import Gpu

    others = team.Team([Gpu(0)])  # plait takes a second object for another GPU
    monkeypatch.setattr(cutensormg, "open_team", lambda devices: others)
    forget_contractions(monkeypatch)
    subscripts, allocator = "ab,bc,cd->da", Tracking(cupy)
    operands = operands_for(rng, subscripts, 301)
    arrays, stream = contractor.arrays(*operands), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    with stream:
        keep_busy(cupy, stream)
        arrays[0] *= 2
        found = contractor.run(planned, subscripts, *arrays, devices=[0, 0], allocator=allocator)
        assert_einsum(found, subscripts, *operands, alpha=2)
    assert allocator.peak < 4.1 * operands[0].nbytes  # an intermediate and three packed copies
    monkeypatch.setattr(others.gpus[0], "free_bytes", lambda: 0)
    with refused(MemoryError, "on cuda:0, which has 0 bytes free"):
        contractor.run(planned, "ab,bc", *arrays[:2], devices=[0])


@both_ways
def test_host_operands_go_to_the_first_gpu(contractor, planned, rng):
    torch = pytest.importorskip("torch")
    a, b = operands_for(rng, "ab,bc", 50)
    for devices in ([0], range(1), np.array([0, 0]), ("cuda:0", torch.device("cuda:0"), np.int8(0))):
        found = contractor.run(planned, "ab,bc", a, b, devices=devices)
        assert type(found) is np.ndarray
        assert_einsum(found, "ab,bc", a, b)
    out = torch.ones(50, 50, dtype=torch.float64)
    assert contractor.run(planned, "ab,bc", a, b, out=out, beta=2) is out
    assert_einsum(out, "ab,bc", a, b, beta=2, old=1)


def test_by_default_it_takes_every_gpu_and_auto_never_takes_it(contractor, cupy):
    a = cupy.ones((64, 64))
    assert f"on GPUs {', '.join(map(str, all_gpus()))};" in contractor.plan("ab,bc", a, a, devices=None).explain()
    assert "cutensormg: declined: it runs only when it is named" in plait.plan(plait.einsum, "ab,bc", a, a).explain()


def test_a_repeated_call_follows_its_devices(contractor, cupy, monkeypatch):
    seen, a, devices = [], cupy.ones((23, 23)), [0]
    monkeypatch.setattr(cutensormg, "cut", lambda step: seen.append(step.devices) or cut(step))
    for _ in range(2):
        for _ in range(2):
            assert (contractor.einsum("xy,yz", a, a, devices=devices) == 23).all()
        devices.append(0)
    assert seen == [(0,), (0, 0)]


def test_slices_keep_the_limit(contractor, rng, cupy):
    subscripts, allocator = "ab,bc,cd->ad", Tracking(cupy)
    operands, old = operands_for(rng, subscripts, {"a": 20_011, "b": 300, "c": 301, "d": 50}), random_values(rng, 50)
    arrays, out = contractor.arrays(*operands), cupy.tile(cupy.array(old), (20_011, 1))
    with contractor.plan(subscripts, *arrays, optimize=False, memory_limit=100 << 20, allocator=allocator) as plan:
        assert "Slices: none" not in plan.explain()
        assert_einsum(plan(*arrays, out=out, beta=2), subscripts, *operands, beta=2, old=old)
    assert allocator.peak <= 100 << 20


def test_gradients(contractor, rng):
    torch = pytest.importorskip("torch")
    subscripts = "ab,bc,cd->ad"
    tensors = [
        torch.tensor(each, device="cuda").requires_grad_() for each in operands_for(rng, subscripts, 37, complex)
    ]
    expected = torch.autograd.grad(torch.einsum(subscripts, *tensors).abs().sum(), tensors)

    def loss(*tensors):
        return plait.einsum(subscripts, *tensors, backend="cutensormg", devices=[0, 0]).abs().sum()

    for function in (loss, torch.compile(loss, backend="aot_eager")):
        torch.testing.assert_close(torch.autograd.grad(function(*tensors), tensors), expected)


def test_a_capture_is_refused_and_survives(contractor, cupy):
    a, out = cupy.ones((40, 40)), cupy.zeros((40, 40))
    plan, dropped = (contractor.plan("ab,bc", a, a) for _ in range(2))
    dropped(a, a)
    with capturing(cupy) as graphs:
        with refused(ValueError, "backend='cutensormg' cannot be captured"):
            plan(a, a, out=out)
        del dropped
        gc.collect()
        out += 1
    graphs[0].launch()
    assert (host(out) == 1).all() and (plan(a, a) == 40).all()


@both_ways
def test_what_needs_a_gpu_to_be_refused(contractor, planned, cupy):
    a = cupy.ones((2, 2))
    with refused(RuntimeError, "cuda:999 was asked for, but the GPUs here are"):
        contractor.run(planned, "ij,jk", a, a, devices=[0, 999])
    with refused(ValueError, "backend='cutensormg' has no int64"):
        contractor.run(planned, "ij,jk", a.astype(int), a.astype(int))
    with refused(ValueError, "runs on a GPU, but the work is on cpu"):
        contractor.run(planned, "ij,jk", a.get(), a.get(), device="cpu")


@both_ways
@pytest.mark.parametrize(
    ("kind", "message", "options"),
    [
        (TypeError, "devices=0 is not a list of GPUs", {"devices": 0}),
        (TypeError, "devices='cuda:0' is not a list of GPUs", {"devices": "cuda:0"}),
        (ValueError, "must list from 1 to 16 GPUs", {"devices": []}),
        (ValueError, "must list from 1 to 16 GPUs", {"devices": range(10**30)}),
        *((ValueError, "in devices=.* is not a GPU", {"devices": [0, each]}) for each in (-1, 0.0, True, "cpu", [0])),
        (ValueError, "only for backend='cutensormg', but backend='auto'", {"backend": "auto", "devices": [0]}),
        (ValueError, "only for backend='cutensormg', but backend='numpy'", {"backend": "numpy", "devices": []}),
        (ValueError, "cuTENSORMg does not promise", {"deterministic": True}),
        (ValueError, "runs on a GPU, but the work is on cpu", {}),
    ],
)
def test_bad_options(planned, kind, message, options):
    options = {"backend": "cutensormg", **options}
    with refused(kind, message):
        Contractor(options.pop("backend")).run(planned, "ij,jk", np.eye(2), np.eye(2), **options)


@both_ways
def test_sparse_operands_are_refused(planned):
    arguments = "ij,jk", np.eye(2), plait.matrix(np.eye(2))
    with refused(TypeError, "takes only dense operands, but operand 1"):
        Contractor("cutensormg").run(planned, *arguments, devices=[0])
    with refused(ValueError, "only for backend='cutensormg'"):
        Contractor("auto").run(planned, *arguments, devices=[0])

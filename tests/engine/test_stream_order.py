"""Every operation across streams and graphs. On the emulator, each access that lacks a wait fails its test."""

import gc

import pytest

import plait
from plait._runtime.devices import open_gpu
from tests.engine.cases import assert_result, every_case
from tests.helpers import Tracking, both_ways, capturing, keep_busy

pytestmark = [pytest.mark.gpu, every_case]


class Job:
    """A case on the GPU, with several sets of operands and a result for each."""

    def __init__(self, cupy, rng, case, count=3):
        self.case, self.source, self._wait = case, case.source(rng), cupy.cuda.Device().synchronize
        self.matrix = plait.matrix(self.source, device="cuda")
        self.operands = [[*map(cupy.asarray, case.operands(rng))] for _ in range(count)]
        self.outs = [self.once(*operands) for operands in self.operands]
        self.doubled = cupy.asarray(2 * self.source.data)
        self._wait()

    def once(self, *operands, **options):
        return self.case.operation(*self.case.arguments(self.matrix, *operands), **options)

    def plan(self, **options):
        arguments = self.case.arguments(self.matrix, *self.operands[0])
        return plait.plan(self.case.operation, *arguments, out=self.outs[0], tune=False, mutable=True, **options)

    def check(self, *scales):
        """Each result is that of the matrix times its scale."""
        self._wait()
        for out, operands, scale in zip(self.outs, self.operands, scales, strict=True):
            assert_result(out, self.case, scale * self.source, operands)


@pytest.fixture
def job(cupy, rng, case):
    return Job(cupy, rng, case)


@pytest.fixture
def streams(cupy):
    own = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    return {"0": cupy.cuda.Stream.null, "a": own[0], "b": own[1]}


@both_ways
@pytest.mark.parametrize("order", ["0ab0", "a0ba", "ab0b", "00a0"])
def test_runs_on_any_streams_with_new_values_between(cupy, job, streams, planned, order):
    call, (first, second, writer, third) = job.plan() if planned else job.once, map(streams.get, order)
    keep_busy(cupy, first, 5)
    call(*job.operands[0], out=job.outs[0], stream=first)
    call(*job.operands[1], out=job.outs[1], stream=second)
    job.matrix.set_values(job.doubled, stream=writer)
    call(*job.operands[2], out=job.outs[2], stream=third)
    job.check(1, 1, 2)


@both_ways
def test_repeated_calls_follow_the_current_stream(cupy, job, streams, planned):
    call = job.plan() if planned else job.once
    for place, stream in enumerate(streams.values()):
        with stream:
            keep_busy(cupy, stream, 5)
            copies = [each.copy() for each in job.operands[place]]
            job.outs[place] = [call(*copies) for _ in range(4)][-1]
    job.check(1, 1, 1)


@both_ways
def test_runs_on_any_streams_read_external_values(cupy, job, streams, planned):
    job.matrix = job.matrix.with_values(job.doubled)
    call = job.plan() if planned else job.once
    for operands, out, stream in zip(job.operands, job.outs, streams.values(), strict=True):
        keep_busy(cupy, stream, 5)
        call(*operands, out=out, stream=stream)
    job.check(2, 2, 2)


@pytest.mark.parametrize("how", ["close", "drop", "drop with an allocator"])
def test_memory_stays_until_the_queued_work_is_done(cupy, job, streams, how):
    plan = job.plan(allocator=Tracking(cupy) if "allocator" in how else None)
    for operands, out, stream in zip(job.operands, job.outs, streams.values(), strict=True):
        keep_busy(cupy, stream, 5)
        plan(*operands, out=out, stream=stream)
    if how == "close":
        plan.close()
    del plan, job.matrix
    job.check(1, 1, 1)


def test_a_graph_and_calls_on_other_streams_share_a_plan(cupy, job, streams):
    with job.plan() as plan:
        with capturing(cupy) as graphs:
            plan(*job.operands[0], out=job.outs[0])
        job.matrix.set_values(job.doubled, stream=streams["b"])
        for _ in range(2):
            plan(*job.operands[1], out=job.outs[1])
            graphs[0].launch(streams["a"])
            plan(*job.operands[1], out=job.outs[1])
            plan(*job.operands[2], out=job.outs[2], stream=streams["b"])
    job.check(2, 2, 2)


def test_a_captured_plan_outlives_its_last_reference(cupy, job):
    plan = job.plan()
    with capturing(cupy) as graphs:
        plan(*job.operands[0], out=job.outs[0])
    job.matrix.set_values(job.doubled)
    del plan, job.matrix
    gc.collect()
    graphs[0].launch()
    job.check(2, 1, 1)


def test_a_capture_survives_the_freeing_of_memory_that_earlier_work_used(cupy, job):
    with job.plan() as plan:
        stream = cupy.cuda.Stream(non_blocking=True)
        keep_busy(cupy, stream)
        # When that work is done, the next call lets go of the last block, and its pool gives all back to the driver.
        open_gpu().hold_until_done(Tracking(cupy)(512), stream.ptr)
        with capturing(cupy) as graphs:
            assert open_gpu().pending_frees
            plan(*job.operands[0], out=job.outs[0])
        job.matrix.set_values(job.doubled)
        graphs[0].launch()
        job.check(2, 1, 1)

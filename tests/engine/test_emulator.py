"""The emulator finds the faults that are planted in plait's ordering, and shows what a call queues."""

import pytest

from plait._core.stream_order import StreamOrder
from tests.engine import test_stream_order as ordered
from tests.engine.cases import CASES
from tests.engine.test_stream_order import Job, streams  # noqa: F401
from tests.helpers import capturing

pytestmark = pytest.mark.gpu


def _on_three_streams(cupy, job, own):
    ordered.test_runs_on_any_streams_with_new_values_between(cupy, job, own, True, "ab0b")


def _dropped(cupy, job, own):
    ordered.test_memory_stays_until_the_queued_work_is_done(cupy, job, own, "drop")


@pytest.mark.parametrize("name", ["long row", "solve", "einsum", "sparse einsum"])
@pytest.mark.parametrize(
    ("removed", "scenario", "fault"),
    [
        ("plait._runtime.cuda.ordering.Event.hold_back", _on_three_streams, "does not wait for it"),
        ("plait._runtime.cuda.ordering.Usage.free_when_done", _dropped, "a pool's next user writes"),
    ],
    ids=["no waits", "early frees"],
)
def test_a_planted_fault_is_found(emulator, cupy, rng, streams, monkeypatch, name, removed, scenario, fault):  # noqa: F811
    monkeypatch.setattr(removed, lambda *arguments, **options: None)
    scenario(cupy, Job(cupy, rng, CASES[name]), streams)
    assert any(fault in each for each in emulator.faults)
    emulator.faults.clear()


def test_a_graph_whose_memory_is_gone_is_found(emulator, cupy, rng, monkeypatch):
    monkeypatch.setattr(StreamOrder, "keep_for_graph", lambda order, owner: None)
    ordered.test_a_captured_plan_outlives_its_last_reference(cupy, Job(cupy, rng, CASES["vector"]))
    assert "csr_tiles touches memory that is free" in emulator.faults
    emulator.faults.clear()


@pytest.mark.parametrize("breach", [lambda cupy: cupy.zeros(3), lambda cupy: cupy.cuda.Device().synchronize()])
def test_allocating_or_waiting_breaks_a_capture(emulator, cupy, breach):
    with pytest.raises(RuntimeError, match="CAPTURE_INVALIDATED"), capturing(cupy), pytest.raises(RuntimeError):
        breach(cupy)
    emulator.faults.clear()


@pytest.mark.parametrize("name", ["vector", "columns", "einsum of one product"])
def test_a_repeated_call_on_the_default_stream_is_one_launch(emulator, cupy, rng, name):
    job = Job(cupy, rng, CASES[name])
    plan = job.plan()
    emulator.log.clear()
    job.once(*job.operands[0])
    plan(*job.operands[0])
    kernels = ["batch_product", "csr_columns"] if name == "columns" else ["csr_tiles"] * 2
    assert [*emulator.log] == [(kernel, 0) for kernel in kernels]


def test_a_planned_contraction_replays_all_but_its_last_step(emulator, cupy, rng):
    job = Job(cupy, rng, CASES["einsum"])
    plan = job.plan()
    emulator.log.clear()
    job.outs = [plan(*operands) for operands in job.operands]
    assert [what for what, _ in emulator.log] == ["graph", "loop", "record"] * 3
    job.check(1, 1, 1)

import pytest

from plait._core.choice import Backend, Candidate, Declined, choose
from plait._core.problem import Problem
from plait._errors import OutOfMemoryError
from plait._runtime.host.allowance import OutOfTime, allowing, require_time
from tests.helpers import refused


def too_large():
    raise OutOfMemoryError("no room")


class Task(Problem):
    name, on_gpu = "task", False


class HarderTask(Task):
    name = "harder task"


def backend(*offers):
    return Backend(on_gpu=False, table={Task: lambda problem: offers})


BACKENDS = {
    "absent": backend(Declined("not installed")),
    "greedy": backend(Candidate("big", too_large)),
    "own": backend(Candidate("slow", lambda: 3.0), Candidate("fast", lambda: 1.0)),
    "vendor": backend(Candidate("as fast", lambda: 0.999)),
}


def test_a_new_kind_of_problem_is_declined_even_if_its_base_has_an_entry():
    with refused(ValueError, "own: declined: it has no harder task"):
        choose(HarderTask(), BACKENDS, "auto")


def test_by_rule_the_first_that_builds():
    kernel, choice = choose(Task(), BACKENDS, "auto")
    assert (kernel, choice.backend, choice.name) == (3.0, "own", "slow")
    assert choice.notes == (
        "absent: declined: not installed",
        "greedy big: failed: no room",
        "own slow: taken by rule",
        "own fast: not tried",
        "vendor: not tried",
    )


def test_by_timing_a_later_one_must_clearly_win():
    assert choose(Task(), BACKENDS, "auto", seconds_of=lambda kernel: kernel)[1].name == "fast"


def test_a_repeatable_choice_never_depends_on_free_memory():
    with refused(MemoryError, "no room"):
        choose(Task(), BACKENDS, "auto", repeatable=True)


@pytest.mark.parametrize(
    ("name", "kind", "why"), [("absent", ValueError, "not installed"), ("greedy", MemoryError, "no room")]
)
def test_a_named_back_end_raises_with_its_reason(name, kind, why):
    with refused(kind, why):
        choose(Task(), BACKENDS, name)


def test_a_candidate_with_no_time_to_compile_is_left_out_of_tuning_but_stops_the_rule():
    backends = {"own": backend(Candidate("new", lambda: require_time(100) or 1.0), Candidate("old", lambda: 2.0))}
    with allowing(10) as allowance:
        assert choose(Task(), backends, "auto", seconds_of=float)[1].notes[0] == "own new: not compiled yet"
        assert allowance.lacked == 100
        with pytest.raises(OutOfTime):
            choose(Task(), backends, "auto")
    assert choose(Task(), backends, "auto")[1].name == "new"

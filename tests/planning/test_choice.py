import pytest

from plait._errors import OutOfMemoryError
from plait._planning.choice import Candidate, Declined, choose
from tests.helpers import refused


def too_large():
    raise OutOfMemoryError("no room")


BACKENDS = {
    "absent": lambda problem: [Declined("not installed")],
    "greedy": lambda problem: [Candidate("big", too_large)],
    "own": lambda problem: [Candidate("slow", lambda: 3.0), Candidate("fast", lambda: 1.0)],
    "vendor": lambda problem: [Candidate("as fast", lambda: 0.999)],
}


def test_by_rule_the_first_that_builds():
    kernel, choice = choose("it", BACKENDS, "auto")
    assert (kernel, choice.backend, choice.name) == (3.0, "own", "slow")
    assert choice.notes == (
        "absent: declined: not installed",
        "greedy big: failed: no room",
        "own slow: taken by rule",
        "own fast: not tried",
        "vendor: not tried",
    )


def test_by_timing_a_later_one_must_clearly_win():
    assert choose("it", BACKENDS, "auto", seconds_of=lambda kernel: kernel)[1].name == "fast"


def test_a_repeatable_choice_never_depends_on_free_memory():
    with refused(MemoryError, "no room"):
        choose("it", BACKENDS, "auto", repeatable=True)


@pytest.mark.parametrize(
    ("name", "kind", "why"), [("absent", ValueError, "not installed"), ("greedy", MemoryError, "no room")]
)
def test_a_named_back_end_raises_with_its_reason(name, kind, why):
    with refused(kind, why):
        choose("it", BACKENDS, name)

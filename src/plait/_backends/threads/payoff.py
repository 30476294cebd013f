"""When `auto` takes the threads: once SciPy has cost, or will, clearly more time than they need to start.

The model is rough. Being off by a factor only moves the call at which they start.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple, TypeAlias

from plait._backends.threads.code import is_loaded, was_compiled
from plait._backends.threads.jobs import Instance
from plait._matrix.pattern import Pattern
from plait._runtime.host.thread_limits import thread_count

# To load the kernels from the disk, and to compile them. The model of SciPy below is low, by up to three times.
_LOADING_SECONDS, _COMPILING_SECONDS = 0.15, 6.0
_SHORTEST_SECONDS = 1e-4  # of SciPy's, below which more threads gain nothing
_LARGE_SECONDS = 1e-3  # from which a plan is worth a compilation
_MOST_GAIN = 0.8  # of SciPy's time
_GATHERING_SECONDS = 8e-9  # an entry, to read a transpose's values where they lie, which misses the cache

_PYTHON_SECONDS = 3e-5  # that `scipy` spends on a sum, a sparse product or a new triangle, beyond what the threads do

Instances: TypeAlias = tuple[Instance, ...]  # all that one operation needs
_missed_seconds: defaultdict[Instances, float] = defaultdict(float)  # by this process, for want of those kernels


class Work(NamedTuple):
    seconds: float  # on `scipy`
    gain_on_one_core: float  # the part of that which the better kernel saves alone; negative if it is the worse one
    wins_at_any_size: bool = False  # once it is loaded
    uses_one_core: bool = False

    @classmethod
    def of_product(cls, pattern: Pattern, width: int, through_order: bool) -> Work:
        seconds_an_entry = 1e-9 if width == 1 else 1e-9 + 0.4e-9 * width
        gain = (0.0 if width == 1 else 0.3) - through_order * _GATHERING_SECONDS / seconds_an_entry
        return cls(pattern.nnz * seconds_an_entry, gain)

    @classmethod
    def of_sampling(cls, pattern: Pattern, depth: int) -> Work:
        return cls(pattern.nnz * (10e-9 + 1e-9 * depth), 0.6)

    @classmethod
    def of_sum(cls, a: Pattern, b: Pattern) -> Work:
        return cls(_PYTHON_SECONDS + (a.nnz + b.nnz) * 2e-9, 0.5, wins_at_any_size=True)

    @classmethod
    def of_sparse_product(cls, a: Pattern, b: Pattern) -> Work:
        return cls(_PYTHON_SECONDS + a.nnz * (b.mean_row + 1) * 5e-9, 0.5, wins_at_any_size=True)

    @classmethod
    def of_solve(cls, triangle: Pattern, width: int, prepares: bool = False) -> Work:
        """If it `prepares`, the work includes the copy that `scipy` makes of the triangle."""
        seconds = 1e-5 + (triangle.nnz + 3 * triangle.shape[0]) * (0.5e-9 + 0.5e-9 * width)
        seconds += prepares * (_PYTHON_SECONDS + triangle.nnz * 1e-8)
        return cls(seconds, 0.4, wins_at_any_size=True, uses_one_core=True)

    @property
    def is_worth_sharing(self) -> bool:
        return self.wins_at_any_size or self.seconds >= _SHORTEST_SECONDS

    @property
    def is_large(self) -> bool:
        return self.seconds >= _LARGE_SECONDS

    def saved_seconds(self) -> float:
        if not self.is_worth_sharing:
            return 0.0
        threads = 1 if self.uses_one_core or self.seconds < _SHORTEST_SECONDS else thread_count()
        return self.seconds * min(max(1 - (1 - self.gain_on_one_core) / threads, 0), _MOST_GAIN)


def are_loaded(instances: Instances) -> bool:
    return all(map(is_loaded, instances))


def start_is_repaid(instances: Instances, missed_seconds: float) -> bool:
    """Adds that time to what earlier calls on any matrix have missed, and says whether the total repays the start."""
    if are_loaded(instances):
        return True
    _missed_seconds[instances] = total = _missed_seconds[instances] + missed_seconds
    return total >= _COMPILING_SECONDS or (total >= _LOADING_SECONDS and all(map(was_compiled, instances)))


def why_not(work: Work, instances: Instances, planned: bool, deterministic: bool) -> str:
    """Says why `auto` should not take the threads, or "". Under `deterministic`, cores and history must not count."""
    if deterministic:
        always_pays = planned and work.is_large and work.gain_on_one_core >= 0
        return "" if always_pays else "under deterministic=True it is taken only for a large plan that cannot lose"
    if work.wins_at_any_size and are_loaded(instances):
        return ""
    if not (saved := work.saved_seconds()):
        return "it has too few cores to gain" if work.is_worth_sharing else "it would gain nothing on so little work"
    if planned and work.seconds >= _SHORTEST_SECONDS and (work.is_large or all(map(was_compiled, instances))):
        return ""
    return "" if start_is_repaid(instances, saved) else "so little work would not repay its start"

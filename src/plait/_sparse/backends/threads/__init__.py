"""plait's own kernels for the host, on all its cores. Numba compiles them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from plait._planning.choice import NEEDS_THE_HOST, Candidate, Declined
from plait._sparse.backends.threads.code import why_no_numba
from plait._sparse.backends.threads.payoff import Work, why_not
from plait._sparse.backends.threads.products import Multiply, product_instance, reads_through_order
from plait._sparse.backends.threads.sampled import Sampled, sampled_instance
from plait._sparse.dense_result.problem import Problem
from plait._sparse.sparse_result.problem import SampledProblem


def candidates(problem: Any) -> Iterator[Candidate[Any] | Declined]:
    if problem.place.gpu:
        yield NEEDS_THE_HOST
    elif type(problem) not in (Problem, SampledProblem):
        yield Declined("it has only products with a dense operand, and sampled products")
    elif reason := why_no_numba():
        yield Declined(reason)
    elif isinstance(problem, SampledProblem):
        work = Work.of_sampling(problem.pattern, problem.depth)
        reason = why_not(work, sampled_instance(problem), problem.planned, problem.deterministic)
        yield Candidate("csr", lambda: Sampled(problem), unless_asked=reason)
    else:
        reason = "single calls move to it once they have repaid its start"  # `pacing.py` sees to that
        if problem.planned:
            work = Work.of_product(problem.pattern, problem.form.width, reads_through_order(problem))
            reason = why_not(work, product_instance(problem), True, problem.deterministic)
        yield Candidate("csr", lambda: Multiply(problem), unless_asked=reason)

"""plait's own kernels for the host, on all its cores. Numba compiles them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from plait._backends.shared.matrices.members import MemberProducts, MemberSamples, one_sampled_product
from plait._backends.threads.code import why_no_numba
from plait._backends.threads.jobs import Instance
from plait._backends.threads.payoff import Work, why_not
from plait._backends.threads.products import Multiply, instance_for, product_instance, reads_through_order
from plait._backends.threads.sampled import Sampled, sampled_instance
from plait._backends.threads.solve import Solve, solve_instance
from plait._backends.threads.sparse_product import SparseProduct, sparse_product_instances
from plait._backends.threads.sum import Sum, sum_instances
from plait._core.choice import Backend, Candidate, Declined, Offers
from plait._problems.batches import BatchProblem, BatchProductProblem, BatchSampledProblem
from plait._problems.dense_results import MultiplyProblem, SolveProblem
from plait._problems.sparse_results import ProductProblem, SampledProblem, SumProblem


def _entry(
    name: str, build: Callable[[Any], Any], why_not_by_rule: Callable[[Any], str]
) -> Callable[[Any], Offers[Any]]:
    def offers(problem: Any) -> Offers[Any]:
        if absent := why_no_numba():
            return [Declined(absent)]
        return [Candidate(name, lambda: build(problem), unless_asked=why_not_by_rule(problem))]

    return offers


def _why_not_multiply(problem: MultiplyProblem) -> str:
    if not problem.planned:
        return "single calls move to it once they have repaid its start"  # `auto_plan.py` sees to that
    work = Work.of_product(problem.pattern, problem.layouts.width, reads_through_order(problem))
    return why_not(work, (product_instance(problem),), True, problem.deterministic)


def _why_not_solve(problem: SolveProblem) -> str:
    work = Work.of_solve(problem.pattern, problem.layouts.width, prepares=not problem.planned)
    instance = solve_instance(problem.pattern.indices.dtype, problem.values.dtype, problem.layouts.y_dtype)
    return why_not(work, (instance,), problem.planned, problem.deterministic)


def _why_not_sample(problem: SampledProblem) -> str:
    work = Work.of_sampling(problem.pattern, problem.depth)
    return why_not(work, (sampled_instance(problem),), problem.planned, problem.deterministic)


def _why_not_sum(problem: SumProblem) -> str:
    return why_not(Work.of_sum(problem.a, problem.b), sum_instances(problem), problem.planned, problem.deterministic)


def _why_not_sparse_product(problem: ProductProblem) -> str:
    work, planned = Work.of_sparse_product(problem.a, problem.b), problem.planned and not problem.single_call
    return why_not(work, sparse_product_instances(problem), planned, problem.deterministic)


def _why_not_for_members(problem: BatchProblem, one: Work, instance: Instance) -> str:
    return why_not(one._replace(seconds=one.seconds * problem.members), (instance,), False, problem.deterministic)


def _why_not_products(problem: BatchProblem) -> str:
    instance = instance_for(problem.pattern.indices.dtype, problem.dtypes[0], problem.dtypes[-1], False)
    return _why_not_for_members(problem, Work.of_product(problem.pattern, problem.width, False), instance)


def _why_not_samples(problem: BatchProblem) -> str:
    instance = sampled_instance(one_sampled_product(problem))
    return _why_not_for_members(problem, Work.of_sampling(problem.pattern, problem.width), instance)


def _products(problem: BatchProblem) -> Offers[Any]:
    if problem.is_extreme:
        return [Declined("it has no maximum or minimum")]
    return _entry("members", partial(MemberProducts, build=Multiply), _why_not_products)(problem)


BACKEND = Backend[Any](
    on_gpu=False,
    table={
        MultiplyProblem: _entry("csr", Multiply, _why_not_multiply),
        SolveProblem: _entry("substitution", Solve, _why_not_solve),
        SampledProblem: _entry("csr", Sampled, _why_not_sample),
        SumProblem: _entry("merge", Sum, _why_not_sum),
        ProductProblem: _entry("gustavson", SparseProduct, _why_not_sparse_product),
        BatchProductProblem: _products,
        BatchSampledProblem: _entry("members", partial(MemberSamples, build=Sampled), _why_not_samples),
    },
)

"""SciPy's kernels, on one core of the host."""

from typing import Any

from plait._backends.scipy import batches
from plait._backends.scipy.dense_results import Multiply, Solve
from plait._backends.scipy.on_pattern import Entrywise, Masked
from plait._backends.scipy.product import Product
from plait._backends.scipy.sampled import Sampled
from plait._backends.scipy.sum import Sum
from plait._core.choice import Backend, Candidate, Offers, only
from plait._problems import batches as problems
from plait._problems.dense_results import MultiplyProblem, SolveProblem
from plait._problems.sparse_results import (
    EntrywiseProblem,
    MaskedProblem,
    ProductProblem,
    SampledProblem,
    SumProblem,
)


def _multiply(problem: MultiplyProblem) -> Offers[Any]:
    # A transposed copy that is made anew at each call never pays.
    if not problem.transposed or (problem.planned and not problem.changes_externally):
        yield Candidate("csr", lambda: Multiply(problem, as_csc=False))
    if problem.transposed:
        yield Candidate("csc", lambda: Multiply(problem, as_csc=True))


BACKEND = Backend[Any](
    on_gpu=False,
    table={
        MultiplyProblem: _multiply,
        SolveProblem: only("substitution", Solve),
        SumProblem: only("merge", Sum),
        ProductProblem: only("gustavson", Product),
        SampledProblem: only("gather", Sampled),
        MaskedProblem: only("search", Masked),
        EntrywiseProblem: only("entrywise", Entrywise),
        problems.BatchProductProblem: only("members", batches.product),
        problems.ChosenProductProblem: only("members", batches.ChosenProduct),
        problems.SoftmaxProblem: only("members", batches.Softmax),
        problems.SoftmaxGradientProblem: only("members", batches.SoftmaxGradient),
        problems.BatchSampledProblem: only("members", batches.sampled_product),
        problems.ChosenSampledProblem: only("members", batches.ChosenSampled),
        problems.SampledAddProblem: only("members", batches.SampledAdd),
    },
)

"""SVD and QR on a GPU: large matrices by cuSOLVER and cuBLAS, and small ones by plait's kernels, all in one launch."""

from typing import Any

from plait._backends.cusolver.library import open_library
from plait._backends.cusolver.qr import Qr
from plait._backends.cusolver.svd import Svd
from plait._core.choice import Backend, Candidate, Declined, Offers
from plait._problems.decompositions import DecompositionProblem, QrProblem, SvdProblem

_MOST_ELEMENTS = 2**31 - 1


def _offers(problem: DecompositionProblem) -> Offers[Any]:
    assert problem.place.gpu
    library = open_library(problem.place.gpu)
    if isinstance(library, str):
        return [Declined(library)]
    if (problem.rows * problem.columns).max() > _MOST_ELEMENTS:
        return [Declined("it takes no matrix of 2^31 elements or more")]
    if isinstance(problem, SvdProblem):
        return [Candidate("svd", lambda: Svd(problem, library))]
    return [Candidate("qr", lambda: Qr(problem, library))]


BACKEND = Backend[Any](on_gpu=True, table={SvdProblem: _offers, QrProblem: _offers})

"""The back ends, in the order that `auto` tries them. A new one is a folder and a line here."""

from plait._planning.choice import Backend
from plait._sparse.backends import cusparse, native, scipy
from plait._sparse.spmv.problem import Kernel, Problem

SPMV_BACKENDS: dict[str, Backend[Problem, Kernel]] = {
    "native": native.spmv_candidates,
    "cusparse": cusparse.spmv_candidates,
    "scipy": scipy.spmv_candidates,
}

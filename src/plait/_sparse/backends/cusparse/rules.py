"""cuSPARSE's SpMV algorithms, and when each must not run."""

from dataclasses import dataclass

from packaging.version import Version

from plait._sparse.spmv.problem import Problem


@dataclass(frozen=True)
class Algorithm:
    name: str
    format: str
    constant: str  # in cusparseSpMVAlg_t
    repeatable: bool


ALGORITHMS = (
    Algorithm("csr_alg1", "csr", "CSR_ALG1", repeatable=False),
    Algorithm("csr_alg2", "csr", "CSR_ALG2", repeatable=True),
    Algorithm("coo_alg1", "coo", "COO_ALG1", repeatable=False),
    Algorithm("coo_alg2", "coo", "COO_ALG2", repeatable=True),
    Algorithm("csc", "csc", "CSR_ALG1", repeatable=False),  # a transpose, read from the matrix's own arrays
)

# The first release of cuSPARSE without each bug, from NVIDIA's release notes.
_MIXED_TYPES_FIXED = Version("12.6.3")  # CUDA 13.0.1
_CSC_FAULT_FIXED = Version("12.8.2")  # CUDA 13.3.1
_LARGE_COUNTS_FIXED = Version("12.8")  # seen failing in 12.5.4 and working in 12.8


def why_not(algorithm: Algorithm, problem: Problem, version: Version) -> str | None:
    if problem.deterministic and not algorithm.repeatable:
        return "its last bits change from run to run"
    if algorithm.format == "csc" and version < _CSC_FAULT_FIXED:
        return f"CSC products can fault before cuSPARSE {_CSC_FAULT_FIXED}, and this is {version}"
    if problem.values.dtype.kind != problem.y_dtype.kind and version < _MIXED_TYPES_FIXED:
        return f"products of mixed types can be wrong before cuSPARSE {_MIXED_TYPES_FIXED}, and this is {version}"
    if problem.pattern.nnz >= 2**31 and version < _LARGE_COUNTS_FIXED:
        return f"2^31 entries or more can fail before cuSPARSE {_LARGE_COUNTS_FIXED}, and this is {version}"
    return None

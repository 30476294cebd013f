"""cuSPARSE's SpMV algorithms, when each must not run, and what each must be spared."""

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

# The first release of cuSPARSE that is known to be free of each bug.
_MIXED_TYPES_FIXED = Version("12.6.3")  # CUDA 13.0.1
_CSC_FAULT_FIXED = Version("12.8.2")  # CUDA 13.3.1
_LARGE_COUNTS_FIXED = Version("12.8")  # seen failing in 12.5.4 and working in 12.8
_LOST_BETA_FIXED = Version("12.6.3")  # 12.1.2's CSR_ALG2 drops beta y for a matrix of one entry


def why_not(algorithm: Algorithm, problem: Problem, version: Version) -> str | None:
    if problem.deterministic and not algorithm.repeatable:
        return "its last bits change from run to run"
    if algorithm.format == "csc" and version < _CSC_FAULT_FIXED:
        return f"CSC products can fault before cuSPARSE {_CSC_FAULT_FIXED}, and this is {version}"
    if problem.pattern.nnz >= 2**31 and version < _LARGE_COUNTS_FIXED:
        return f"2^31 entries or more can fail before cuSPARSE {_LARGE_COUNTS_FIXED}, and this is {version}"
    return None


def mixes_real_and_complex(version: Version) -> bool:
    return version >= _MIXED_TYPES_FIXED


def keeps_beta(algorithm: Algorithm, version: Version) -> bool:
    return algorithm.constant != "CSR_ALG2" or version >= _LOST_BETA_FIXED

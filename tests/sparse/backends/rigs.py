"""Builds one GPU candidate for a product with a dense operand, on a GPU or on the emulator."""

from dataclasses import dataclass

import numpy as np
import pytest

from plait._backends.for_matrices import SPARSE_BACKENDS
from plait._backends.native.layouts.cluster_cut import ClusterCut
from plait._backends.native.layouts.clusters import Clusters
from plait._backends.native.layouts.dense import DenseCopy
from plait._backends.native.layouts.panels import Panels
from plait._backends.native.layouts.sweeps import Sweeps
from plait._backends.native.products.columns import NARROW_LANES, CsrColumns
from plait._core.choice import Declined
from plait._matrix.pattern import Pattern
from plait._problems.dense_results import MultiplyProblem, OperandLayouts
from plait._problems.layouts import packed
from plait._runtime.numbers.sparse_types import product_dtype
from plait._runtime.places import Place
from tests.helpers import assert_product, host, random_values

NATIVE = ["native csr", "unplanned csr", "unplanned scatter", "native sliced", "native panels"]
CUSPARSE = [f"cusparse {name}" for name in ("csr_alg1", "csr_alg2", "coo_alg1", "coo_alg2", "csc")]
# These are offered for large matrices alone.
_UNCONDITIONALLY = {
    "panels": Panels,
    "stripes": lambda gpu, problem: CsrColumns(gpu, problem, NARROW_LANES),
    "clusters": lambda gpu, problem: Clusters(gpu, problem, ClusterCut(gpu, problem)),
    "sweeps": Sweeps,
    "dense": DenseCopy,
}


@dataclass
class Rig:
    gpu: object
    label: str

    def pose(self, matrix, x_dtype=None, index_dtype="int32", transposed=False, conjugated=False, width=1, **traits):
        is_column_major = traits.pop("column_major", False)
        stored = matrix.T.tocsr() if transposed else matrix
        xp, x_dtype = self.gpu.xp, np.dtype(x_dtype or matrix.dtype)
        indices = (xp.asarray(array.astype(index_dtype)) for array in (stored.indptr, stored.indices))
        self.y_dtype = product_dtype(matrix.dtype, x_dtype)
        values = xp.array(stored.data.conj() if conjugated else stored.data)
        operands = zip(matrix.shape[::-1], (x_dtype, self.y_dtype), strict=True)
        strides = [packed((rows, width), dtype, is_column_major) for rows, dtype in operands]
        self.problem = MultiplyProblem(
            Place(self.gpu), Pattern.of(stored.shape, *indices), values, transposed, conjugated,
            OperandLayouts(x_dtype, self.y_dtype, width, *strides),
            **{"planned": "unplanned" not in self.label, **traits},
        )  # fmt: skip
        return self.problem

    def build(self, matrix, x_dtype=None, transposed=False, **options):
        """A kernel for `matrix @ x`. For those that take only transposes, the transpose is what is stored."""
        backend, name = self.label.replace("unplanned", "native").split()
        if self.label == "unplanned csr":
            options["deterministic"] = True  # or a transpose would be scattered
        problem = self.pose(matrix, x_dtype, transposed=transposed or name in ("scatter", "csc"), **options)
        if name in _UNCONDITIONALLY:
            return _UNCONDITIONALLY[name](self.gpu, problem)
        offer = next(offer for offer in SPARSE_BACKENDS[backend].offers(problem) if offer.name == name)
        if isinstance(offer, Declined):
            pytest.skip(offer.reason)
        return offer.build()

    def run(self, kernel, x, alpha=1.0, beta=0.0, old=np.nan, layout=lambda array: array):
        shape = self.problem.shape[0], *x.shape[1:]
        x, y = (layout(self.gpu.xp.asarray(each)) for each in (x, np.full(shape, old, self.y_dtype)))
        kernel.run([*map(self.gpu.address, (x, y))], [(*each.strides, 0)[:2] for each in (x, y)], alpha, beta, 0)
        return host(y)

    def check_kernel(self, rng, kernel, matrix, **layout):
        layouts = self.problem.layouts
        columns = [layouts.width] * (layouts.width > 1)
        x = random_values(rng, (matrix.shape[1], *columns), layouts.x_dtype)
        assert_product(self.run(kernel, x, **layout), matrix, x)
        # A second run also finds a scratch left dirty.
        old = random_values(rng, (matrix.shape[0], *columns), self.y_dtype)
        assert_product(self.run(kernel, x, -0.5, 2.0, old, **layout), matrix, x, -0.5, 2.0, old)
        return kernel

    def check(self, rng, matrix, x_dtype=None, **options):
        return self.check_kernel(rng, self.build(matrix, x_dtype, **options), matrix)

    def set_values(self, kernel, matrix, values, captured=False):
        """As a matrix does it: the kernel may refuse before anything changes."""
        commit = kernel.stage(self.gpu.xp.asarray(values), Place(self.gpu), captured)
        self.problem.values[...] = self.gpu.xp.asarray(values)
        commit()
        matrix.data = values


def rigs(*labels):
    labels = labels or NATIVE + CUSPARSE
    cases = [("emulated", label) for label in labels if "cusparse" not in label and "dense" not in label]
    cases += [("gpu", label) for label in labels]
    params = [pytest.param(case, id=" ".join(case), marks=[pytest.mark.gpu] * (case[0] == "gpu")) for case in cases]
    return pytest.mark.parametrize("rig", params, indirect=True)

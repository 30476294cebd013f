"""Every GPU candidate by itself, on the patterns and values that reach its edges."""

from dataclasses import dataclass

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from plait._planning.choice import Declined
from plait._runtime.devices import open_gpu
from plait._runtime.places import Place
from plait._sparse.backends import SPARSE_BACKENDS
from plait._sparse.backends.cusparse.rules import Fault
from plait._sparse.dense_result.problem import Form, Problem
from plait._sparse.pattern import Pattern
from tests.helpers import assert_product, host, random_values, refused, with_row_lengths

NATIVE = ["native csr", "native scatter", "native sliced"]
CUSPARSE = [f"cusparse {name}" for name in ("csr_alg1", "csr_alg2", "coo_alg1", "coo_alg2", "csc")]
EVERY = [("emulated", name) for name in NATIVE] + [("gpu", name) for name in NATIVE + CUSPARSE]


@dataclass
class Rig:
    gpu: object
    label: str

    def build(self, matrix, x_dtype=None, index_dtype="int32", transposed=False, conjugated=False, **traits):
        """A kernel for `matrix @ x`. For those that take only transposes, the transpose is what is stored."""
        backend, name = self.label.split()
        transposed = transposed or name in ("scatter", "csc")
        stored = matrix.T.tocsr() if transposed else matrix
        xp, x_dtype = self.gpu.xp, np.dtype(x_dtype or matrix.dtype)
        indices = (xp.asarray(array.astype(index_dtype)) for array in (stored.indptr, stored.indices))
        self.y_dtype = np.result_type(matrix.dtype, x_dtype)
        values = xp.asarray(stored.data.conj() if conjugated else stored.data)
        self.problem = Problem(
            Place(self.gpu), Pattern.of(stored.shape, *indices), values, transposed, conjugated,
            Form.of_vectors(x_dtype, self.y_dtype), planned=name != "scatter", **traits,
        )  # fmt: skip
        offer = next(offer for offer in SPARSE_BACKENDS[backend](self.problem) if offer.name == name)
        if isinstance(offer, Declined):
            pytest.skip(offer.reason)
        return offer.build()

    def run(self, kernel, x, alpha=1.0, beta=0.0, old=np.nan):
        xp = self.gpu.xp
        x, y = xp.asarray(x), xp.asarray(np.full(self.problem.shape[0], old, self.y_dtype))
        kernel.run(self.gpu.address(x), (x.itemsize, 0), self.gpu.address(y), (y.itemsize, 0), alpha, beta, 0)
        return host(y)

    def check(self, rng, matrix, x_dtype=None, **options):
        kernel = self.build(matrix, x_dtype, **options)
        x = random_values(rng, matrix.shape[1], x_dtype or matrix.dtype)
        assert_product(self.run(kernel, x), matrix, x)
        old = random_values(rng, matrix.shape[0], self.y_dtype)  # a second run also finds a scratch left dirty
        assert_product(self.run(kernel, x, -0.5, 2.0, old), matrix, x, -0.5, 2.0, old)
        return kernel


@pytest.fixture
def rig(request):
    machine, label = request.param
    return Rig(request.getfixturevalue("emulated_gpu") if machine == "emulated" else open_gpu(0), label)


def rigs(*labels):
    cases = [
        pytest.param(case, id=" ".join(case), marks=[pytest.mark.gpu] * (case[0] == "gpu"))
        for case in EVERY
        if not labels or case[1] in labels
    ]
    return pytest.mark.parametrize("rig", cases, indirect=True)


ROW_LENGTHS = {
    "one entry": [1],
    "slice edges": [3] * 33,
    "runs of empty rows": [0] * 2500 + [2] + [0] * 4100 + [5, 0],
    "uneven": [*range(70)],
    "around a byte": [254] * 32 + [255] * 32 + [253, 254, 255, 256] * 60,
    "one long row among short": [1] * 200 + [600] + [1] * 200,
    "around a tile": [1791, 1792, 1793, 2047, 2048, 2049, 0, 511, 512, 513],
    "around the split": [4096, 4097, 0, 1, 4097, 4097],
    "huge first and last": [20_000, *[2] * 100, 9_000],
    "more pieces than lanes": [0, 70_000, 0],
}


@rigs()
@pytest.mark.parametrize("lengths", ROW_LENGTHS.values(), ids=ROW_LENGTHS)
def test_row_lengths(rig, rng, lengths):
    rig.check(rng, with_row_lengths(rng, lengths, max(lengths) + 40))


@rigs()
@settings(max_examples=12)
@given(
    runs=st.lists(st.tuples(st.sampled_from([0, 1, 2, 7, 31, 32, 33, 100, 300]), st.integers(1, 40)), max_size=5),
    extra=st.sampled_from([1, 900, 5000]),
    columns=st.sampled_from([5000, 70_000]),
    distinct=st.sampled_from([1, 3, 256, 257]),
)
def test_random_patterns(rig, runs, extra, columns, distinct):
    rng = np.random.default_rng(extra + len(runs))
    lengths = [length for length, count in runs for _ in range(count)]
    lengths.insert(rng.integers(len(lengths) + 1), extra)
    matrix = with_row_lengths(rng, lengths, columns)
    matrix.data = rng.choice(random_values(rng, distinct), matrix.nnz)
    rig.check(rng, matrix)


@rigs()
@pytest.mark.parametrize(
    ("dtype", "x_dtype"),
    [("float32",) * 2, ("complex64",) * 2, ("complex128",) * 2, ("float64", "complex128"), ("complex64", "float64")],
)
@pytest.mark.parametrize("few_values", [False, True])
def test_types_transposed_and_conjugated(rig, rng, dtype, x_dtype, few_values):
    matrix = with_row_lengths(rng, [*range(40), 4500], 5000, dtype)
    if few_values:
        matrix.data = rng.choice(matrix.data[:5], matrix.nnz)
    rig.check(rng, matrix, x_dtype, transposed=True, conjugated=matrix.dtype.kind == "c")


@rigs("cusparse csr_alg2")
@pytest.mark.parametrize(
    ("dtype", "x_dtype"), [("float64", "float64"), ("float32", "complex64"), ("float64", "complex64")]
)
def test_the_ways_around_old_cusparse_bugs(rig, rng, monkeypatch, dtype, x_dtype):
    monkeypatch.setattr(Fault, "afflicts", lambda fault, version: True)
    for lengths in ([1], [*range(40)]):
        rig.check(rng, with_row_lengths(rng, lengths, 50, dtype), x_dtype)


@rigs("native csr", "native scatter", *CUSPARSE)
def test_64_bit_indices(rig, rng):
    rig.check(rng, with_row_lengths(rng, [*range(40), 4500], 5000), index_dtype="int64")


@rigs()
def test_unstored_entries_never_touch_x(rig, rng):
    matrix = with_row_lengths(rng, [3, 0, 50, 1, 0, 5000, 2], 9000)
    x = np.full(9000, np.nan)
    x[matrix.indices] = 1
    assert_product(rig.run(rig.build(matrix), x), matrix, np.ones(9000))


@rigs()
def test_an_infinity_stays_in_its_row(rig):
    matrix = scipy.sparse.csr_array(np.array([[np.inf, 0, 0], [0, 1, 1], [0, 0, 0]]))
    assert rig.run(rig.build(matrix), np.ones(3)).tolist() == [np.inf, 2, 0]


@rigs("native sliced")
@pytest.mark.parametrize(("gap", "bytes_a_column"), [(65_535, "2.0"), (65_536, "4.0")])
@pytest.mark.parametrize("between", ["entries of a row", "rows"])
def test_columns_take_16_bits_only_where_they_fit(rig, rng, gap, bytes_a_column, between):
    rows = [0, 0] if between == "entries of a row" else [0, 1]
    matrix = scipy.sparse.csr_array(([2.0, 3.0], (rows, [70_000, 70_000 + gap])), shape=(2, 140_000))
    assert f"{bytes_a_column} bytes a column" in rig.check(rng, matrix).description


@rigs("native sliced")
def test_one_wide_slice_leaves_the_others_narrow(rig, rng):
    matrix = scipy.sparse.diags_array([1.0, 2.0], offsets=[0, 5], shape=(3200, 100_000)).tolil()
    matrix[40, 99_999] = 7
    assert "2.0 bytes a column" in rig.check(rng, matrix.tocsr()).description


@rigs("native sliced")
@pytest.mark.parametrize(("distinct", "expected"), [(2, "table of 2"), (256, "table of 256"), (257, "in full")])
def test_rare_values_are_found(rig, rng, distinct, expected):
    matrix = with_row_lengths(rng, [20] * 1000, 500)
    matrix.data[:] = 1
    matrix.data[1 + 9 * np.arange(distinct - 1)] = 1 + np.finfo(float).eps * np.arange(1, distinct)  # off the sample
    assert expected in rig.check(rng, matrix).description


@rigs("native sliced")
def test_the_table_is_lossless(rig):
    values = np.array([np.nan, np.inf, -np.inf, 5e-324, -1.5, np.nextafter(-1.5, 0), 0.0, -0.0])
    kernel = rig.build(scipy.sparse.csr_array((values, np.arange(8), np.arange(9))))
    assert "table of 8" in kernel.description
    np.testing.assert_array_equal(rig.run(kernel, np.ones(8)), values)


@rigs("native sliced")
def test_new_values_change_the_encoding_unless_captured(rig, rng):
    matrix = with_row_lengths(rng, [10] * 60 + [700], 800)
    matrix.data[:] = 1
    kernel, x, place = rig.build(matrix), random_values(rng, 800), Place(rig.gpu)

    def change(values, captured):
        kernel.stage(rig.gpu.xp.asarray(values), place, captured)()
        matrix.data = values

    change(rng.choice([2.0, -3.0, 0.25], matrix.nnz), captured=True)
    assert_product(rig.run(kernel, x), matrix, x)
    with refused(ValueError, "mutable=True"):
        change(random_values(rng, matrix.nnz), captured=True)
    assert_product(rig.run(kernel, x), matrix, x)
    change(random_values(rng, matrix.nnz), captured=False)
    assert_product(rig.run(kernel, x), matrix, x)
    assert "in full" in kernel.description


@rigs("native sliced")
def test_a_mutable_layout_has_no_table(rig, rng):
    assert "in full" in rig.check(rng, scipy.sparse.eye_array(50, format="csr"), mutable=True).description

"""The native products with several columns."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import LAYOUTS, random_values, with_row_lengths
from tests.sparse.backends.rigs import rigs

LENGTHS = [0, 1, 3, 4, 5, 128, 129, 0, 1100, 2, 257, *[2] * 70]


def with_twins(rng, families, dtype="float32"):
    """Of (length, rows) for each run of rows with the same columns."""
    lengths, repeats = zip(*families, strict=True)
    matrix = with_row_lengths(rng, lengths, 1200, dtype)[np.arange(len(lengths)).repeat(repeats)]
    matrix.data = random_values(rng, matrix.nnz, dtype)
    return matrix


@rigs("native columns", "unplanned columns")
@pytest.mark.parametrize(("index", "dtype"), [("int32", "float32"), ("int64", "complex128")])
@pytest.mark.parametrize("width", [2, 3, 8, 33, 132])
def test_widths(rig, rng, index, dtype, width):
    rig.check(rng, with_row_lengths(rng, LENGTHS, 1200, dtype), index_dtype=index, width=width)


@rigs("native columns")
@pytest.mark.parametrize("width", [8, 132])
def test_mostly_long_rows(rig, rng, width):
    rig.check(rng, with_row_lengths(rng, [1100, 3, *[600] * 9, 0], 1200, "float32"), width=width)


@rigs("native stripes")
def test_narrow_stripes(rig, rng):
    assert "stripes of 32" in rig.check(rng, with_row_lengths(rng, LENGTHS, 1200, "float32"), width=132).description


@rigs("native columns", "native panels")
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_other_layouts_than_the_planned_one(rig, rng, layout):
    matrix = with_row_lengths(rng, LENGTHS, 1200, "float32")
    rig.check_kernel(rng, rig.build(matrix, width=8), matrix, layout=layout)


@rigs("native row_major")
@pytest.mark.parametrize("layout", ["column-major", "row-major", "strided"])
def test_a_copy_of_a_column_major_operand(rig, rng, monkeypatch, layout):
    monkeypatch.setattr(rig.gpu, "cache_bytes", 0)
    matrix = with_row_lengths(rng, LENGTHS * 2, 1200, "float32")
    kernel, stored = rig.build(matrix, width=8, column_major=True, transposed=True), matrix.T.tocsr()
    rig.set_values(kernel, stored, stored.data[::-1].copy())
    rig.check_kernel(rng, kernel, stored.T, layout=LAYOUTS[layout])


@rigs("native panels")
@pytest.mark.parametrize(("dtype", "width"), [("f4", 2), ("f4", 3), ("f4", 6), ("f8", 4), ("c8", 3), ("c16", 2)])
def test_panels_of_a_few_columns(rig, rng, dtype, width):
    rig.check(rng, with_row_lengths(rng, LENGTHS, 1200, dtype), width=width, transposed=True, conjugated=True)


@rigs("native columns")
@pytest.mark.parametrize(("family", "size"), [(2, 2), (3, 3), (4, 4), (6, 3)])
def test_rows_with_the_same_columns_are_bundled(rig, rng, family, size):
    matrix = with_twins(rng, [(9, 1), *[(21, family)] * 30, (700, 2), (0, 3), (5, 5)])
    assert f"up to {size} rows" in rig.check(rng, matrix, width=8).description


@rigs("native columns")
@settings(max_examples=20)
@given(st.lists(st.tuples(st.sampled_from([0, 1, 2, 31, 128, 129, 300]), st.integers(1, 7)), max_size=12))
def test_any_families_of_rows(rig, families):
    rng = np.random.default_rng(len(families))
    rig.check(rng, with_twins(rng, [*families, *[(3, 3)] * 11]), width=8)


@rigs("native columns")
def test_rows_that_differ_in_their_last_column_share_nothing(rig):
    matrix = scipy.sparse.csr_array(np.tile([[1, 1, 1, 0], [1, 1, 1, 0], [1, 1, 0, 1]], (11, 1)).astype("float32"))
    x = np.ones((4, 8), "float32")
    x[2] = np.inf
    found = rig.run(rig.build(matrix, width=8), x)
    assert found.tolist() == [[np.inf] * 8, [np.inf] * 8, [3] * 8] * 11


@rigs("native columns")
def test_the_sums_of_pieces_never_outweigh_the_matrix(rig, rng):
    matrix = with_row_lengths(rng, [3000] * 4, 3000, "float32")
    assert rig.build(matrix, width=4096).workspace_bytes <= 8 * matrix.nnz

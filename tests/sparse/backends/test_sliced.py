"""Each encoding of the sliced layout, its edges, and new values."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import DTYPES, host, random_values, refused, with_row_lengths
from tests.sparse.backends.rigs import rigs

pytestmark = rigs("native sliced")

COLUMNS = 400_000
CODINGS = ["bytes", "shorts", "words", "blocks"]
STORINGS = ["full", "single", "table", "each step", "constant"]


def scattered(reach, count=12):
    return lambda rng, row: 5000 + row + rng.choice(reach, count - rng.integers(3), replace=False)


def on_diagonals(rng, row):
    return row + np.array([0, 1, 2, 900, 901, 100_000, 300_000])[rng.random(7) < 0.9]


def in_blocks(rng, row):
    return (np.random.default_rng(row // 3).choice(COLUMNS // 3, 5, replace=False)[:, None] * 3 + np.arange(3)).ravel()


# The columns of a row.
PATTERNS = {
    "diagonals": on_diagonals,
    "bytes": scattered(200),
    "shorts": scattered(50_000),
    "words": scattered(COLUMNS - 10_000),
    "blocks": in_blocks,
    "diagonals and others": lambda rng, row: np.union1d(row + np.arange(30), scattered(50_000, 3)(rng, row)),
    "a long row": lambda rng, row: scattered(9000, 3000 if row % 50 == 7 else 4)(rng, row),
    "empty": lambda rng, row: np.empty(0, int),
}
# The values of the entries with these offsets from the diagonal.
VALUES = {
    "full": lambda rng, offsets, dtype: random_values(rng, len(offsets), dtype),
    "single": lambda rng, offsets, dtype: random_values(rng, len(offsets), "c8" if "c" in dtype else "f4"),
    "table": lambda rng, offsets, dtype: rng.choice(random_values(np.random.default_rng(1), 20, dtype), len(offsets)),
    "each step": lambda rng, offsets, dtype: 0.1 + offsets,
    "constant": lambda rng, offsets, dtype: np.full(len(offsets), 0.3),
}


def banded(rng, bands, dtype="float64"):
    """Of (pattern, values, rows) for each band of rows."""
    columns, values = [], []
    for pattern, kind, rows in bands:
        for row in range(len(columns), len(columns) + rows):
            columns.append(np.sort(PATTERNS[pattern](rng, row)))
            values.append(VALUES[kind](rng, columns[-1] - row, dtype).astype(dtype))
    arrays = np.concatenate(values), np.concatenate(columns), np.cumsum([0, *map(len, columns)])
    return scipy.sparse.csr_array(arrays, shape=(len(columns), COLUMNS))


def parts_of(kernel):
    """(coding, storing) of each part that has entries, from `Slice` of sliced_layout.cuh."""
    parts = []
    for word in host(kernel._values.slices)[:, 3].tolist():
        parts += [("diagonals", STORINGS[word >> 26 & 7])] * bool(word & 255)
        parts += [(CODINGS[word >> 24 & 3], STORINGS[word >> 29])] * bool(word >> 8 & 255)
    return parts


@pytest.mark.parametrize(
    ("coding", "storing"),
    [(c, s) for c in ["diagonals", *CODINGS] for s in STORINGS if s != "each step" or c == "diagonals"],
)
def test_each_encoding_is_taken_where_it_fits(rig, rng, coding, storing):
    assert set(parts_of(rig.check(rng, banded(rng, [(coding, storing, 96)])))) == {(coding, storing)}


@pytest.mark.parametrize("pattern", ["diagonals", *CODINGS, "diagonals and others", "a long row"])
def test_a_large_matrix_gets_a_kernel_for_its_own_encodings(rig, rng, monkeypatch, pattern):
    monkeypatch.setattr(rig.gpu, "cache_bytes", 0)
    rig.check(rng, banded(rng, [(pattern, "full", 70)]))


@settings(max_examples=30)
@given(
    bands=st.lists(
        st.tuples(st.sampled_from([*PATTERNS]), st.sampled_from([*VALUES]), st.sampled_from([1, 31, 32, 33, 70])),
        max_size=5,
    ),
    dtype=st.sampled_from(DTYPES),
    seed=st.integers(0, 1000),
)
def test_mixed_encodings_and_new_values(rig, bands, dtype, seed):
    rng = np.random.default_rng(seed)
    matrix = banded(rng, [*bands, ("bytes", "table", 2)], dtype)
    kernel = rig.check(rng, matrix)
    one_changed = matrix.data.copy()
    one_changed[rng.integers(matrix.nnz)] = 1 / 7
    for values in (matrix.data * 4, matrix.data / 3, one_changed, random_values(rng, matrix.nnz, dtype)):
        rig.set_values(kernel, matrix, values)
        rig.check_kernel(rng, kernel, matrix)


def test_a_few_odd_entries_cost_only_their_own_slices(rig, rng):
    matrix = scipy.sparse.diags_array([1.0] * 9, offsets=range(9), shape=(3200, COLUMNS)).tolil()
    matrix[40, 99_999], matrix[700, 701], matrix[1000, 1000:3000] = 7, 0.1, 1
    parts = parts_of(rig.check(rng, matrix.tocsr()))
    assert parts.count(("diagonals", "constant")) >= 98
    assert not any(storing == "full" for _, storing in parts)


@pytest.mark.parametrize(("coding", "windows", "width"), [("bytes", 16, 16), ("shorts", 32, 2048)])
@pytest.mark.parametrize("excess", [0, 1])
def test_the_last_place_of_the_last_window(rig, rng, coding, windows, width, excess):
    offsets = 3 * width * np.arange(windows)[:, None] + np.arange(width)
    columns = np.array([rng.choice(offsets.ravel(), 8, replace=False) for _ in range(32)])
    columns[:, 0], columns[0, 1] = np.resize(offsets[:, 0], 32), offsets[-1, -1] + excess
    rows = np.arange(32).repeat(8)
    matrix = scipy.sparse.csr_array((random_values(rng, 256), (rows, rows + columns.ravel())), shape=(32, COLUMNS))
    assert (parts_of(rig.check(rng, matrix, mutable=True)) == [(coding, "full")]) == (excess == 0)


def test_more_diagonals_than_a_slice_holds(rig, rng):
    for count in (255, 256):
        rig.check(rng, scipy.sparse.diags_array([1.5] * count, offsets=range(count), shape=(300, 600), format="csr"))


@pytest.mark.parametrize(("distinct", "fits"), [(3, True), (256, True), (257, False)])
def test_rare_values_are_found(rig, rng, distinct, fits):
    matrix = with_row_lengths(rng, [20] * 1000, 500)
    matrix.data[:] = rng.choice([0.1, 0.2], matrix.nnz)
    matrix.data[1 + 9 * np.arange(distinct - 2)] = 1 + np.finfo(float).eps * np.arange(
        1, distinct - 1
    )  # off the sample
    storings = [storing for _, storing in parts_of(rig.check(rng, matrix))]
    assert (set(storings) == {"table"}) == fits
    assert storings.count("table") > 0.8 * len(storings)


@pytest.mark.parametrize("storing", ["table", "single"])
def test_encoded_values_are_lossless(rig, rng, storing):
    odd = [np.nan, np.inf, -np.inf, 5e-324, -1.5, np.nextafter(-1.5, 0), 1e300, 0.0]
    values = np.concatenate([rng.choice(odd, 64), VALUES[storing](rng, range(2000), "float64")])
    kernel = rig.build(scipy.sparse.csr_array((values, np.arange(len(values)), np.arange(len(values) + 1))))
    assert ("diagonals", storing) in parts_of(kernel)
    np.testing.assert_array_equal(rig.run(kernel, np.ones(len(values))), values)


def test_new_values_change_the_encoding_unless_captured(rig, rng):
    matrix = banded(rng, [("a long row", "table", 70)])
    kernel = rig.build(matrix)
    launch = kernel.run
    for values in (matrix.data * 3, rng.choice([2.0, -3.0], matrix.nnz), np.ones(matrix.nnz), matrix.data):
        rig.set_values(kernel, matrix, values, captured=True)
        rig.check_kernel(rng, kernel, matrix)
    with refused(ValueError, "mutable=True"):
        rig.set_values(kernel, matrix, random_values(rng, matrix.nnz), captured=True)
    rig.check_kernel(rng, kernel, matrix)
    assert kernel.run is launch
    rig.set_values(kernel, matrix, random_values(rng, matrix.nnz))
    assert {storing for _, storing in parts_of(rig.check_kernel(rng, kernel, matrix))} == {"full"}


def test_a_mutable_layout_stores_values_in_full(rig, rng):
    kernel = rig.check(rng, banded(rng, [("diagonals", "constant", 64)]), mutable=True)
    assert kernel.can_refresh and set(parts_of(kernel)) == {("diagonals", "full")}

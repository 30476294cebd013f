"""Harwell- and Rutherford-Boeing files."""

import io

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import plait
from tests.helpers import random_sparse, refused


def boeing(kind, shape, entries, formats, body, right_hand_lines=""):
    counts = "".join(f"{count:>14}" for count in (3, 1, 1, 1, right_hand_lines))
    sizes = "".join(f"{size:14}" for size in (*shape, entries, 0))
    return f"{'A title':72}KEY\n{counts}\n{kind:14}{sizes}\n{''.join(f'{each:16}' for each in formats)}\n{body}"


def lower(kind, values, format="(6F4.1)"):
    return boeing(kind, (2, 2), 3, ["(3I1)", "(3I1)", format], f"134\n122\n{values}")


def column(format, values, count):
    rows = "".join(map(str, range(1, count + 1)))
    return boeing("RRA", (count, 1), count, ["(2I1)", "(9I1)", format], f"1{count + 1}\n{rows}\n{values}\n")


def read(text, **options):
    return plait.read_matrix(io.BytesIO(text.encode()), **options)


def dense(text):
    return read(text).to_scipy().toarray().tolist()


VALUES = " 1.500E+00-2.500E-01\n 3.000E+02\n"
CLEAN = boeing("RUA", (2, 3), 3, ["(3I3)", "(2I2)", "(2E10.3)"], f"  1  2  2\n  4\n 2 1\n 2\n{VALUES}")
CLEAN_DENSE = [[0, 0, -0.25], [1.5, 0, 300]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (lower("RUA", " 1.0 2.0 3.0\n"), [[1, 0], [2, 3]]),
        (lower("RSA", " 1.0 2.0 3.0\n"), [[1, 2], [2, 3]]),
        (lower("RZA", " 0.0 2.0 0.0\n"), [[0, -2], [2, 0]]),
        (lower("isa", "11-233\n", "(3I2)"), [[11, -2], [-2, 33]]),
        (lower("PSA", "", ""), [[1, 1], [1, 1]]),
        (lower("CUA", " 1.0 0.0 2.0 5.0 3.0 0.0\n"), [[1, 0], [2 + 5j, 3]]),
        (lower("CSA", " 1.0 0.0 2.0 5.0 3.0 0.0\n"), [[1, 2 + 5j], [2 + 5j, 3]]),
        (lower("CHA", " 1.0 0.0 2.0\n 5.0 3.0 0.0\n", "(3F4.1)"), [[1, 2 - 5j], [2 + 5j, 3]]),
        (boeing("rra", (1, 2), 0, ["(3I2)", "(1I2)", "(1E9.1)"], " 1 1 1\n\n\n"), [[0, 0]]),
        (boeing("cua", (0, 0), 0, ["(1I2)"], " 1\n"), []),
    ],
    ids=range(10),
)
def test_every_kind_of_matrix(text, expected):
    assert dense(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.lower(),
        CLEAN.rstrip(),
        CLEAN + "\n \n",
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("A title", "% café"),
        "\n" + CLEAN.partition("\n")[2],
        "".join(f"{line:80}\n" for line in CLEAN.splitlines()),
        "".join(f"{line[:72]:72}CARD{number:04}\n" for number, line in enumerate(CLEAN.splitlines())),
        CLEAN.replace("  1  2  2", "1 2 2").replace(VALUES, "1.5 -0.25\n300\n"),
        boeing(
            "RUA", (2, 3), 3, ["(4I1)", "(3I1)", "(2E10.3)", "(2F4.1)"], f"F  1  0\n1224\n212\n{VALUES} 7.0 8.0\n", 1
        ),
    ],
    ids=range(11),
)
def test_the_ways_that_programs_write_a_file(text):
    assert dense(text) == CLEAN_DENSE


@pytest.mark.parametrize(
    ("format", "values", "expected"),
    [
        ("(1P,2D10.3)", " 1.500D+02-2.500d-02", [150, -0.025]),
        ("(1P2E10.3)", " 1.500E+02     1.100", [150, 0.11]),  # the scale counts only where there is no exponent
        ("(-2P,2F5.1)", "  1.5 -.25", [150, -25]),
        ("(2(1PE10.3))", " 1.500-100-2.500+101", [1.5e-100, -2.5e101]),
        ("(2(1X,E9.3))", " 0.150E 02 -.250E-01", [15, -0.025]),
        ("( 2 es12.3e3 )", "  1.500E+002 +4.941E-324", [150, 5e-324]),
        ("(2F5.2)", "12345  -11", [123.45, -0.11]),  # with no point, the format says where it is
        ("(G9.2)", "     15E3\n-Infinity", [150, -np.inf]),
        ("(2E4.1)", " NaN+Inf", [np.nan, np.inf]),
        ("(2I21)", " 18446744073709551616" + "-3".rjust(21), [2.0**64, -3]),
    ],
)
def test_fortran_formats(format, values, expected):
    np.testing.assert_array_equal(read(column(format, values, 2)).values, expected)


@pytest.mark.parametrize(
    "values",
    [
        [0.1],
        [1 / 3, -2.5, 0.0, 7e22],
        [-1e-100, -1e200, -5e-324, 1.0, -1e-300],
        [np.nan, -1.0, -1e-200, -np.inf, -2.0],
        np.float32([0.5, -0.25, 3, -1e10, 2, 4, -8]),
        np.int64([7, -120, 2**40]),
    ],
    ids=range(6),
)
def test_what_scipy_writes(values):
    file = io.StringIO()
    scipy.io.hb_write(file, scipy.sparse.csc_array((values, range(len(values)), range(len(values) + 1))))
    np.testing.assert_array_equal(read(file.getvalue()).values, values)


def test_a_file_of_many_chunks(rng, monkeypatch):
    monkeypatch.setattr("plait._matrix.files.text._CHUNK", 500)
    source, file = random_sparse(rng, (60, 50)), io.StringIO()
    scipy.io.hb_write(file, source)
    text = file.getvalue()
    assert dense(text) == source.toarray().tolist()
    with refused(ValueError, f"number {source.nnz} of the values, on line {len(text.splitlines())}, is"):
        read(text[:-2] + "x\n")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("RUA", "RSE"), "RSE is elemental"),
        (CLEAN.replace("RUA", "RSA"), "must be square"),
        (CLEAN.replace("RUA", "CUA"), "line 10 is .* must hold 2 of the values"),
        (CLEAN.replace("RUA", "PUA"), "line 9 is .* the matrix has ended"),
        (CLEAN.replace("RUA ", "RUA x"), "line 3 must give"),
        (CLEAN.replace("(2E10.3)", ""), "line 4 must give the formats"),
        (CLEAN.replace("(2E10.3)", "(E10.3,F10.3)"), r"format \(E10.3,F10.3\) is not one"),
        (CLEAN.replace("  1  2  2", "  0  2  2"), "run from 0 to 4, but must run from 1 to 4"),
        (CLEAN.replace("  1  2  2", "  1  9  2"), "column 2 starts at entry 9"),
        (CLEAN.replace(" 2 1\n", " 2 3\n"), "entry 2, in column 3, has the row 3"),
        (CLEAN.replace(" 2 1\n", " 2-1\n"), "number 2 of the row indices, on line 7, is '-1'"),
        (CLEAN.replace(" 3.000E+02", "*" * 10), r"number 3 of the values, on line 10, is '\*+', which is no number"),
        (CLEAN.replace("3.000E+02", "3.000+999"), "line 10, is '3.000.999', which overflows float64"),
        (CLEAN.replace("3.000E+02", "3.00E+999"), "line 10, is '3.00E.999', which overflows float64"),
        (CLEAN + CLEAN, "several matrices"),
        (lower("RZA", " 1.0 2.0 0.0\n"), "diagonal entry of row 1"),
        (boeing("PSA", (2, 2), 2, ["(3I1)", "(2I1)"], "123\n21\n"), r"both \(2, 1\) and \(1, 2\)"),
    ],
    ids=lambda value: value[-20:],
)
def test_refusals(text, cause):
    with refused(ValueError, f"<BytesIO>: .*{cause}"):
        read(text)


@pytest.mark.parametrize(
    "text",
    [CLEAN, column("(E10.3)", " 1.500E+02", 1), lower("IUA", "111222333\n", "(3I3)"), column("(2F4.1)", "11.122.2", 2)],
    ids=range(4),
)
def test_a_file_that_is_cut_anywhere(text):
    for length in range(len(text) - 1):
        with refused(ValueError, "truncated|starts like"):
            read(text[:length])


@pytest.mark.parametrize(("shape", "entries"), [((5, 5), 10**12), ((10**12, 5), 0)])
def test_a_header_that_claims_more_than_memory_holds(shape, entries):
    with refused(MemoryError, "the header claims"):
        read(boeing("PUA", shape, entries, ["(3I1)", "(3I1)"], ""))

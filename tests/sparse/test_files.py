import csv
import gzip
import io
import zipfile

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import plait
from tests.helpers import SMALL, random_sparse, refused

BANNER = "%%MatrixMarket matrix coordinate real general\n"
CLEAN = BANNER + "% a comment\n2 3 3\n1 1 1.5e-2\n2 3 -280\n1 2 0.5\n"
CLEAN_DENSE = [[0.015, 0.5, 0], [0, 0, -280]]


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, name="sample.mtx", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return plait.read_matrix(tmp_path / name, **options)

    return write_and_read


def dense(a):
    return a.to_scipy().toarray().tolist()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "  \n\n \t"),
        CLEAN.replace(" ", "\t"),
        CLEAN.upper(),
        CLEAN.replace("real", "float"),
        CLEAN.rstrip(),
        CLEAN[1:],
        "\ufeff" + CLEAN,
        "\n" + CLEAN,
        CLEAN.replace("a comment", "café").encode("latin-1"),
        CLEAN.replace("1.5e-2", "1.5D-2").replace("-280", "-2.8d+02"),
        CLEAN.replace("0.5", "+.5").replace("-280", "-280."),
        CLEAN.replace("\n2 3 -280", "\n% between entries\n002 +3 -280 % beside one"),
        CLEAN.replace("2 3 3", "2 3 4").replace("1 2 0.5", "1 2 0.25\n1 2 0.25"),
    ],
)
def test_the_ways_that_people_save_a_file(read, content):
    assert dense(read(content)) == CLEAN_DENSE


def test_options_and_gzip(read, place):
    a = read(gzip.compress(CLEAN.encode()), "a b.MTX.GZ", device=place.device, dtype="complex128")
    assert (a.device, a.dtype, dense(a)) == (place.device, "complex128", CLEAN_DENSE)


@pytest.mark.parametrize(
    ("kind", "body", "expected"),
    [
        ("coordinate pattern symmetric", "2 2 2\n1 1\n2 1", [[1, 1], [1, 0]]),
        ("coordinate real symmetric", "2 2 1\n1 2 3", [[0, 3], [3, 0]]),
        ("coordinate integer skew-symmetric", "2 2 1\n2 1 -9223372036854775808", [[0, 2**63], [-(2**63), 0]]),
        ("coordinate integer general", "1 2 2\n1 1 18446744073709551615\n1 2 2.5", [[2**64, 2.5]]),
        ("coordinate complex hermitian", "2 2 2\n1 1 1 0\n2 1 2 3", [[1, 2 - 3j], [2 + 3j, 0]]),
        ("coordinate real general", "1 3 3\n1 1 Inf\n1 2 -infinity\n1 3 1e-400", [[np.inf, -np.inf, 0]]),
        ("coordinate real general", "1 2 0", [[0, 0]]),
        ("coordinate real general", "0 0 0", []),
        ("array real general", "2 3\n1\n2\n3\n4\n5\n6", [[1, 3, 5], [2, 4, 6]]),
        ("array real general", "0 3", []),
        ("array real symmetric", "3 3\n1\n2\n3\n4\n5\n6", [[1, 2, 3], [2, 4, 5], [3, 5, 6]]),
        ("array real skew-symmetric", "3 3\n1\n2\n3", [[0, -1, -2], [1, 0, -3], [2, 3, 0]]),
        ("array complex hermitian", "2 2\n1 0\n2 3\n4 0", [[1, 2 - 3j], [2 + 3j, 4]]),
    ],
)
def test_every_kind_of_matrix(read, kind, body, expected):
    assert dense(read(f"%%MatrixMarket matrix {kind}\n{body}\n")) == expected


@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=20), st.sampled_from(["{!r}", "{:+.17E}"]))
def test_values_come_back_to_the_bit(read, values, form):
    lines = "".join(f"1 {column} {form.format(value).replace('E', 'D')}\n" for column, value in enumerate(values, 1))
    assert read(f"{BANNER}1 {len(values)} {len(values)}\n{lines}").values.tolist() == values


def test_a_file_of_several_chunks(read, rng):
    source, written = random_sparse(rng, (600, 600), density=0.9), io.BytesIO()
    scipy.io.mmwrite(written, source)
    assert (read(written.getvalue()).to_scipy() != source).nnz == 0
    lines = written.getvalue().count(b"\n")
    with refused(ValueError, f"line {lines} is"):
        read(written.getvalue().rstrip() + b"x\n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "starts with ''"),
        ("1 1 1\n1 1 1\n", "starts like"),
        (CLEAN.encode("utf-16"), "UTF-8 text"),
        (b"\xfd7zXZ\0", "unpack"),
        ("x" * 2_000_000, "longer than"),
        (CLEAN.replace(" general", ""), "five words"),
        (CLEAN.replace("matrix", "vector"), "object is 'vector'"),
        (CLEAN.replace("general", "symmetric"), "must be square"),
        (BANNER, "truncated"),
        (CLEAN.replace("2 3 3", "2 3"), "size line must give the rows, columns, entries"),
        (CLEAN.replace("2 3 3", "2 -3 3"), "size line"),
        (CLEAN[: CLEAN.index("1 2 0.5")], "ends after 2: it is truncated"),
        (CLEAN[: CLEAN.index("0.5")], "line 6 is '1 2'.*truncated"),
        (CLEAN + "2 2 1\n", "has more"),
        (CLEAN.replace("0.5", "0,5"), "line 6.*decimals with a point"),
        (CLEAN.replace("0.5", "0.5 7"), "line 6.*banner wrong"),
        (CLEAN.replace("real", "pattern"), "line 4.*holds: row, column\\."),
        (CLEAN.replace("real", "complex"), "line 4.*imaginary part"),
        *[(CLEAN.replace("0.5", bad), "line 6") for bad in ("0.5x", "1.5-2", "1e", "1/2", "0x10", "+-1", "\u22121")],
        (CLEAN.replace("1 2 0.5", "1.5 2 0.5"), "line 6.*whole numbers"),
        (CLEAN.replace("1 2 0.5", "3 2 0.5"), "entry 3 is '3 2 0.5'.*2 x 3"),
        (CLEAN.replace("1 2 0.5", "1 0 0.5"), "entry 3.*count from 1"),
        (CLEAN.replace("1 2 0.5", "1 4294967297 0.5"), "entry 3"),
        (BANNER.replace("general", "symmetric") + "2 2 2\n1 2 1\n2 1 1\n", r"both \(2, 1\) and \(1, 2\)"),
        (BANNER.replace("general", "skew-symmetric") + "2 2 1\n2 2 1\n", "diagonal entry of row 2"),
        (BANNER.replace("real general", "complex hermitian") + "2 2 1\n1 1 1 1\n", "diagonal entry of row 1"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_refusals_name_the_file_and_the_cause(read, content, cause):
    with refused(ValueError, f"sample.mtx: .*{cause}"):
        read(content)


@pytest.mark.parametrize("sizes", ["5 5 999999999999999", "999999999999999 5 0"])
def test_a_header_that_claims_more_than_memory_holds(read, sizes):
    with refused(MemoryError, "sample.mtx: the header claims .* is available"):
        read(f"{BANNER}{sizes}\n")


def test_what_cannot_be_opened(read, tmp_path):
    for name in ("absent.mtx", "absent.npz"):
        with refused(FileNotFoundError, f"{name}: there is no such file"):
            plait.read_matrix(tmp_path / name)
    with refused(ValueError, "directory"):
        plait.read_matrix(tmp_path)
    with refused(ValueError, "a.mtx.gz: .*truncated"):
        read(gzip.compress(CLEAN.encode())[:-20], "a.mtx.gz")
    with refused(TypeError, "path or an open file, but got a bytes"):
        plait.read_matrix(CLEAN.encode())


def saved(save, *arguments, **arrays):
    file = io.BytesIO()
    save(file, *arguments, **arrays)
    return file.getvalue()


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr", "dia"])
def test_npz(read, format):
    assert (
        dense(read(saved(scipy.sparse.save_npz, scipy.sparse.csr_array(SMALL).asformat(format)), "a.npz"))
        == SMALL.tolist()
    )


def test_bad_npz(read):
    fields = {"format": "csr", "shape": (1, 2), "indptr": [0, 1], "indices": [5], "data": [1.0]}
    blocks = {"format": "bsr", "shape": (1, 4), "indices": np.int32([2**30]), "data": np.ones((1, 1, 4))}
    for content, cause in [
        (saved(scipy.sparse.save_npz, scipy.sparse.csr_array(SMALL))[:-40], "truncated"),
        (saved(np.savez, a=SMALL), "no sparse matrix"),
        (saved(np.savez, format="csr"), "not as scipy.sparse.save_npz writes it"),
        (saved(np.savez, **fields | {"indices": [0.7]}), "must be integers"),
        (saved(np.savez, **fields | {"indices": [0, 1], "data": [1, 2]}), "must end at 2"),
        (saved(np.savez, format="dia", shape=(2, 2), offsets=[2**32], data=[[1, 2]]), "its offsets are not"),
        (saved(np.savez, **fields | blocks), "outside the matrix's 1 columns of blocks"),
        (saved(np.savez, **fields), r"indices\[0\] is 5"),
        (saved(np.savez, **fields | {"data": np.array([None])}), "allow_pickle"),
    ]:
        with refused((ValueError, TypeError), f"a.npz: .*{cause}"):
            read(content, "a.npz")


def test_diagonals_that_miss_the_matrix(read):
    offsets = np.int32([2**31 - 1, 0, -(2**31)])
    content = saved(np.savez, format="dia", shape=(2, 2), offsets=offsets, data=[[1, 2], [3, 4], [5, 6]])
    assert dense(read(content)) == [[3, 0], [0, 4]]


def test_an_array_file_keeps_the_sign_of_zero(read):
    values = read("%%MatrixMarket matrix array real general\n1 2\n-0.0\n0\n").values
    assert np.signbit(values).tolist() == [True, False]


@pytest.mark.parametrize(
    ("kind", "body", "entry"),
    [
        ("coordinate real", "1 2 2\n1 1 inf\n1 2 -1e999", "2 is '1 2 -1e999'"),
        ("coordinate complex", "1 2 2\n1 1 Infinity nan\n1 2 inf 1.8D308", "2 is '1 2 inf 1.8e308'"),
        ("coordinate integer", "1 1 1\n1 1 " + "9" * 400, "1 is '1 1 9+'"),
        ("array real", "2 1\n1\n1e309", "2 is '1e309'"),
    ],
    ids=["real", "complex", "integer", "array"],
)
def test_a_number_beyond_float64(read, kind, body, entry):
    with refused(ValueError, f"sample.mtx: entry {entry}, which overflows float64"):
        read(f"%%MatrixMarket matrix {kind} general\n{body}\n")


def entries_as(format, values, columns):
    a = scipy.sparse.coo_array((values, ([1] * len(values), columns)), shape=(2, 3))
    return saved(scipy.io.mmwrite if format == "mtx" else scipy.sparse.save_npz, a)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["mtx", "npz"])
@pytest.mark.parametrize(
    ("dtype", "fits", "beyond"),
    [
        ("float16", 65519.0, 65520.0),
        ("bfloat16", 3.39e38, 3.4e38),
        ("float32", 3.4e38, -3.5e38),
        ("complex64", 3e38j, 4e38j),
    ],
)
def test_a_number_beyond_the_dtype(read, place, format, dtype, fits, beyond):
    options = {"dtype": dtype, "device": place.device}
    a = read(entries_as(format, [fits, np.inf, np.nan], [2, 0, 1]), **options)
    assert np.isfinite(a.to_scipy().data).tolist() == [False, False, True]
    with refused(ValueError, f"sample.mtx: the entry of row 2 and column 3, .* overflows {dtype}. Pass a wider"):
        read(entries_as(format, [beyond, np.inf, np.nan], [2, 0, 1]), **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("dtype", "value"), [(None, 7e307), ("float32", 1.5e38), ("float16", 30000)])
def test_duplicates_that_sum_beyond_the_dtype(read, place, dtype, value):
    options = {"dtype": dtype, "device": place.device}
    assert np.isfinite(read(entries_as("npz", [value] * 4, [1, 0, 1, 0]), **options).to_scipy().data).all()
    with refused(ValueError, "row 2 and column 2, .* sum of 3 duplicates, .* overflows"):
        read(entries_as("npz", [value] * 4, [1, 0, 1, 1]), **options)


def test_an_npz_that_claims_more_than_memory_holds(read):
    file = io.BytesIO(saved(np.savez, format="csr", shape=(1, 2), indptr=[0, 1], indices=[0]))
    with zipfile.ZipFile(file, "a") as archive, archive.open("data.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (10**15,)})
    with refused(MemoryError, "a.npz"):
        read(file.getvalue(), "a.npz")


def test_other_peoples_files(workloads):
    with open(workloads / "mtx" / "index.csv", newline="") as index:
        records = [*csv.DictReader(index)]
    assert records
    for record in records:
        file = workloads / "mtx" / record["file"]
        if record["covers"].startswith("vector"):
            with refused(ValueError, f"{file.name}: .*'vector'"):
                plait.read_matrix(file)
            continue
        a = plait.read_matrix(file)
        assert "{}x{}".format(*a.shape) == record["shape"]
        assert a.nnz == int(record["nnz_expanded_dups_merged_zeros_kept"])
        if record["sum"] != "nan":
            assert abs(a.values.sum() - complex(record["sum"])) <= 1e-9 * abs(a.values).sum()
        if record["scipy_1.18.1_mmread"] == "yes":
            expected = scipy.sparse.coo_array(scipy.io.mmread(file, spmatrix=False)).toarray()
            np.testing.assert_array_equal(a.to_scipy().toarray(), expected.astype(a.dtype))


@pytest.mark.parametrize("style", [".16e", ".6E", ".8f"])
def test_a_file_that_is_cut_in_its_last_value(tmp_path, style):
    values, file = [1.5, -2.25, 0.125], tmp_path / "cut.mtx"
    head = "%%MatrixMarket matrix coordinate real general\n1 3 3\n"
    text = head + "\n".join(f"1 {column} {value:{style}}" for column, value in enumerate(values, 1))
    file.write_text(text)
    assert plait.read_matrix(file).values.tolist() == values
    for missing in range(1, len(f"{values[-1]:{style}}")):
        file.write_text(text[:-missing])
        with pytest.raises(ValueError, match=r"looks truncated|line 5 is"):
            plait.read_matrix(file)
    for typed in (text.rpartition(" ")[0] + " 3\n", head + "1 1 1.5\n1 2 -2.5\n1 3 3"):
        file.write_text(typed)
        assert plait.read_matrix(file).values[-1] == 3


def test_an_npz_whose_array_has_a_damaged_header(read):
    content = saved(np.savez, format="coo", shape=(1, 1), row=[0], col=[0], data=np.ones(9999))
    with refused(ValueError, "a.npz: "):
        read(content.replace(b"(9999,)", b"(9999,("), "a.npz")

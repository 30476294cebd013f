"""Open files, compression, archives and MATLAB's files."""

import bz2
import gzip
import io
import os
import struct
import tarfile
import zlib

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import plait
from tests.helpers import SMALL, refused

A = scipy.sparse.csc_array(SMALL)


def saved(save, *arguments, **options):
    file = io.BytesIO()
    save(file, *arguments, **options)
    return file.getvalue()


def mat(variables, **options):
    return saved(scipy.io.savemat, variables, **options)


def boeing(a):
    file = io.StringIO()
    scipy.io.hb_write(file, a)
    return file.getvalue().encode()


def tar(members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def read(content, **options):
    return plait.read_matrix(io.BytesIO(content), **options)


def dense(a):
    return a.to_scipy().toarray().tolist()


MARKET, OTHER = saved(scipy.io.mmwrite, A), saved(scipy.io.mmwrite, np.ones((3, 1)))
FORMATS = {
    "mtx": MARKET,
    "rb": boeing(A),
    "npz": saved(scipy.sparse.save_npz, A),
    "bsr": saved(scipy.sparse.save_npz, A.tobsr()),
    "mat 4": mat({"a": A}, format="4"),
    "mat 6": mat({"a": A}),
    "mat 7": mat({"Problem": {"name": "small", "A": A}}, do_compression=True),
    "tar": tar({"small/small.mtx": MARKET}),
}
every_format = pytest.mark.parametrize("content", FORMATS.values(), ids=FORMATS)


class Trickle:
    """It has only `read`, which gives less than is asked for."""

    def __init__(self, content):
        self._file = io.BytesIO(content)

    def read(self, size):
        return self._file.read(min(size, 3))


@every_format
@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress])
def test_every_format_from_every_source(tmp_path, content, pack):
    (path := tmp_path / "misnamed.mtx.gz").write_bytes(packed := pack(content))
    assert dense(plait.read_matrix(path)) == dense(plait.read_matrix(Trickle(packed))) == SMALL.tolist()
    out, into = os.pipe()
    os.write(into, packed)
    os.close(into)
    after_a_prefix = io.BytesIO(b"prefix" + packed)
    after_a_prefix.seek(6)
    unpacking = gzip.open(io.BytesIO(gzip.compress(packed)))  # noqa: SIM115
    with open(path, "rb") as on_disk, open(out, "rb") as pipe:
        for file in (on_disk, pipe, after_a_prefix, unpacking):
            assert dense(plait.read_matrix(file)) == SMALL.tolist()
            assert not file.closed


@pytest.mark.parametrize("format", ["mtx", "rb"])
def test_text_files(tmp_path, format):
    text = FORMATS[format].decode()
    (tmp_path / "a").write_text(text, encoding="utf-16")
    with (
        open(tmp_path / "a", encoding="utf-16") as wide,
        gzip.open(io.BytesIO(gzip.compress(text.encode())), "rt") as packed,
    ):
        for file in (io.StringIO(text), io.StringIO(text.replace("\n", "\r\n")), wide, packed):
            assert dense(plait.read_matrix(file)) == SMALL.tolist()
            assert not file.closed


def test_open_files_that_cannot_be_read(tmp_path):
    (path := tmp_path / "a.gz").write_bytes(gzip.compress(MARKET))
    with open(path, encoding="utf-8") as file, refused(ValueError, "a.gz: it is open as text.*'rb'"):
        plait.read_matrix(file)
    with refused(ValueError, "a.gz: .*closed file"):
        plait.read_matrix(file)
    with open(path, "ab") as file, refused(ValueError, "a.gz: it is not open for reading"):
        plait.read_matrix(file)
    with refused(ValueError, "<StringIO>: .*starts like"):
        plait.read_matrix(file := io.StringIO("nothing"))
    assert not file.closed


@every_format
@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress])
def test_a_compressed_file_is_read_to_its_checksum(content, pack):
    with refused(ValueError, "truncated"):
        read(pack(content + bytes(200_000) * (content is FORMATS["tar"]))[:-3])


def test_a_file_that_is_packed_over_and_over():
    content = MARKET
    for _ in range(5):
        content = gzip.compress(content)
    with refused(ValueError, "packed more than 4 times"):
        read(content)


@pytest.mark.parametrize(
    "members",
    [
        {"x/x.mtx": MARKET, "x/x_b.mtx": OTHER, "x/x_coord.mtx": OTHER, "x/x_Gname.mtx": OTHER, "x/x.txt": b"notes"},
        {"./HB/x_1/x_1.rb": FORMATS["rb"], "./HB/x_1/x_1_b.mtx": OTHER, "./HB/x_1/mass.mtx": OTHER},
        {"x_b/x_b.mtx": MARKET, "x_b/x_b_b.mtx": OTHER, "x_b/._x_b.mtx": b"\0\5\26\7"},
        {"x.1/x.1.mtx.gz": gzip.compress(MARKET), "x.1/x.1_b.mtx.gz": gzip.compress(OTHER)},
        {"renamed/x.mtx": MARKET, "renamed/x_b.mtx": OTHER},
        {"x.mtx": MARKET, "x_b.mtx": OTHER, "empty": b""},
        {"no suffix": FORMATS["rb"], "README": b"notes"},
    ],
    ids=lambda members: next(iter(members)),
)
def test_the_matrix_of_an_archive(tmp_path, members):
    for ordered in (members, dict(reversed(members.items()))):
        (tmp_path / "download.tar.gz").write_bytes(gzip.compress(tar(ordered)))
        assert dense(plait.read_matrix(tmp_path / "download.tar.gz")) == SMALL.tolist()
    assert os.listdir(tmp_path) == ["download.tar.gz"]


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"x/x.mtx": MARKET, "x/x_b.mtx": OTHER, "y/y.mtx": MARKET}, r"several matrices: x/x.mtx, y/y.mtx\."),
        ({"k.mtx": MARKET, "k_b.mtx": OTHER, "m.mtx": MARKET}, r"several matrices: k.mtx, m.mtx\."),
        ({"x/x_b.mtx": OTHER, "x/notes": b"notes"}, "no matrix, only x/x_b.mtx, x/notes"),
        ({"x/x_mass.mtx": MARKET, "x/x.mtx": MARKET[5:]}, "x/x.mtx: .*starts like"),
        ({"x.mtx": MARKET[:-12]}, "x.mtx: .*truncated"),
    ],
)
def test_archives_that_are_refused(members, cause):
    with refused(ValueError, f"<BytesIO>: .*{cause}"):
        read(gzip.compress(tar(members)))


def test_the_advice_for_an_ambiguous_archive():
    with tarfile.open(fileobj=io.BytesIO(tar({"k.mtx": MARKET, "m.mtx": OTHER}))) as archive:
        assert dense(plait.read_matrix(archive.extractfile("k.mtx"))) == SMALL.tolist()


def test_a_truncated_archive():
    with refused(ValueError, "archive is truncated"):
        read(FORMATS["tar"][:540])


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr("plait._runtime.memory._ALWAYS_FITS", 0)
    monkeypatch.setattr("plait._runtime.memory.available_host_bytes", lambda: 1_000_000)


@pytest.mark.usefixtures("little_memory")
def test_what_announces_too_much_is_refused_before_it_is_inflated():
    large = scipy.sparse.csc_array(np.ones((400, 400)))
    for content, cause in [
        (gzip.compress(tar({"x/x.mtx": bytes(2_000_000)})[:10_000]), "inflating it as far as x/x.mtx"),
        (gzip.compress(tar({f"x/{name}": bytes(600_000) for name in "ab"})), "inflating it as far as x/b"),
        (mat({"Problem": {"A": large}}, do_compression=True), "inflating its variable Problem"),
        (saved(scipy.sparse.save_npz, large), "unpacking it"),
    ]:
        with refused(MemoryError, f"{cause} needs .* 1 MB is available"):
            read(content)
    assert dense(read(mat({"unwanted": np.zeros((999, 999)), "a": A}, do_compression=True))) == SMALL.tolist()


@pytest.mark.usefixtures("little_memory")
@pytest.mark.parametrize("start", [b"", MARKET, FORMATS["rb"], FORMATS["npz"], FORMATS["tar"]], ids=range(5))
def test_what_inflates_without_announcing_it(start):
    with refused(MemoryError, "inflates too far"):
        read(gzip.compress(start) + gzip.compress(b"\n" * 1_000_000) * 20)


def test_endless_comments_are_refused_however_much_memory_there_is(monkeypatch, tmp_path):
    monkeypatch.setattr("plait._matrix.files.source._UNDECLARED", 1_000_000)
    (tmp_path / "a").write_bytes(content := MARKET + (b"%" * 999 + b"\n") * 9000)
    assert dense(plait.read_matrix(tmp_path / "a")) == SMALL.tolist()
    with refused(ValueError, "1 MB more than its headers announce"):
        read(gzip.compress(content, 1))


@pytest.mark.parametrize("compressed", [False, True])
def test_the_three_forms_of_a_suitesparse_matrix_agree(compressed):
    whole = scipy.sparse.csc_array(([1.5, 0, 0, -2], ([0, 2, 0, 1], [0, 0, 1, 1])), shape=(3, 2))
    zeros, a = whole.copy(), whole.copy()
    zeros.data = (whole.data == 0) * 1.0
    for each in (zeros, a):
        each.eliminate_zeros()
    problem = {
        "title": "",
        "b": A,
        "A": a,
        "aux": {"A": A, "cell": np.array([1, "x"], object)},
        "Zeros": zeros,
        "id": 7,
    }
    for content in (
        mat({"other": A, "Problem": problem}, do_compression=compressed),
        tar({"x/x.mtx": saved(scipy.io.mmwrite, whole)}),
        tar({"x/x.rb": boeing(whole)}),
    ):
        found = read(content)
        assert (found.indptr.tolist(), found.indices.tolist()) == ([0, 2, 3, 4], [0, 1, 1, 0])
        assert found.values.tolist() == [1.5, 0, -2, 0]


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128", "complex64", "int16", "bool"])
@pytest.mark.parametrize("source", [A, scipy.sparse.csc_array((2, 3))], ids=["small", "empty"])
def test_the_one_sparse_variable(source, dtype):
    source = (source * (1 + 2j) if "complex" in dtype else source).astype(dtype)
    found = read(mat({"text": "abc", "dense": SMALL, "a_long_name": source, "struct": {"A": A}}))
    assert (found.dtype, dense(found)) == (plait.matrix(source).dtype, source.toarray().tolist())


def by_hand(order, flags, rows, starts, values):
    """A 2 x 2 sparse variable as only MATLAB writes it. `values` are an element's type and bytes."""

    def element(type, data):
        return struct.pack(order + "II", type, len(data)) + data + bytes(-len(data) % 8)

    def integers(type, numbers):
        return element(type, np.array(numbers, order + "i4").tobytes())

    parts = [integers(6, [5 | flags, len(rows)]), integers(5, [2, 2]), element(1, b"a")]
    parts += [integers(5, rows), integers(5, starts), element(*values)]
    return b"MATLAB 5.0".ljust(124) + struct.pack(order + "HH", 0x100, 0x4D49) + element(14, b"".join(parts))


@pytest.mark.parametrize("order", "<>")
def test_what_only_matlab_writes(order):
    with_room = by_hand(order, 0, [1, 0, 99], [0, 1, 2], (3, np.array([-300, 7, 9], order + "i2").tobytes()))
    assert dense(read(with_room)) == [[0, 7], [-300, 0]]
    assert dense(read(by_hand(order, 0x200, [1, 0], [0, 1, 2], (9, b"\1\1")))) == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (mat({"k": A, "m": A}), "several sparse variables: k, m"),
        (mat({"k": A, "m": A}, format="4"), "several sparse variables: k, m"),
        (mat({"dense": SMALL, "Problem": {"A": SMALL}}), "no sparse variable"),
        (mat({"Problem": {"A": A, "Zeros": A[:2]}}), r"Problem.Zeros has shape \(2, 3\)"),
        (b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM" + bytes(384) + b"\x89HDF", "HDF5.*'-v7'"),
        (by_hand("<", 0, [1, 10**9], [0, 1, 2], (2, b"\1\1")), r"indices\[1\] is 1000000000"),
        (by_hand("<", 0, [1, 0], [0, 10**9, 2], (2, b"\1\1")), "indptr falls"),
        (by_hand("<", 0, [1, 0], [0, 1, 3], (2, b"\1\1")), "fewer than its 3 entries"),
        (by_hand("<", 0, [1, 0], [0, 1, 2], (0, b"\1\1")), "damaged: it has 2 bytes of type 0"),
        (FORMATS["mat 4"][:-9], "truncated"),
        (FORMATS["mat 6"][:-9], "truncated"),
        (FORMATS["mat 7"][:-1] + bytes([FORMATS["mat 7"][-1] ^ 1]), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_matlab_files_that_are_refused(content, cause):
    with refused(ValueError, f"<BytesIO>: .*{cause}"):
        read(content)


def test_a_variable_that_inflates_to_more_than_it_announces():
    stored = zlib.compress(FORMATS["mat 6"][128:] + bytes(100_000))
    with refused(ValueError, "does not inflate to the .* bytes that it announces"):
        read(FORMATS["mat 6"][:128] + struct.pack("<II", 15, len(stored)) + stored)


@pytest.mark.parametrize("save", [boeing, lambda a: mat({"Problem": {"A": a}})], ids=["rb", "mat"])
def test_a_value_beyond_the_dtype(save):
    with refused(ValueError, "row 3 and column 3, counted from 1, is 75000.0, which overflows float16"):
        read(save(A * 15000), dtype="float16")


@pytest.mark.usefixtures("little_memory")
@pytest.mark.parametrize(
    "content",
    [mat({"Problem": {"A": A * 1j, "Zeros": A}}), FORMATS["mat 4"], FORMATS["rb"]],
    ids=["mat", "mat 4", "rb"],
)
def test_any_damaged_byte_gives_a_matrix_or_an_error_of_plait(content):
    refusals = []
    for at in range(len(content)):
        try:
            read(content[:at] + bytes([content[at] ^ 0x1D]) + content[at + 1 :])
        except plait.PlaitError as error:
            refusals.append(str(error))
    assert refusals and all(message.startswith("<BytesIO>: ") for message in refusals)

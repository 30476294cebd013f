"""`write_matrix`."""

import bz2
import errno
import gzip
import io
import os
import stat

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from ml_dtypes import bfloat16, finfo

import plait
from plait._matrix.files import write_matrix
from tests.helpers import DTYPES, EVERY_VIEW, SMALL, random_sparse, refused

A = scipy.sparse.csr_array(SMALL)
every_suffix = pytest.mark.parametrize("suffix", [".mtx", ".mtx.gz", ".mtx.bz2", ".npz"])
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's modes, links and pipes")


def bits(a):
    return a.shape, a.indptr.tolist(), a.indices.tolist(), a.dtype, a.data.tobytes()


def by_scipy(path):
    return scipy.sparse.load_npz(path) if path.suffix == ".npz" else scipy.io.mmread(path, spmatrix=False)


def dense(source):
    return plait.read_matrix(source).to_scipy().toarray().tolist()


@every_suffix
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [*DTYPES, "float16", bfloat16])
def test_every_bit_comes_back(tmp_path, place, rng, monkeypatch, suffix, dtype):
    monkeypatch.setattr("plait._matrix.files.market_writer._ENTRIES_A_CHUNK", 100)
    limits, path = finfo(dtype), tmp_path / f"a{suffix}"
    special = np.array([0, 0.1, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal], limits.dtype)
    random = np.frombuffer(rng.bytes(4000), limits.dtype)
    with np.errstate(invalid="ignore"):
        values = np.concatenate([special, -special, random[~np.isnan(random)][:400]]).view(dtype)
    count = len(values)
    a = plait.SparseMatrix.from_csr([0, 0, count], np.arange(count), values, (2, count + 1), device=place.device)
    write_matrix(path, a)
    expected = a.to("cpu").to_scipy()
    assert bits(plait.read_matrix(path, dtype=dtype).to_scipy()) == bits(expected)
    if suffix != ".npz":
        expected.data = expected.data.astype(np.result_type(expected.dtype, float))
    assert bits(plait.read_matrix(path).to_scipy()) == bits(expected)
    assert by_scipy(path).data.tobytes() == expected.data.tobytes()


def test_npz_keeps_the_payload_of_a_nan(tmp_path):
    values = np.array([0x7FF8_0000_0000_07A2, 0xFFF0_0000_0000_0001], np.uint64).view(float)
    write_matrix(tmp_path / "a.npz", plait.SparseMatrix.from_csr([0, 2], [0, 1], values, (1, 2)))
    assert plait.read_matrix(tmp_path / "a.npz").values.tobytes() == values.tobytes()


@every_suffix
@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (2, 2), (1, 2**40)])
def test_matrices_without_entries(tmp_path, suffix, shape):
    write_matrix(path := tmp_path / f"a{suffix}", scipy.sparse.csr_array(shape, dtype=complex))
    for found in (plait.read_matrix(path), by_scipy(path)):
        assert (found.shape, found.nnz, found.dtype) == (shape, 0, complex)


def test_every_view(tmp_path, place, rng):
    a = place.matrix(random_sparse(rng, (6, 6), "complex128"))
    for view, _ in EVERY_VIEW.values():
        write_matrix(tmp_path / "a.mtx", view(a))
        assert bits(plait.read_matrix(tmp_path / "a.mtx").to_scipy()) == bits(view(a).to_scipy())


@pytest.mark.parametrize("source", [A.tocoo(), A.todia(), scipy.sparse.lil_matrix(A), A.astype(int)], ids=range(4))
def test_scipys_matrices(tmp_path, source):
    write_matrix(str(tmp_path / "A.NPZ"), source)
    assert (os.listdir(tmp_path), dense(tmp_path / "A.NPZ")) == (["A.NPZ"], SMALL.tolist())


def test_integers_are_not_rounded(tmp_path):
    write_matrix(tmp_path / "a.mtx", scipy.sparse.csr_array([[-(2**62)]]))
    with refused(ValueError, f"a.mtx: .*cannot hold {2**53 + 1} exactly"):
        write_matrix(tmp_path / "a.mtx", scipy.sparse.csr_array([[1, 2**53 + 1]]))
    assert dense(tmp_path / "a.mtx") == [[-(2**62)]]


def test_tensors_that_require_a_gradient(tmp_path):
    torch = pytest.importorskip("torch")
    weights = torch.tensor(A.data, requires_grad=True)
    a = plait.matrix(A).with_values(weights)
    tensor = torch.tensor(SMALL).to_sparse().requires_grad_()
    for source, expected in [(a, SMALL), (-a.T, -SMALL.T), (a + a, 2 * SMALL), (tensor, SMALL)]:
        write_matrix(tmp_path / "a.mtx", source)
        assert dense(tmp_path / "a.mtx") == expected.tolist()
    assert torch.is_grad_enabled()


def test_open_files(tmp_path):
    write_matrix(file := io.BytesIO(), A)
    assert file.getvalue().startswith(b"%%MatrixMarket")
    assert dense(io.BytesIO(file.getvalue())) == SMALL.tolist()
    for opener, name in [(open, "a.npz"), (open, "a.mtx.gz"), (gzip.open, "b.mtx.gz"), (bz2.open, "b.mtx.bz2")]:
        with opener(tmp_path / name, "wb") as file:
            write_matrix(file, A)
            assert not file.closed
        assert by_scipy(tmp_path / name).toarray().tolist() == SMALL.tolist()
    with open(tmp_path / "a.npz", "rb") as file, refused(ValueError, "a.npz: it is not open for writing"):
        write_matrix(file, A)
    with refused(TypeError, "<StringIO>: it is open as text"):
        write_matrix(io.StringIO(), A)


def test_refusals_leave_nothing_behind(tmp_path):
    for name in ("a", "a.mat", "a.gz", "a.npz.gz"):
        with refused(ValueError, f"{name}: the suffix .* .mtx, .mtx.gz, .mtx.bz2, .npz"):
            write_matrix(tmp_path / name, A)
    with refused(FileNotFoundError, "a.mtx: there is no such folder"):
        write_matrix(tmp_path / "absent" / "a.mtx", A)
    with refused(TypeError, "a.mtx: a str is not a matrix"):
        write_matrix(tmp_path / "a.mtx", "A")
    with refused(TypeError, "and then the matrix, but got a SparseMatrix"):
        write_matrix(plait.matrix(A), tmp_path / "a.mtx")
    assert not os.listdir(tmp_path)
    (tmp_path / "folder.mtx").mkdir()
    with refused(OSError, "folder.mtx: it could not be written"):
        write_matrix(tmp_path / "folder.mtx", A)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize(
    ("suffix", "step"),
    [
        (".mtx", "scipy.io.mmwrite"),
        (".mtx.gz", "scipy.io.mmwrite"),
        (".npz", "numpy.lib.format.write_array"),
        (".mtx.bz2", "os.fsync"),
        (".mtx", "os.replace"),
    ],
)
def test_a_failure_leaves_the_old_file_whole(tmp_path, monkeypatch, suffix, step, error):
    def fail(*arguments, **options):
        raise error

    (old := tmp_path / f"old{suffix}").write_bytes(b"old")
    monkeypatch.setattr(step, fail)
    for path in (old, tmp_path / f"new{suffix}"):
        with pytest.raises(type(error)) as caught:
            write_matrix(path, A)
        if isinstance(error, OSError):
            assert isinstance(caught.value, plait.PlaitError) and caught.value.errno == errno.ENOSPC
            assert str(caught.value) == f"{path}: it could not be written: No space left on device"
    assert (os.listdir(tmp_path), old.read_bytes()) == ([old.name], b"old")


def test_the_content_is_on_disk_before_it_gets_the_name(tmp_path, monkeypatch):
    path, seen = tmp_path / ("a" * 250 + ".mtx"), []
    monkeypatch.setattr(os, "fsync", lambda descriptor: seen.append((os.fstat(descriptor).st_size, path.exists())))
    write_matrix(path, A)
    assert seen == [(path.stat().st_size, False)]


@needs_posix
def test_permissions(tmp_path, monkeypatch):
    path, umask = tmp_path / "a.mtx", os.umask(0o027)
    try:
        write_matrix(path, A)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        path.chmod(0o666)
        write_matrix(path, A)
        assert stat.S_IMODE(path.stat().st_mode) == 0o666
    finally:
        os.umask(umask)
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may write to any file
    with refused(OSError, "a.mtx: .*Permission denied"):
        write_matrix(path, 2 * A)
    assert dense(path) == SMALL.tolist()


@needs_posix
def test_a_link_is_followed(tmp_path):
    (tmp_path / "store").mkdir()
    (link := tmp_path / "a.mtx").symlink_to("store/blob")
    for source in (2 * A, A):  # first it dangles
        write_matrix(link, source)
        assert link.is_symlink() and dense(tmp_path / "store" / "blob") == source.toarray().tolist()


@needs_posix
def test_a_named_pipe_stays_one(tmp_path):
    os.mkfifo(path := tmp_path / "a.npz")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        write_matrix(path, A)
        assert dense(pipe) == SMALL.tolist()
    assert path.is_fifo()

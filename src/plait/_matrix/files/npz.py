"""The files of scipy.sparse.save_npz."""

import zipfile
from tokenize import TokenError  # NumPy lets it out of a damaged header
from typing import IO, Any

import numpy as np
import scipy.sparse

from plait._errors import InvalidValueError
from plait._matrix.building.checks import check_indptr, check_range
from plait._matrix.building.foreign import RawMatrix, raw_arrays
from plait._matrix.files.source import Source
from plait._runtime.memory import require_host_memory


def is_zip(head: bytes) -> bool:
    return head.startswith((b"PK\3\4", b"PK\5\6"))


def read_npz(source: Source) -> RawMatrix:
    file = source.whole()
    try:
        with zipfile.ZipFile(file) as archive:
            require_host_memory(sum(member.file_size for member in archive.infolist()), "unpacking it")
            if "format.npy" not in archive.namelist():
                raise InvalidValueError("it holds no sparse matrix; write it with scipy.sparse.save_npz")
        file.seek(0)
        with np.load(file) as stored:
            return _unpack(file, stored)
    except zipfile.BadZipFile as error:
        raise InvalidValueError(f"it is truncated, or not an .npz file ({error})") from None
    except (KeyError, TypeError, AttributeError, RuntimeError, ZeroDivisionError, TokenError) as error:
        raise InvalidValueError(f"it is not as scipy.sparse.save_npz writes it ({error})") from None


def _unpack(file: IO[bytes], stored: Any) -> RawMatrix:
    """Gives the arrays to plait's checks as stored: SciPy's constructors round indices and drop surplus entries."""
    format, shape = str(stored["format"].astype(str)), stored["shape"].tolist()
    if format in ("csr", "csc"):
        return RawMatrix(
            "csr" if format == "csr" else "csc", stored["indptr"], stored["indices"], stored["data"], shape
        )
    if format == "coo" and "row" in stored:
        return RawMatrix("coo", stored["row"], stored["col"], stored["data"], shape)
    file.seek(0)
    loaded = scipy.sparse.load_npz(file)
    for name in ("indptr", "indices", "offsets", "coords"):
        if name in stored and not np.array_equal(stored[name], getattr(loaded, name)):
            raise InvalidValueError(f"its {name} are not those of a valid {format.upper()} matrix of shape {shape}")
    if format == "bsr":  # SciPy multiplies the indices by the blocks' width, which could wrap them into the range
        check_indptr(loaded.indptr, len(loaded.indices), base=0)
        check_range(loaded.indices, "indices", shape[1] // loaded.blocksize[1], "columns of blocks", base=0)
    return raw_arrays(_without_outer_diagonals(loaded) if format == "dia" else loaded)


def _without_outer_diagonals(a: Any) -> Any:
    """Drops the diagonals that miss the matrix, whose offsets could overflow in SciPy's compiled conversion."""
    require_host_memory(a.shape[0] * 8, f"a {a.shape[0]} x {a.shape[1]} matrix")
    inside = (a.offsets > -a.shape[0]) & (a.offsets < min(a.shape[1], a.data.shape[1]))
    return a if inside.all() else scipy.sparse.dia_array((a.data[inside], a.offsets[inside]), shape=a.shape)

"""`plait.write_matrix`."""

import bz2
import gzip
import io
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
import scipy.sparse

from plait._errors import InvalidTypeError, InvalidValueError, MissingFileError, WriteError
from plait._matrix.building.foreign import is_foreign_sparse, raw_arrays
from plait._matrix.files.errors import name_of, naming
from plait._matrix.files.market_writer import write_market
from plait._matrix.files.replacing import replace_file
from plait._matrix.matrix import matrix
from plait._runtime.arrays import describe
from plait._runtime.devices import CPU
from plait._runtime.hook import untraced
from plait._runtime.places import Place

Writer: TypeAlias = Callable[[Any, Any], None]


def _write_gzip(file: IO[bytes], a: Any) -> None:
    # With no name and no time, so that one matrix always gives the same bytes. The level is the gzip command's.
    with gzip.GzipFile("", "wb", 6, file, mtime=0) as compressing:
        write_market(compressing, a)


def _write_bzip2(file: IO[bytes], a: Any) -> None:
    with bz2.BZ2File(file, "wb") as compressing:
        write_market(compressing, a)


_WRITERS: dict[str, Writer] = {
    ".mtx": write_market,
    ".mtx.gz": _write_gzip,
    ".mtx.bz2": _write_bzip2,
    ".npz": scipy.sparse.save_npz,
}


@untraced
def write_matrix(path: str | os.PathLike[str] | IO[bytes], a: Any) -> None:
    """Writes a matrix, so that its values read back exactly. The suffix is .mtx, .mtx.gz, .mtx.bz2 or .npz.

    A file at `path` is replaced only once the new one is whole. An open binary file is written as it is, as
    Matrix Market unless its name has one of the other suffixes.
    """
    if isinstance(path, str | os.PathLike):
        path = Path(os.path.expanduser(path))
    elif not hasattr(path, "write"):
        raise InvalidTypeError(
            f"write_matrix takes a file's path or an open file, and then the matrix, but got a {type(path).__name__}"
        )
    name = str(path) if isinstance(path, Path) else name_of(path)
    try:
        with naming(name):
            if isinstance(path, Path):
                _write_path(path, a)
            else:
                _write_open_file(path, name, a)
    except FileNotFoundError:
        raise MissingFileError(f"{name}: there is no such folder to write it in") from None
    except OSError as error:
        failure = WriteError(f"{name}: it could not be written: {error.strerror or error}")
        failure.errno = error.errno
        raise failure from None


def _write_path(path: Path, a: Any) -> None:
    if not (write := _writer_for(path.name)):
        raise InvalidValueError(f"the suffix chooses the format, and must be one of {', '.join(_WRITERS)}")
    host = _on_host(a)
    replace_file(path, lambda file: write(file, host))


def _write_open_file(file: IO[bytes], name: str, a: Any) -> None:
    if isinstance(file, io.TextIOBase):
        raise InvalidTypeError("it is open as text; open it with 'wb', or pass sys.stdout.buffer")
    if hasattr(file, "writable") and not file.writable():
        raise InvalidValueError("it is not open for writing")
    compresses = isinstance(file, gzip.GzipFile | bz2.BZ2File)
    ((None if compresses else _writer_for(name)) or write_market)(file, _on_host(a))
    file.flush()


def _writer_for(name: str) -> Writer | None:
    return next((write for suffix, write in _WRITERS.items() if name.lower().endswith(suffix)), None)


def _on_host(a: Any) -> Any:
    """Gives the matrix as SciPy's canonical CSR."""
    torch = sys.modules.get("torch")
    with torch.no_grad() if torch else nullcontext():  # saving is no computation, so it drops no gradient
        if is_foreign_sparse(a):
            _check_integers(raw_arrays(a).data)
        return matrix(a, device="cpu", copy=False).to_scipy()  # a GPU would drop a NaN's sign in widening a half


def _check_integers(data: Any) -> None:
    """Refuses integers that would be rounded on their way to float64."""
    dense = describe(data, "data")
    if dense.dtype.kind not in "iu" or dense.dtype.itemsize < 8:
        return
    with (place := Place.on(CPU, dense)).allocating("checking a matrix's integers"):
        values = place.fetch(dense)
    for value in values[np.abs(values.astype(float)) >= 2**53].tolist():
        if float(value) != value:
            raise InvalidValueError(
                f"integers are written as float64, which cannot hold {value} exactly. "
                "If it may be rounded, write plait.matrix(a)."
            )

"""`plait.read_matrix`."""

import os
from pathlib import Path
from typing import IO, Any

import numpy as np

from plait._errors import InvalidTypeError, InvalidValueError, MissingFileError
from plait._matrix.building.foreign import RawMatrix
from plait._matrix.building.ingest import ingest
from plait._matrix.files.errors import name_of, naming
from plait._matrix.files.formats import read_any
from plait._matrix.files.overflow import check_conversion
from plait._matrix.files.source import Source
from plait._matrix.matrix import SparseMatrix, wrap
from plait._runtime.devices import CPU, resolve_device


def read_matrix(path: str | os.PathLike[str] | IO[Any], *, device: Any = None, dtype: Any = None) -> SparseMatrix:
    """Reads a matrix from a path or an open file, by default to the CPU.

    The content tells the format: Matrix Market, Harwell- or Rutherford-Boeing, MATLAB's .mat or SciPy's .npz, each
    also under gzip or bzip2 or in a tar archive. A file that could be misread is refused, with its name and the cause.
    """
    if isinstance(path, str | os.PathLike):
        path = Path(os.path.expanduser(path))
    elif not hasattr(path, "read"):
        raise InvalidTypeError(f"read_matrix takes a file's path or an open file, but got a {type(path).__name__}")
    name = str(path) if isinstance(path, Path) else name_of(path)
    resolve_device(device, CPU)  # a missing GPU should not take a long read to show
    try:
        with naming(name), np.errstate(over="ignore", invalid="ignore"):  # an overflow gets an error of its own
            raw = _read(path)
            storage = ingest(raw, device, dtype, copy=False)
            check_conversion(raw, storage)
            return wrap(storage)
    except FileNotFoundError:
        raise MissingFileError(f"{name}: there is no such file") from None
    except OSError as error:
        raise InvalidValueError(f"{name}: {error.strerror or error}") from None


def _read(path: Path | IO[Any]) -> RawMatrix:
    if isinstance(path, Path):
        with open(path, "rb") as file:
            return read_any(Source(file, is_on_disk=path.is_file()))
    if hasattr(path, "readable") and not path.readable():
        raise InvalidValueError("it is not open for reading")
    return read_any(Source(path))

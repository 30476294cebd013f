"""The files of scipy.sparse.save_npz."""

import zipfile
from pathlib import Path

import scipy.sparse

from plait._errors import InvalidValueError
from plait._runtime.memory import require_host_memory
from plait._sparse.foreign import RawMatrix, raw_arrays


def read_npz(file: Path) -> RawMatrix:
    try:
        with zipfile.ZipFile(file) as archive:
            require_host_memory(sum(member.file_size for member in archive.infolist()), "unpacking it")
            if "format.npy" not in archive.namelist():
                raise InvalidValueError("it holds no sparse matrix; write it with scipy.sparse.save_npz")
        return raw_arrays(scipy.sparse.load_npz(file))
    except zipfile.BadZipFile as error:
        raise InvalidValueError(f"it is truncated, or not an .npz file ({error})") from None
    except (KeyError, TypeError, AttributeError, NotImplementedError) as error:
        raise InvalidValueError(f"it is not as scipy.sparse.save_npz writes it ({error})") from None

"""Makes whatever goes wrong with a file an error of plait's that names it."""

import os
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from plait._errors import InvalidTypeError, InvalidValueError, OutOfMemoryError


def name_of(file: object) -> str:
    """Names an open file for a message. That of a pipe is a number, and one in memory has none."""
    name = getattr(file, "name", None)
    return os.fsdecode(name) if name and isinstance(name, str | bytes | os.PathLike) else f"<{type(file).__name__}>"


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Puts the name before each error about a file's content. The system's errors are the caller's to translate."""
    try:
        yield
    except MemoryError as error:
        raise OutOfMemoryError(f"{name}: {str(error) or 'the memory ran out'}") from None
    except InvalidTypeError as error:
        raise InvalidTypeError(f"{name}: {error}") from None
    except (EOFError, zlib.error) as error:
        raise InvalidValueError(f"{name}: the compressed file is truncated or damaged ({error})") from None
    except tarfile.TarError as error:
        raise InvalidValueError(f"{name}: the archive is truncated or damaged ({error})") from None
    except (ValueError, OverflowError) as error:
        raise InvalidValueError(f"{name}: {error}") from None


def listing(names: list[str], most: int = 10) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")

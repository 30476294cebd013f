"""Every error is a `PlaitError` and the built-in that fits. Users catch those two; the rest is private."""


class PlaitError(Exception):
    """The base of every error that plait raises."""


class InvalidValueError(PlaitError, ValueError):
    pass


class UnsuitableMatrixError(InvalidValueError):
    """The matrix has no such preconditioner, though it may have others."""


class InvalidTypeError(PlaitError, TypeError):
    pass


class InvalidIndexError(PlaitError, IndexError):
    pass


class MissingAttributeError(PlaitError, AttributeError):
    pass


class OutOfMemoryError(PlaitError, MemoryError):
    pass


class MissingFileError(PlaitError, FileNotFoundError):
    pass


class WriteError(PlaitError, OSError):
    """The system did not take a file: the disk is full, say, or permission is denied."""


class DeviceError(PlaitError, RuntimeError):
    """The GPU, its driver or one of its libraries is absent or has failed."""

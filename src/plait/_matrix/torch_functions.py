"""What a `SparseMatrix` says to PyTorch's own functions."""


class TorchFunctions:
    __slots__ = ()

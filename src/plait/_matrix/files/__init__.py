"""`plait.read_matrix` and `plait.write_matrix`."""

from plait._matrix.files.reading import read_matrix
from plait._matrix.files.writing import write_matrix

__all__ = ["read_matrix", "write_matrix"]

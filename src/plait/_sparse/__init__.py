"""Sparse matrices, their files and their operations."""

"""Timing contractions."""

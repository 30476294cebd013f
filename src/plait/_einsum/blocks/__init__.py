"""Contractions with block tensors among their operands."""

"""The methods for linear systems and least squares, and the loop that checks their results."""

"""Calls with leading axes, and those that only the kernels for batches have: reductions and the softmax."""

"""The kernels for batches. They prepare nothing, so they are cheap to make for one call."""

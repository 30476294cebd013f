"""Launches the kernels that check, sort and measure indices. Call each function while `allocating`."""

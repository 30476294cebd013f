"""Foreign arrays, devices, streams, memory, and compiling and launching kernels."""

"""y = alpha A x + beta y: the problem that back ends see, and the calls and plans that run their kernels."""

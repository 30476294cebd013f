"""cuDSS, the direct solver on a GPU."""

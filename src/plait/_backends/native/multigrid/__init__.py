"""Multigrid's parts on a GPU. Call all of them while `allocating`."""

"""Multigrid's parts on the host."""

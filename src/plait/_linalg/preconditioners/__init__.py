"""The preconditioners."""

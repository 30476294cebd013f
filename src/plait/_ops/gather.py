"""Gathers."""

gathered = None

"""Finds every copy of a library and judges it. Nothing here loads one."""

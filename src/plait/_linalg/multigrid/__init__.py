"""Smoothed aggregation, described once for both back ends."""

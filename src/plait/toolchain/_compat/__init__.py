"""Which versions work together, offline, from the release data."""

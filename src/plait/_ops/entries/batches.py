"""Methods of a batch."""

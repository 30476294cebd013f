"""Importing this gives every matrix its handle. The compiler only reads traced code, but it runs the imports there."""

from plait._matrix.handles import start_giving

start_giving()

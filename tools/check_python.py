"""Stops make on a Python that is too old, for which pip would search for minutes. Any Python can run this."""

import sys

OLDEST = (3, 11)

if sys.version_info < OLDEST:
    sys.exit("plait needs Python {}.{} or later; name one, as in `make demo PYTHON=python{}.{}`".format(*OLDEST * 2))
